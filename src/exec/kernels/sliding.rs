//! Windows that stay within each channel: depthwise convolution and pooling, channels last.

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;
use itertools::{Itertools, iproduct};

use super::geometry::{Axis, Geometry};
use super::{LANES, Sink, covering, has_wide_registers, read, with_simd, write};
use crate::exec::buffer::Buffer;

/// How a window reduces the elements under it.
#[derive(Clone, Copy)]
pub enum Fold<'a> {
    /// `weights` is `[kernel position][channel]`.
    Weighted {
        weights: &'a [f32],
        bias: &'a [f32],
    },
    Max,
    /// Given the padded input's length on each axis, padding counts as zeros. Otherwise it does not count.
    Mean {
        padded: Option<[usize; 3]>,
    },
}

impl Fold<'_> {
    /// How many kernel positions along one axis count towards the mean at an output position.
    pub fn counted_taps(self, geometry: &Geometry, index: usize, output: usize) -> usize {
        match (self, geometry.axes[index]) {
            (Self::Mean { padded: Some(padded) }, axis) => {
                Axis { before: 0, input: padded[index], ..axis }.taps(output).len()
            }
            (_, axis) => axis.taps(output).len(),
        }
    }
}

/// Neighbouring output pixels whose windows lie on the input in the same way.
struct PixelRun<'a> {
    input: &'a [f32],
    /// For the first pixel, where each tap's channels start in the input and in the weights.
    taps: &'a [(usize, usize)],
    pixels: usize,
    channels: usize,
    /// The input elements between neighbouring pixels' windows.
    step: usize,
    weights: &'a [f32],
    first: &'a [f32],
    divisor: f32,
}

const WEIGHTED: u8 = 0;
const MAX: u8 = 1;
const MEAN: u8 = 2;

pub fn slide(geometry: &Geometry, input: &[f32], fold: Fold<'_>, sink: &mut dyn Sink) {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    if channels < LANES {
        return slide_narrow(geometry, input, fold, sink);
    }
    let filler = vec![if let Fold::Max = fold { f32::NEG_INFINITY } else { 0.0 }; channels];
    let (weights, first) =
        if let Fold::Weighted { weights, bias } = fold { (weights, bias) } else { (&[][..], &*filler) };
    let counted = |index, output| fold.counted_taps(geometry, index, output);
    let alike: Vec<_> = (0..wide.output).map(|x| (wide.taps(x), counted(2, x))).dedup_with_count().collect();
    let (mut lines, mut taps) = (Vec::new(), Vec::new());
    let mut done = 0;
    for (image, z, y) in iproduct!(0..batch, 0..deep.output, 0..high.output) {
        let mut x = 0;
        lines.clear();
        lines.extend(geometry.lines_under(image, z, y));
        let counted_lines = counted(0, z) * counted(1, y);
        for &(pixels, (ref taps_x, counted_x)) in &alike {
            taps.clear();
            for &(source, tap) in &lines {
                let place = |tap_x| ((source + wide.source(x, tap_x)) * channels, (tap + tap_x) * channels);
                taps.extend(taps_x.clone().map(place));
            }
            let (step, divisor) = (wide.stride * channels, (counted_lines * counted_x) as f32);
            let run = PixelRun { input, taps: &taps, pixels, channels, step, weights, first, divisor };
            let out = &mut sink.data()[done..][..pixels * channels];
            with_simd!(simd => match fold {
                Fold::Weighted { .. } => slide_run::<_, WEIGHTED>(simd, &run, out),
                Fold::Max => slide_run::<_, MAX>(simd, &run, out),
                Fold::Mean { .. } => slide_run::<_, MEAN>(simd, &run, out),
            });
            (x, done) = (x + pixels, done + pixels * channels);
        }
        sink.finished(done);
    }
}

