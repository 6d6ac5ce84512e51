//! The matrix product. The right side is packed; the left is read in place, so convolutions need no im2col.
//!
//! Each result is its bias plus its terms in rising order, whatever the shape of the tiles.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;

use super::{Ahead, LANES, LINE_BYTES, covering, evenly, has_wide_registers, prefetch, read, with_simd, write};
use crate::exec::buffer::Buffer;

/// The rows of the right side that are multiplied in one go, so that they stay in cache.
const SLAB: usize = 256;
/// The most rows and panels in a tile. Only AVX-512 has the registers for more than one panel.
const TILE_ROWS: usize = 6;
const TILE_PANELS: usize = 4;

/// A matrix in any element order. Its floats need no alignment.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub data: &'a [[u8; 4]],
    /// Where each row starts.
    pub rows: &'a [usize],
    pub width: usize,
    pub column_stride: usize,
}

impl Strided<'_> {
    /// Copies a row's part of one panel of columns, with zeros past the matrix's edge.
    #[inline(always)]
    pub fn copy_lanes(&self, row: usize, panel: usize, lanes: &mut [f32; LANES]) {
        let from = &self.data[self.rows[row] + panel * LANES * self.column_stride..];
        let count = self.width - panel * LANES;
        if count < LANES {
            *lanes = [0.0; LANES];
            (0..count).for_each(|lane| lanes[lane] = f32::from_le_bytes(from[lane * self.column_stride]));
        } else if self.column_stride == 1 {
            *lanes = std::array::from_fn(|lane| f32::from_le_bytes(from[..LANES][lane]));
        } else {
            *lanes = std::array::from_fn(|lane| f32::from_le_bytes(from[lane * self.column_stride]));
        }
    }
}

/// A right side as slabs of rows, each as panels of sixteen columns, in the order in which they are used.
pub struct Packed {
    depth: usize,
    width: usize,
    data: Buffer,
}

/// A left side. Every row is made of the same runs of `data`, counted from that row's start.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub data: &'a [f32],
    pub starts: &'a [usize],
    pub runs: &'a [Range<usize>],
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// A value per column.
    Bias(&'a [f32]),
    /// What the output holds.
    Output,
}

impl Packed {
    pub fn new(matrix: Strided<'_>, allocate: fn(usize) -> Buffer) -> Self {
        let (depth, panels) = (matrix.rows.len(), matrix.width.div_ceil(LANES));
        let mut data = allocate(depth * panels * LANES);
        for (slab, lines) in data.as_chunks_mut().0.chunks_mut(SLAB * panels).enumerate() {
            let height = lines.len() / panels;
            // Where columns are neighbours, a few rows at a time keep both sides sequential.
            for band in evenly(height, if matrix.column_stride == 1 { 8 } else { SLAB }) {
                for panel in 0..panels {
                    for row in band.clone() {
                        matrix.copy_lanes(slab * SLAB + row, panel, &mut lines[panel * height + row]);
                    }
                }
            }
        }
        Self { depth, width: matrix.width, data }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Cuts rows into blocks: small enough for the results to stay in cache, large enough to amortize reading weights.
    pub fn blocks(&self, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        evenly(rows, (self.data.len() / 1024).max(4096 / self.width).clamp(48, 256).next_multiple_of(TILE_ROWS))
    }

    /// Writes `left` times this matrix to rows of `out` that are `stride` apart.
    /// Meanwhile it prefetches `next`, the memory that the caller needs afterwards.
    pub fn multiply(&self, left: Rows<'_>, mut start: Start<'_>, out: &mut [f32], stride: usize, next: Streams) {
        let padded = self.width.next_multiple_of(LANES);
        let mut pending = left.runs.iter().cloned();
        let (mut run, mut runs) = (0..0, Vec::new());
        for (slab, panels) in self.data.chunks(SLAB * padded).enumerate() {
            let height = SLAB.min(self.depth - slab * SLAB);
            let mut missing = height;
            runs.clear();
            while missing > 0 {
                if run.is_empty() {
                    run = pending.next().expect("the runs are as long as the matrix is deep");
                }
                let taken = missing.min(run.len());
                runs.push(run.start..run.start + taken);
                (run.start, missing) = (run.start + taken, missing - taken);
            }
            let ahead = Ahead::of(panels, height * 2 * TILE_PANELS * LANES, panels.len());
            let next = next.map(|stream| stream.part(slab, self.depth.div_ceil(SLAB)));
            Product { left: Rows { runs: &runs, ..left }, panels, width: self.width, start, ahead, next }
                .run(out, stride);
            start = Start::Output;
        }
    }
}

/// The output's next block, and an operand that will be combined with this one.
pub type Streams = [Ahead; 2];

/// A product with one slab.
pub struct Product<'a> {
    pub left: Rows<'a>,
    /// `[panel][row][lane]`
    pub panels: &'a [f32],
    pub width: usize,
    pub start: Start<'a>,
    /// Weights to prefetch, little by little in the innermost loop.
    pub ahead: Ahead,
    /// Activations to prefetch between tiles.
    pub next: Streams,
}

