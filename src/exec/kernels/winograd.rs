//! 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//!
//! Transformed weights are four times as large. Only small layers keep them; large ones transform a
//! block at a time in cache, which saves both the memory and the time to read it.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;
use itertools::iproduct;

use super::gemm::{Product, Rows, Start, Strided};
use super::geometry::{Axis, Geometry};
use super::{Ahead, LANES, Sink, covering, evenly, load, load_part, store, with_simd};
use crate::exec::buffer::Buffer;

/// The positions in a transformed tile.
const POINTS: usize = 36;
const TAPS: usize = 9;
/// The most pairs of input and output channel for which transformed weights are kept.
const KEPT_PAIRS: usize = 128 * 128;

/// A layer's weights, in blocks of output and input channels, in the order in which they are used.
pub struct Filters {
    inputs: usize,
    outputs: usize,
    /// A block is `[point][panel][input][lane]` if transformed, and `[panel][input][tap][lane]` if not.
    transformed: bool,
    data: Buffer,
}

/// The distance between the matrices of neighbouring points. The extra line keeps them out of one cache set.
fn spaced(floats: usize) -> usize {
    floats.next_multiple_of(2 * LANES) + LANES
}

impl Filters {
    /// `matrix` has a row per kernel position and input channel.
    pub fn new(matrix: Strided<'_>) -> Self {
        let (inputs, outputs) = (matrix.rows.len() / TAPS, matrix.width);
        let transformed = inputs * outputs <= KEPT_PAIRS;
        let mut filters = Self { inputs, outputs, transformed, data: Buffer::lasting(0) };
        let blocks: Vec<_> = iproduct!(filters.strips(), filters.slabs()).collect();
        let size = |(strip, slab): &(Range<usize>, Range<usize>)| filters.block_size(strip.len() * slab.len());
        let mut data = Buffer::lasting(blocks.iter().map(size).sum());
        let mut rest = &mut data[..];
        for block @ (strip, slab) in &blocks {
            let out = rest.split_off_mut(..size(block)).expect("the data holds every block");
            let gather = |out: &mut [f32]| {
                let pairs = iproduct!(strip.clone(), slab.clone());
                for ((panel, input), taps) in pairs.zip(out.as_chunks_mut().0.as_chunks_mut::<TAPS>().0) {
                    (0..TAPS).for_each(|tap| matrix.copy_lanes(tap * inputs + input, panel, &mut taps[tap]));
                }
            };
            if transformed {
                let mut taps = Buffer::scratch(strip.len() * slab.len() * TAPS * LANES);
                gather(&mut taps);
                with_simd!(simd => transform_filters(simd, &taps, out));
            } else {
                gather(out);
            }
        }
        filters.data = data;
        filters
    }

    /// Ranges of panels of output channels.
    fn strips(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        evenly(self.outputs.div_ceil(LANES), if self.transformed { 4 } else { 2 })
    }

    /// Ranges of input channels.
    fn slabs(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        evenly(self.inputs, if self.transformed { 256 } else { 64 })
    }

    fn block_size(&self, vectors: usize) -> usize {
        if self.transformed { POINTS * spaced(vectors * LANES) } else { vectors * TAPS * LANES }
    }

    pub fn convolve(&self, geometry: &Geometry, input: &[f32], bias: &[f32], sink: &mut dyn Sink) {
        let [_, high, wide] = geometry.axes;
        let grid = Grid { high, wide, down: high.output.div_ceil(4), across: wide.output.div_ceil(4) };
        for tiles in evenly(geometry.batch * grid.down * grid.across, if self.transformed { 30 } else { 72 }) {
            // A left side for each slab, so that the products read it from front to back.
            let transform = |slab: Range<usize>| {
                let mut left = Buffer::scratch(POINTS * spaced(tiles.len() * slab.len().next_multiple_of(LANES)));
                with_simd!(simd => transform_input(simd, &grid, tiles.clone(), input, self.inputs, slab, &mut left));
                left
            };
            let lefts: Vec<_> = self.slabs().map(transform).collect();
            let mut rest = &self.data[..];
            for strip in self.strips() {
                let mut sums = Buffer::scratch(POINTS * spaced(tiles.len() * strip.len() * LANES));
                for (slab, left) in self.slabs().zip(&lefts) {
                    let size = self.block_size(strip.len() * slab.len());
                    let block = rest.split_off(..size).expect("the data holds every block");
                    let starts: Vec<_> =
                        (0..tiles.len()).map(|tile| tile * slab.len().next_multiple_of(LANES)).collect();
                    let (run, start) = (0..slab.len(), if slab.start == 0 { Start::Zero } else { Start::Output });
                    let left = Rows { data: left, starts: &starts, runs: std::slice::from_ref(&run) };
                    self.multiply(left, block, strip.len() * LANES, start, &mut sums);
                }
                let columns = strip.start * LANES..self.outputs.min(strip.end * LANES);
                let out = sink.data();
                with_simd!(simd => transform_output(simd, &grid, tiles.clone(), &sums, columns, bias, out));
            }
            let (image, y, _) = grid.corner(tiles.end);
            sink.finished((image * high.output + y) * wide.output * self.outputs);
        }
    }

