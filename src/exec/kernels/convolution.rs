//! Channels-last convolutions, plain and transposed, as matrix products.

use std::ops::Range;

use itertools::iproduct;

use super::copy::Walk;
use super::gemm::{Packed, Rows, Start};
use super::geometry::Geometry;
use super::{Ahead, Sink};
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
        let count = block.len() * bias.len();
        let operand = sink.fused_operand().map(|data| Ahead::of(data, block.start * bias.len(), count));
        let mut next = [Ahead::of(sink.data(), block.end * bias.len(), count), operand.unwrap_or_default()];
        for (group, matrix) in groups.iter().enumerate() {
            let left = Rows { data: &input[group * inputs..], starts: &starts, runs: &runs };
            let out = &mut sink.data()[block.start * bias.len() + group * outputs..];
            matrix.multiply(left, Start::Bias(&bias[group * outputs..]), out, bias.len(), std::mem::take(&mut next));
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

/// A transposed convolution. `geometry` describes the plain convolution from its result to `input`, so the `output`
/// sizes are those of `input`. `groups` has a matrix per group, with a column per kernel position and output channel.
pub fn convolve_transposed(geometry: &Geometry, input: &[f32], groups: &[Packed], bias: &[f32], sink: &mut dyn Sink) {
    let Geometry { batch, channels, axes: [deep, high, wide] } = *geometry;
    let out = sink.data();
    Walk::new(0, &[out.len() / bias.len(), bias.len()], &[0, 1]).copy(bias, 0, out);
    let (inputs, outputs, width) = (channels / groups.len(), bias.len() / groups.len(), groups[0].width());
    let (run, line_taps) = (0..inputs, Vec::from_iter((0..wide.output).map(|x| wide.taps(x))));
    let lines = iproduct!(0..batch, 0..deep.output, 0..high.output);
    let lines: Vec<_> = lines.map(|(image, z, y)| geometry.lines_under(image, z, y).collect::<Vec<_>>()).collect();
    for (block, (group, matrix)) in iproduct!(groups[0].blocks(geometry.output_pixels()), groups.iter().enumerate()) {
        let starts: Vec<_> = block.clone().map(|pixel| pixel * channels + group * inputs).collect();
        let mut products = Buffer::scratch(block.len() * width);
        let left = Rows { data: input, starts: &starts, runs: std::slice::from_ref(&run) };
        matrix.multiply(left, Start::Zero, &mut products, width, Default::default());
        for (pixel, products) in block.zip(products.chunks(width)) {
            let x = pixel % wide.output;
            for &(line, first_tap) in &lines[pixel / wide.output] {
                for tap in line_taps[x].clone() {
                    let sums = &mut out[(line + wide.source(x, tap)) * bias.len() + group * outputs..][..outputs];
                    sums.iter_mut().zip(&products[(first_tap + tap) * outputs..]).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
}