impl Product<'_> {
    pub fn run(&self, out: &mut [f32], stride: usize) {
        with_simd!(simd => run_product(simd, self, out, stride));
    }
}

/// The arguments of the innermost loop.
struct Tile<'a> {
    left: Rows<'a>,
    panels: *const f32,
    panel_stride: usize,
    /// The first sums, and the distance between their rows.
    from: (*const f32, usize),
    to: (*mut f32, usize),
    ahead: usize,
    ahead_step: usize,
}

#[simd]
fn run_product<S: Simd>(simd: S, product: &Product<'_>, out: &mut [f32], stride: usize) {
    const WIDEST: usize = TILE_PANELS * LANES;
    let Product { left, panels, width, start, .. } = *product;
    let Some(last_start) = left.starts.iter().max() else { return };
    let depth: usize = left.runs.iter().map(Range::len).sum();
    let panel_count = width.div_ceil(LANES);
    assert!(left.runs.iter().all(|run| last_start + run.end <= left.data.len()));
    assert!(panel_count * depth * LANES <= panels.len() && (left.starts.len() - 1) * stride + width <= out.len());

    let bands = evenly(left.starts.len(), TILE_ROWS);
    let fetches = (bands.len() * panel_count * (depth / 4)).max(1);
    let mut tile = Tile {
        left,
        panels: panels.as_ptr(),
        panel_stride: depth * LANES,
        from: (std::ptr::null(), 0),
        to: (std::ptr::null_mut(), 0),
        ahead: product.ahead.start,
        ahead_step: product.ahead.bytes.div_ceil(fetches).min(LINE_BYTES),
    };
    let mut first = [0.0; WIDEST];
    // Stands in for the output where its last panel is not full.
    let mut edge = None;
    let strips = evenly(panel_count, if has_wide_registers(simd) { TILE_PANELS } else { 1 });
    let mut next = product.next.map(|stream| (stream, stream.bytes.div_ceil(strips.len() * bands.len())));
    for strip in strips {
        let columns = strip.start * LANES..width.min(strip.end * LANES);
        let ragged = !columns.len().is_multiple_of(LANES);
        if let Start::Bias(bias) = start {
            copy_short(&bias[columns.clone()], &mut first);
        }
        tile.panels = panels[columns.start * depth..].as_ptr();
        for band in bands.clone() {
            let out = &mut out[band.start * stride + columns.start..];
            for (stream, share) in &mut next {
                stream.fetch(*share);
            }
            tile.left.starts = &left.starts[band.clone()];
            tile.to = (out.as_mut_ptr(), stride);
            if ragged {
                let edge = edge.get_or_insert([[0.0; WIDEST]; TILE_ROWS]);
                if let Start::Output = start {
                    for (row, sums) in edge[..band.len()].iter_mut().enumerate() {
                        copy_short(&out[row * stride..][..columns.len()], sums);
                    }
                }
                tile.to = (edge.as_mut_ptr().cast(), WIDEST);
            }
            tile.from = if let Start::Output = start { (tile.to.0, tile.to.1) } else { (first.as_ptr(), 0) };
            // SAFETY: the assertions above cover every run of every row, the panels and the output's rows.
            // Whole panels that would pass the output's width go to `edge`, which holds the largest tile.
            unsafe {
                match strip.len() {
                    4 if has_wide_registers(simd) => run_band::<S, 4>(simd, &mut tile),
                    3 if has_wide_registers(simd) => run_band::<S, 3>(simd, &mut tile),
                    2 if has_wide_registers(simd) => run_band::<S, 2>(simd, &mut tile),
                    _ => run_band::<S, 1>(simd, &mut tile),
                }
            }
            if ragged && let Some(edge) = &edge {
                for (row, sums) in edge[..band.len()].iter().enumerate() {
                    copy_short(&sums[..columns.len()], &mut out[row * stride..]);
                }
            }
        }
    }
}