/// For fewer channels than a vector holds: pads them to a whole vector, and drops the padding from the result.
fn slide_narrow(geometry: &Geometry, input: &[f32], fold: Fold<'_>, sink: &mut dyn Sink) {
    let channels = geometry.channels;
    let widen = |narrow: &[f32]| {
        let mut wide = Buffer::scratch(narrow.len() / channels * LANES);
        wide.fill(0.0);
        wide.chunks_mut(LANES).zip(narrow.chunks(channels)).for_each(|(to, from)| to[..channels].copy_from_slice(from));
        wide
    };
    let widened;
    let fold = match fold {
        Fold::Weighted { weights, bias } => {
            widened = (widen(weights), widen(bias));
            Fold::Weighted { weights: &widened.0, bias: &widened.1 }
        }
        other => other,
    };
    let mut result = Buffer::scratch(geometry.output_pixels() * LANES);
    slide(&Geometry { channels: LANES, ..*geometry }, &widen(input), fold, &mut result);
    let pixels = sink.data().chunks_mut(channels).zip(result.chunks(LANES));
    pixels.for_each(|(to, from)| to.copy_from_slice(&from[..channels]));
}

impl Sink for Buffer {
    fn data(&mut self) -> &mut [f32] {
        self
    }

    fn finished(&mut self, _: usize) {}
}

#[simd]
fn slide_run<S: Simd, const FOLD: u8>(simd: S, run: &PixelRun<'_>, out: &mut [f32]) {
    let PixelRun { input, taps, pixels, channels, step, weights, first, .. } = *run;
    assert!(out.len() == pixels * channels && first.len() == channels);
    for &(source, tap) in taps {
        assert!(source + (pixels - 1) * step + channels <= input.len());
        assert!(FOLD != WEIGHTED || tap + channels <= weights.len());
    }
    // SAFETY: the assertions above cover every pixel and channel, and the tiles stay within those.
    unsafe {
        if pixels >= 4 && has_wide_registers(simd) && channels.is_multiple_of(2 * LANES) {
            run_tiles::<S, FOLD, 4, 2>(simd, run, out);
        } else if pixels >= 4 {
            run_tiles::<S, FOLD, 4, 1>(simd, run, out);
        } else if channels >= 4 * LANES {
            run_tiles::<S, FOLD, 1, 4>(simd, run, out);
        } else {
            run_tiles::<S, FOLD, 1, 1>(simd, run, out);
        }
    }
}

/// # Safety
/// Every pixel and channel of the run must lie in its input, its weights, its first values and `out`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn run_tiles<S: Simd, const FOLD: u8, const PIXELS: usize, const VECTORS: usize>(
    simd: S,
    run: &PixelRun<'_>,
    out: &mut [f32],
) {
    let PixelRun { input, taps, pixels, channels, step, weights, first, divisor } = *run;
    for x in covering(pixels, PIXELS) {
        for channel in covering(channels, VECTORS * LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let mut sums = [[f32x16::splat(simd, 0.0); PIXELS]; VECTORS];
                for vector in 0..VECTORS {
                    sums[vector] = [read(simd, first.as_ptr().add(channel + vector * LANES)); PIXELS];
                }
                for &(source, tap) in taps {
                    for vector in 0..VECTORS {
                        let lane = channel + vector * LANES;
                        for pixel in 0..PIXELS {
                            let value = read(simd, input.as_ptr().add(source + (x + pixel) * step + lane));
                            let sum = sums[vector][pixel];
                            sums[vector][pixel] = match FOLD {
                                WEIGHTED => value.mul_add(read(simd, weights.as_ptr().add(tap + lane)), sum),
                                MAX => value.simd_gt(sum).select(value, sum),
                                _ => sum + value,
                            };
                        }
                    }
                }
                for vector in 0..VECTORS {
                    for pixel in 0..PIXELS {
                        let result = if FOLD == MEAN { sums[vector][pixel] / divisor } else { sums[vector][pixel] };
                        write(result, out.as_mut_ptr().add((x + pixel) * channels + channel + vector * LANES));
                    }
                }
            }
        }
    }
}