    /// Adds one block's products to the sums, point by point.
    fn multiply(&self, left: Rows<'_>, block: &[f32], width: usize, start: Start<'_>, sums: &mut [f32]) {
        let transformed = (!self.transformed).then(|| {
            let mut transformed = Buffer::scratch(POINTS * spaced(block.len() / TAPS));
            with_simd!(simd => transform_filters(simd, block, &mut transformed));
            transformed
        });
        let right = transformed.as_deref().unwrap_or(block);
        let lead = if self.transformed { block.len() / POINTS } else { block.len() };
        let ahead = Ahead::of(block, lead, block.len());
        let sides = left.data.chunks(left.data.len() / POINTS).zip(right.chunks(right.len() / POINTS));
        for (point, ((data, panels), out)) in sides.zip(sums.chunks_mut(sums.len() / POINTS)).enumerate() {
            let (left, ahead) = (Rows { data, ..left }, ahead.part(point, POINTS));
            Product {
                left,
                panels,
                width,
                start,
                ahead,
                next: [Ahead::of(data, data.len(), data.len()), Ahead::default()],
            }
            .run(out, width);
        }
    }
}

/// The output, cut into tiles of four by four pixels.
struct Grid {
    high: Axis,
    wide: Axis,
    down: usize,
    across: usize,
}

impl Grid {
    /// A tile's image, and its first output row and column there.
    fn corner(&self, tile: usize) -> (usize, usize, usize) {
        let band = tile / self.across;
        (band / self.down, band % self.down * 4, tile % self.across * 4)
    }
}

/// Evaluates a kernel's polynomial at 0, 1, -1, 2, -2 and infinity, with the interpolation's factors.
#[inline(always)]
fn filter_line<S: Simd>(a: f32x16<S>, b: f32x16<S>, c: f32x16<S>) -> [f32x16<S>; 6] {
    let near = (a + c) * (-1.0 / 6.0);
    let far = a.mul_add(1.0 / 24.0, c * (1.0 / 6.0));
    let (sixth, twelfth) = (1.0 / 6.0, 1.0 / 12.0);
    [a * 0.25, b.mul_add(-sixth, near), b.mul_add(sixth, near), b.mul_add(twelfth, far), b.mul_add(-twelfth, far), c]
}

#[inline(always)]
fn input_line<S: Simd>([a, b, c, d, e, f]: [f32x16<S>; 6]) -> [f32x16<S>; 6] {
    let (even, odd) = (c.mul_add(-4.0, e), b.mul_add(-4.0, d));
    let (outer, inner) = (e - c, d - b);
    let (first, last) = (a.mul_add(4.0, c.mul_add(-5.0, e)), b.mul_add(4.0, d.mul_add(-5.0, f)));
    [first, even + odd, even - odd, inner.mul_add(2.0, outer), inner.mul_add(-2.0, outer), last]
}

#[inline(always)]
fn output_line<S: Simd>([a, b, c, d, e, f]: [f32x16<S>; 6]) -> [f32x16<S>; 4] {
    let (near_sum, near_gap, far_sum, far_gap) = (b + c, b - c, d + e, d - e);
    let last = far_gap.mul_add(8.0, near_gap) + f;
    [a + near_sum + far_sum, far_gap.mul_add(2.0, near_gap), far_sum.mul_add(4.0, near_sum), last]
}

