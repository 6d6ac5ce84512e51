//! Gradients of operators that work within each channel: pools, depthwise convolutions and resizing.

use itertools::{iproduct, izip};

use super::arrays::{output, zeros};
use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::buffer::Buffer;
use crate::exec::call::Call;
use crate::exec::kernels::geometry::Geometry;
use crate::exec::kernels::sliding::Fold;
use crate::exec::kernels::vectorized;
use crate::exec::ops::pool::windows;
use crate::exec::ops::resize::{Sources, interpolate, resized_axes};

/// One output pixel's window. Offsets are in elements of channels-last data.
struct Placement<'a> {
    output: usize,
    position: [usize; 3],
    /// For each kernel position that falls on the input, its offset there and in `[kernel position][channel]`.
    taps: &'a [(usize, usize)],
}

/// Lets every window add to the gradient of the input, which starts at zero.
fn scatter(geometry: &Geometry, mut add: impl FnMut(Placement<'_>, &mut [f32])) -> Buffer {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    let mut sums = zeros(batch * deep.input * high.input * wide.input * channels);
    let columns: Vec<_> = (0..wide.output).map(|x| wide.taps(x)).collect();
    let mut taps = Vec::new();
    for (line, (image, z, y)) in iproduct!(0..batch, 0..deep.output, 0..high.output).enumerate() {
        let lines: Vec<_> = geometry.lines_under(image, z, y).collect();
        for (x, columns) in columns.iter().enumerate() {
            taps.clear();
            for &(source, first) in &lines {
                let offsets = |tap| ((source + wide.source(x, tap)) * channels, (first + tap) * channels);
                taps.extend(columns.clone().map(offsets));
            }
            add(Placement { output: (line * wide.output + x) * channels, position: [z, y, x], taps: &taps }, &mut sums);
        }
    }
    sums
}

/// The gradient of a depthwise convolution's input, with a channel for each output channel.
pub fn depthwise(geometry: &Geometry, weights: &[f32], gradient: &[f32]) -> Buffer {
    scatter(geometry, |window, sums| {
        let gradient = &gradient[window.output..][..geometry.channels];
        vectorized(
            #[inline(always)]
            move || {
                for &(source, tap) in window.taps {
                    for (sum, g, weight) in izip!(&mut sums[source..], gradient, &weights[tap..]) {
                        *sum += g * weight;
                    }
                }
            },
        );
    })
}

/// MaxPool and AveragePool.
pub fn pool(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let Some((geometry, fold, _)) = windows(call)? else { bail!("this form of pooling has no rule") };
    let (input, result, gradient) =
        (call.input(0)?.arranged(true)?, output(call)?.arranged(true)?, gradient.arranged(true)?);
    let (inputs, results, gradient) = (&*input.floats()?, &*result.floats()?, &*gradient.floats()?);
    let mut unassigned = vec![0.0; geometry.channels];
    let sums = scatter(&geometry, |window, sums| {
        let gradient = &gradient[window.output..][..geometry.channels];
        if let Fold::Max = fold {
            // Where several elements tie for the maximum, the first takes the whole gradient.
            unassigned.copy_from_slice(gradient);
            let (unassigned, maxima) = (&mut unassigned[..], &results[window.output..]);
            vectorized(
                #[inline(always)]
                move || {
                    for &(source, _) in window.taps {
                        for (sum, g, x, maximum) in
                            izip!(&mut sums[source..], &mut *unassigned, &inputs[source..], maxima)
                        {
                            let taken = if x == maximum { *g } else { 0.0 };
                            *sum += taken;
                            *g -= taken;
                        }
                    }
                },
            );
        } else {
            let count: usize = (0..3).map(|axis| fold.counted_taps(&geometry, axis, window.position[axis])).product();
            let share = 1.0 / count as f32;
            for &(source, _) in window.taps {
                sums[source..].iter_mut().zip(gradient).for_each(|(sum, g)| *sum += g * share);
            }
        }
    });
    Ok(Array::from_buffer(input.layout.clone(), sums))
}

/// Resize and Upsample: an interpolation along each axis, with the weights transposed.
pub fn resize(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let (mut result, mut axes) = (gradient.clone(), resized_axes(call)?);
    // Outer axes are interpolated in long runs, which are fast, so they go first, while the tensor is large.
    axes.sort_by_key(|&(axis, _)| result.layout.position(axis));
    for (axis, sources) in axes {
        let taps = match sources {
            Sources::Nearest(indices) => indices.into_iter().map(|index| vec![(index as usize, 1.0)]).collect(),
            Sources::Weighted(taps) => taps,
        };
        let mut readers = vec![Vec::new(); call.input(0)?.shape()[axis]];
        for (reader, taps) in taps.into_iter().enumerate() {
            taps.into_iter().for_each(|(source, weight)| readers[source].push((reader, weight)));
        }
        result = interpolate(&result, axis, &readers)?;
    }
    Ok(result)
}