/// Copies to the front of `to`. For a tile's row, the call to `memcpy` would cost more than the copying.
#[inline(always)]
fn copy_short(from: &[f32], to: &mut [f32]) {
    const PIECE: usize = 8;
    if from.len() < PIECE {
        return to[..from.len()].copy_from_slice(from);
    }
    for at in covering(from.len(), PIECE) {
        to[at..at + PIECE].copy_from_slice(&from[at..at + PIECE]);
    }
}

/// # Safety
/// As for [`run_tile`].
#[inline(always)]
unsafe fn run_band<S: Simd, const PANELS: usize>(simd: S, tile: &mut Tile<'_>) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.left.starts.len() {
            6 => run_tile::<S, 6, PANELS>(simd, tile),
            5 => run_tile::<S, 5, PANELS>(simd, tile),
            4 => run_tile::<S, 4, PANELS>(simd, tile),
            3 => run_tile::<S, 3, PANELS>(simd, tile),
            2 => run_tile::<S, 2, PANELS>(simd, tile),
            _ => run_tile::<S, 1, PANELS>(simd, tile),
        }
    }
}

/// # Safety
/// The tile's runs must lie in its data for every row, and its pointers must be valid for `ROWS` rows
/// and `PANELS` whole panels as deep as the runs are long.
#[inline(never)]
#[simd]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn run_tile<S: Simd, const ROWS: usize, const PANELS: usize>(simd: S, tile: &mut Tile<'_>) {
    let starts = &tile.left.starts[..ROWS];
    let mut sums = [[f32x16::splat(simd, 0.0); PANELS]; ROWS];
    let (mut weights, mut ahead) = (tile.panels, tile.ahead);
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                sums[row][panel] = read(simd, tile.from.0.add(row * tile.from.1 + panel * LANES));
            }
        }
        for run in tile.left.runs {
            let mut rows = [tile.left.data.as_ptr(); ROWS];
            for row in 0..ROWS {
                rows[row] = rows[row].add(starts[row]);
            }
            let mut at = run.start;
            while at + 4 <= run.end {
                for _ in 0..PANELS {
                    prefetch(ahead);
                    ahead += tile.ahead_step;
                }
                add_terms(simd, &mut sums, &rows, at, weights, tile.panel_stride);
                add_terms(simd, &mut sums, &rows, at + 1, weights.add(LANES), tile.panel_stride);
                add_terms(simd, &mut sums, &rows, at + 2, weights.add(2 * LANES), tile.panel_stride);
                add_terms(simd, &mut sums, &rows, at + 3, weights.add(3 * LANES), tile.panel_stride);
                (at, weights) = (at + 4, weights.add(4 * LANES));
            }
            while at < run.end {
                add_terms(simd, &mut sums, &rows, at, weights, tile.panel_stride);
                (at, weights) = (at + 1, weights.add(LANES));
            }
        }
        let (to, stride) = tile.to;
        for row in 0..ROWS {
            for panel in 0..PANELS {
                write(sums[row][panel], to.add(row * stride + panel * LANES));
            }
        }
    }
    tile.ahead = ahead;
}

/// # Safety
/// Element `at` of every row, and a vector in each of the panels, must be readable.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn add_terms<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[f32x16<S>; PANELS]; ROWS],
    rows: &[*const f32; ROWS],
    at: usize,
    weights: *const f32,
    panel_stride: usize,
) {
    let mut right = [f32x16::splat(simd, 0.0); PANELS];
    for panel in 0..PANELS {
        // SAFETY: the caller's promise.
        right[panel] = unsafe { read(simd, weights.add(panel * panel_stride)) };
    }
    for row in 0..ROWS {
        // SAFETY: the caller's promise.
        let left = f32x16::splat(simd, unsafe { *rows[row].add(at) });
        for panel in 0..PANELS {
            sums[row][panel] = left.mul_add(right[panel], sums[row][panel]);
        }
    }
}