/// An array of six expressions. Unlike a closure, it is sure to be compiled for the caller's instruction set.
macro_rules! six {
    ($index:ident => $element:expr) => {
        six!($index => $element; 0 1 2 3 4 5)
    };
    ($index:ident => $element:expr; $($each:literal)*) => {
        [$({ let $index = $each; $element }),*]
    };
}

#[simd]
fn transform_filters<S: Simd>(simd: S, taps: &[f32], out: &mut [f32]) {
    let spacing = out.len() / POINTS;
    for (index, taps) in taps.as_chunks::<{ TAPS * LANES }>().0.iter().enumerate() {
        let mut columns = [[f32x16::splat(simd, 0.0); 6]; 3];
        for (x, column) in columns.iter_mut().enumerate() {
            let at = x * LANES;
            *column =
                filter_line(load(simd, taps, at), load(simd, taps, at + 3 * LANES), load(simd, taps, at + 6 * LANES));
        }
        for y in 0..6 {
            let points = filter_line(columns[0][y], columns[1][y], columns[2][y]);
            six!(x => store(points[x], out, (y * 6 + x) * spacing + index * LANES));
        }
    }
}

#[simd]
fn transform_input<S: Simd>(
    simd: S,
    grid: &Grid,
    tiles: Range<usize>,
    input: &[f32],
    channels: usize,
    slab: Range<usize>,
    out: &mut [f32],
) {
    let Grid { high, wide, .. } = *grid;
    let (spacing, depth) = (out.len() / POINTS, slab.len().next_multiple_of(LANES));
    let zeros = vec![0.0; slab.len()];
    for (index, tile) in tiles.enumerate() {
        let (image, top, left) = grid.corner(tile);
        let mut pixels = [[&zeros[..]; 6]; 6];
        for (y, row) in (top..).zip(&mut pixels) {
            for (x, pixel) in (left..).zip(row) {
                let (y, x) = (y.wrapping_sub(high.before), x.wrapping_sub(wide.before));
                if y < high.input && x < wide.input {
                    *pixel = &input[((image * high.input + y) * wide.input + x) * channels..][slab.clone()];
                }
            }
        }
        for channel in covering(slab.len(), LANES) {
            let mut rows = [[f32x16::splat(simd, 0.0); 6]; 6];
            for (row, pixels) in rows.iter_mut().zip(&pixels) {
                *row = input_line(six!(x => load(simd, pixels[x], channel)));
            }
            for x in 0..6 {
                let points = input_line(six!(y => rows[y][x]));
                six!(y => store(points[y], out, (y * 6 + x) * spacing + index * depth + channel));
            }
        }
    }
}

#[simd]
fn transform_output<S: Simd>(
    simd: S,
    grid: &Grid,
    tiles: Range<usize>,
    sums: &[f32],
    columns: Range<usize>,
    bias: &[f32],
    out: &mut [f32],
) {
    let Grid { high, wide, .. } = *grid;
    let (spacing, width, channels) = (sums.len() / POINTS, columns.len().next_multiple_of(LANES), bias.len());
    for (index, tile) in tiles.enumerate() {
        let (image, top, left) = grid.corner(tile);
        for channel in columns.clone().step_by(LANES) {
            let at = index * width + channel - columns.start;
            let mut halfway = [[f32x16::splat(simd, 0.0); 4]; 6];
            for (x, column) in halfway.iter_mut().enumerate() {
                *column = output_line(six!(y => load(simd, sums, (y * 6 + x) * spacing + at)));
            }
            let lanes = LANES.min(channels - channel);
            let bias = if lanes == LANES { load(simd, bias, channel) } else { load_part(simd, &bias[channel..], 0.0) };
            for y in 0..4.min(high.output - top) {
                let pixels = output_line(six!(x => halfway[x][y]));
                let first = (image * high.output + top + y) * wide.output + left;
                for (x, &pixel) in pixels.iter().enumerate().take(wide.output - left) {
                    let to = (first + x) * channels + channel;
                    if lanes == LANES {
                        store(pixel + bias, out, to);
                    } else {
                        out[to..to + lanes].copy_from_slice(&(pixel + bias).as_slice()[..lanes]);
                    }
                }
            }
        }
    }
}
