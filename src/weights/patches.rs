//! A layer's input as the rows that its weight matrix multiplies, one for each output position.

use crate::ir::{Linear, Window};

/// One sample's input to a layer. A patch holds the matrix columns of each group in turn.
pub struct Patches<'a> {
    linear: &'a Linear,
    /// With channels innermost.
    data: &'a [f32],
    axes: Vec<Axis>,
    channels: usize,
    /// For a dense layer, the rows that are not padding.
    real: Option<Vec<usize>>,
}

/// How the kernel moves along one spatial axis.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: usize,
    outputs: usize,
}

impl Axis {
    fn new(window: &Window, axis: usize, size: usize) -> Self {
        let (before, outputs) = window.place(axis, size);
        Self {
            size,
            taps: window.kernel[axis],
            stride: window.strides[axis],
            dilation: window.dilations[axis],
            before,
            outputs,
        }
    }

    /// The input position under a tap, unless it is padding.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.before).filter(|&position| position < self.size)
    }
}

impl<'a> Patches<'a> {
    /// `spatial` has the input's size along each axis of the layer's window. `real` flags a dense layer's rows.
    pub fn new(linear: &'a Linear, data: &'a [f32], spatial: &[usize], real: Option<&[bool]>) -> Self {
        let of_window =
            |window| spatial.iter().enumerate().map(|(axis, &size)| Axis::new(window, axis, size)).collect();
        let axes = linear.window.as_ref().map_or_else(Vec::new, of_window);
        let channels = linear.group_inputs() * linear.groups();
        let real = real.filter(|real| linear.window.is_none() && real.len() * channels == data.len());
        let real = real.map(|real| (0..real.len()).filter(|&row| real[row]).collect());
        Self { linear, data, axes, channels, real }
    }

    fn image_size(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product::<usize>() * self.channels
    }

    pub fn count(&self) -> usize {
        let images = self.real.as_ref().map_or(self.data.len() / self.image_size().max(1), Vec::len);
        images * self.axes.iter().map(|axis| axis.outputs).product::<usize>()
    }

    fn image(&self, index: usize) -> &[f32] {
        &self.data[self.real.as_ref().map_or(index, |real| real[index]) * self.image_size()..][..self.image_size()]
    }

    /// Puts the channels under one tap into their places in a patch.
    fn spread(&self, tap: usize, channels: &[f32], patch: &mut [f32], put: impl Fn(&mut f32, f32)) {
        let run = self.linear.group_inputs();
        for (group, channels) in
            patch.chunks_exact_mut(patch.len() / self.linear.groups()).zip(channels.chunks_exact(run))
        {
            group[tap * run..][..run].iter_mut().zip(channels).for_each(|(slot, &x)| put(slot, x));
        }
    }

    /// Copies one patch into a slice of zeros.
    pub fn copy(&self, index: usize, patch: &mut [f32]) {
        let positions: usize = self.axes.iter().map(|axis| axis.outputs).product();
        let image = self.image(index / positions);
        for tap in 0..self.axes.iter().map(|axis| axis.taps).product() {
            let (mut output, mut taps, mut stride, mut offset) = (index % positions, tap, self.channels, Some(0));
            for axis in self.axes.iter().rev() {
                offset =
                    offset.zip(axis.source(output % axis.outputs, taps % axis.taps)).map(|(sum, at)| sum + at * stride);
                (output, taps, stride) = (output / axis.outputs, taps / axis.taps, stride * axis.size);
            }
            if let Some(offset) = offset {
                self.spread(tap, &image[offset..][..self.channels], patch, |slot, x| *slot = x);
            }
        }
    }

    /// The sum of all patches, found axis by axis without forming any.
    pub fn sum(&self) -> Vec<f32> {
        let mut total = vec![0.0; self.linear.columns() * self.linear.groups()];
        let positions: usize = self.axes.iter().map(|axis| axis.outputs).product();
        for index in 0..self.count() / positions.max(1) {
            let mut sums = std::borrow::Cow::Borrowed(self.image(index));
            let mut inner = sums.len();
            for axis in &self.axes {
                inner /= axis.size;
                let mut reduced = vec![0.0; sums.len() / axis.size * axis.taps];
                for (block, taps) in
                    sums.chunks_exact(axis.size * inner).zip(reduced.chunks_exact_mut(axis.taps * inner))
                {
                    for (tap, sum) in taps.chunks_exact_mut(inner).enumerate() {
                        for position in (0..axis.outputs).filter_map(|output| axis.source(output, tap)) {
                            sum.iter_mut().zip(&block[position * inner..]).for_each(|(sum, x)| *sum += x);
                        }
                    }
                }
                sums = reduced.into();
            }
            for (tap, channels) in sums.chunks_exact(self.channels).enumerate() {
                self.spread(tap, channels, &mut total, |slot, x| *slot += x);
            }
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Padding;
    use crate::tensor::ChannelAxis;

    #[test]
    fn patches_follow_the_window_and_add_up_to_their_sum() {
        let padding = Padding::Explicit(vec![(1, 0), (0, 1)]);
        let window = Window {
            kernel: vec![2, 2],
            strides: vec![2, 1],
            dilations: vec![1, 2],
            padding,
            groups: 2,
            transposed: false,
        };
        let (shape, axes) = (vec![2, 1, 2, 2], vec![0, 2, 3, 1]);
        let linear = Linear {
            input_slot: 0,
            weight_slot: 1,
            bias_slot: None,
            shape,
            axes,
            channels: ChannelAxis::Second,
            window: Some(window),
        };
        // Three by three pixels; the second channel is the negative of the first.
        let data: Vec<f32> = (1..=9).flat_map(|pixel| [pixel as f32, -pixel as f32]).collect();
        let patches = Patches::new(&linear, &data, &[3, 3], None);
        let copy = |index| {
            let mut patch = vec![0.0; 8];
            patches.copy(index, &mut patch);
            patch
        };
        assert_eq!(patches.count(), 4);
        assert_eq!(copy(0), [0.0, 0.0, 1.0, 3.0, 0.0, 0.0, -1.0, -3.0]);
        assert_eq!(copy(3), [5.0, 0.0, 8.0, 0.0, -5.0, 0.0, -8.0, 0.0]);
        let added: Vec<f32> = (0..8).map(|column| (0..4).map(|index| copy(index)[column]).sum()).collect();
        assert_eq!(patches.sum(), added);
    }
}
