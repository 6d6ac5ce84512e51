//! Channels-last convolutions, plain and transposed, as matrix products.

use std::ops::Range;

use itertools::iproduct;

use super::Sink;
use super::gemm::{Packed, Rows, Start};
use super::geometry::Geometry;
use crate::exec::buffer::Buffer;

/// `groups` has a matrix per group, with a row per kernel position and input channel.
pub fn convolve(geometry: &Geometry, input: &[f32], groups: &[Packed], bias: &[f32], sink: &mut dyn Sink) {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    let overhangs = geometry.axes.iter().any(|axis| axis.before > 0 || axis.reach() > axis.input);
    let sizes = geometry.axes.map(|axis| if overhangs { axis.reach() } else { axis.input });
    let padded = overhangs.then(|| pad(geometry, input));
    let input = padded.as_deref().unwrap_or(input);
    let offset = |z: usize, y: usize, x: usize| ((z * sizes[1] + y) * sizes[2] + x) * channels;

    // Neighbouring kernel positions merge into one run, which keeps layers of few channels fast.
    let (inputs, outputs) = (channels / groups.len(), groups[0].width());
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (z, y, x) in iproduct!(0..deep.kernel, 0..high.kernel, 0..wide.kernel) {
        let start = offset(z * deep.dilation, y * high.dilation, x * wide.dilation);
        match runs.last_mut() {
            Some(run) if run.end == start => run.end += inputs,
            _ => runs.push(start..start + inputs),
        }
    }

    let mut lines = iproduct!(0..batch, 0..deep.output, 0..high.output)
        .map(|(image, z, y)| offset(image * sizes[0] + z * deep.stride, y * high.stride, 0));
    let (mut line, mut columns, mut starts) = (0, 0..0, Vec::new());
    for block in groups[0].blocks(geometry.output_pixels()) {
        starts.clear();
        while starts.len() < block.len() {
            if columns.is_empty() {
                (line, columns) = (lines.next().expect("the blocks cover the output"), 0..wide.output);
            }
            let taken = columns.start..columns.end.min(columns.start + block.len() - starts.len());
            columns.start = taken.end;
            starts.extend(taken.map(|x| line + x * wide.stride * channels));
        }
        for (group, matrix) in groups.iter().enumerate() {
            let left = Rows { data: &input[group * inputs..], starts: &starts, runs: &runs };
            let out = &mut sink.data()[block.start * bias.len() + group * outputs..];
            matrix.multiply(left, Start::Bias(&bias[group * outputs..]), out, bias.len());
        }
        sink.finished(block.end * bias.len());
    }
}

/// The part of the zero-padded input that the windows cover.
fn pad(geometry: &Geometry, input: &[f32]) -> Buffer {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    let line = wide.reach() * channels;
    let mut padded = Buffer::scratch(batch * deep.reach() * high.reach() * line);
    let before = (wide.before * channels).min(line);
    let copied = (wide.input * channels).min(line - before);
    for ((image, z, y), out) in iproduct!(0..batch, 0..deep.reach(), 0..high.reach()).zip(padded.chunks_mut(line)) {
        let (z, y) = (z.wrapping_sub(deep.before), y.wrapping_sub(high.before));
        if z < deep.input && y < high.input {
            let from = ((image * deep.input + z) * high.input + y) * wide.input * channels;
            out[..before].fill(0.0);
            out[before..][..copied].copy_from_slice(&input[from..][..copied]);
            out[before + copied..].fill(0.0);
        } else {
            out.fill(0.0);
        }
    }
    padded
}

/// A transposed convolution. `geometry` is that of the convolution that it undoes, so its `output`
/// sizes are those of `input`. `groups` has a matrix per group and kernel position, the latter changing faster.
pub fn spread(geometry: &Geometry, input: &[f32], groups: &[Packed], bias: &[f32], sink: &mut dyn Sink) {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    let out = sink.data();
    out.chunks_mut(bias.len()).for_each(|pixel| pixel.copy_from_slice(bias));
    let (group_count, outputs) = (groups.len() / geometry.taps(), groups[0].width());
    let inputs = channels / group_count;
    let run = 0..inputs;
    let starts: Vec<_> = (0..wide.output).map(|x| x * channels).collect();
    // For each horizontal kernel position, the input columns that land inside the result.
    let landing = |tap: usize| {
        let below = |edge: usize| edge.saturating_sub(tap * wide.dilation).div_ceil(wide.stride).min(wide.output);
        below(wide.before)..below(wide.before + wide.input)
    };
    for (line, (image, z, y)) in iproduct!(0..batch, 0..deep.output, 0..high.output).enumerate() {
        for (tap_z, tap_y, tap_x, group) in iproduct!(deep.taps(z), high.taps(y), 0..wide.kernel, 0..group_count) {
            let columns = landing(tap_x);
            let matrix = &groups[((group * deep.kernel + tap_z) * high.kernel + tap_y) * wide.kernel + tap_x];
            let data = &input[line * wide.output * channels + group * inputs..];
            let out_line = (image * deep.input + deep.source(z, tap_z)) * high.input + high.source(y, tap_y);
            for block in matrix.blocks(columns.len()) {
                let block = columns.start + block.start..columns.start + block.end;
                let pixel = out_line * wide.input + wide.source(block.start, tap_x);
                let left = Rows { data, starts: &starts[block], runs: std::slice::from_ref(&run) };
                let out = &mut out[pixel * bias.len() + group * outputs..];
                matrix.multiply(left, Start::Output, out, wide.stride * bias.len());
            }
        }
    }
}
