//! Where a window lies on its input, always as three spatial axes.

use std::ops::Range;

/// One spatial axis of a sliding window.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the input.
    pub before: usize,
}

/// A window over `[batch, depth, height, width, channel]`.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub batch: usize,
    pub channels: usize,
    pub axes: [Axis; 3],
}

impl Axis {
    /// Stands in for an axis that the tensor does not have.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, before: 0 };

    /// The length of padded input that the windows cover.
    pub fn reach(&self) -> usize {
        (self.output - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }

    /// The kernel positions that fall on the input, for one output position.
    pub fn taps(&self, output: usize) -> Range<usize> {
        let below = |edge: usize| edge.saturating_sub(output * self.stride).div_ceil(self.dilation).min(self.kernel);
        below(self.before)..below(self.before + self.input)
    }

    /// The input position under one of [`Self::taps`].
    pub fn source(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.before
    }
}

impl Geometry {
    /// From at most three axes.
    pub fn new(batch: usize, channels: usize, given: &[Axis]) -> Self {
        let mut axes = [Axis::UNIT; 3];
        axes[3 - given.len()..].copy_from_slice(given);
        Self { batch, channels, axes }
    }

    /// The input lines under the windows of one output line: the first pixel of each, and its first kernel position.
    pub fn lines_under(&self, image: usize, z: usize, y: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let [deep, high, wide] = self.axes;
        itertools::iproduct!(deep.taps(z), high.taps(y)).map(move |(tap_z, tap_y)| {
            let line = (image * deep.input + deep.source(z, tap_z)) * high.input + high.source(y, tap_y);
            (line * wide.input, (tap_z * high.kernel + tap_y) * wide.kernel)
        })
    }

    pub fn output_pixels(&self) -> usize {
        self.batch * self.axes.iter().map(|axis| axis.output).product::<usize>()
    }
}
