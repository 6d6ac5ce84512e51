//! Convolutions and dense layers of every format, seen as one weight matrix.

use super::operators::{onnx, tflite};
use super::{Kind, Network, Node, TFLITE_DOMAIN};
use crate::tensor::{ChannelAxis, Tensor};

/// A layer with constant float32 weights and, if it has one, a constant bias per output channel.
///
/// Its matrix has a row per output channel and a column per kernel position and input channel of
/// the row's group, the channel changing fastest. A dense layer reads its input in rows as long as
/// the matrix is wide.
#[derive(Debug, Clone, PartialEq)]
pub struct Linear {
    pub input_slot: usize,
    pub weight_slot: usize,
    /// Where the operator takes a bias, whether or not this node has one.
    pub bias_slot: Option<usize>,
    /// The shape of the weights as stored.
    pub shape: Vec<usize>,
    /// The stored axes in matrix order: output channel, kernel positions, input channel.
    pub axes: Vec<usize>,
    pub channels: ChannelAxis,
    /// `None` for a dense layer.
    pub window: Option<Window>,
}

/// How a kernel slides over the spatial axes.
#[derive(Debug, Clone, PartialEq)]
pub struct Window {
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub padding: Padding,
    pub groups: usize,
    /// A transposed convolution. With groups, its matrix rows each serve one channel of every group.
    pub transposed: bool,
}

/// Zeros around the input.
#[derive(Debug, Clone, PartialEq)]
pub enum Padding {
    /// Before and after, for each spatial axis.
    Explicit(Vec<(usize, usize)>),
    /// As needed to cover the input, with the odd one after.
    SameUpper,
    /// As needed to cover the input, with the odd one before.
    SameLower,
}

impl Window {
    /// The zeros before an input of `size` along a spatial axis, and the output's size there.
    /// Not for transposed convolutions.
    pub fn place(&self, axis: usize, size: usize) -> (usize, usize) {
        let stride = self.strides[axis];
        let reach = self.kernel[axis].saturating_sub(1) * self.dilations[axis] + 1;
        let covering = size.div_ceil(stride);
        let needed = (covering.saturating_sub(1) * stride + reach).saturating_sub(size);
        match &self.padding {
            Padding::Explicit(pads) => {
                let (before, after) = pads[axis];
                (before, (before + size + after).checked_sub(reach).map_or(0, |room| room / stride + 1))
            }
            Padding::SameUpper => (needed / 2, covering),
            Padding::SameLower => (needed.div_ceil(2), covering),
        }
    }
}

impl Linear {
    pub fn rows(&self) -> usize {
        self.shape[self.axes[0]]
    }

    pub fn columns(&self) -> usize {
        self.axes[1..].iter().map(|&axis| self.shape[axis]).product()
    }

    pub fn groups(&self) -> usize {
        self.window.as_ref().map_or(1, |window| window.groups)
    }

    /// The input channels that one row reads.
    pub fn group_inputs(&self) -> usize {
        self.shape[self.axes[self.axes.len() - 1]]
    }

    pub fn outputs(&self) -> usize {
        if self.is_transposed() { self.rows() * self.groups() } else { self.rows() }
    }

    pub fn is_transposed(&self) -> bool {
        self.window.as_ref().is_some_and(|window| window.transposed)
    }

    /// Whether each output channel reads one input channel of its own.
    pub fn is_depthwise(&self) -> bool {
        self.groups() > 1 && self.groups() == self.rows() && self.group_inputs() == 1 && !self.is_transposed()
    }

    /// Stored weights as `[rows, columns]`.
    pub fn to_matrix(&self, stored: &Tensor) -> Tensor {
        stored.permuted(&self.axes).reshaped([self.rows(), self.columns()])
    }

    /// The inverse of [`Self::to_matrix`].
    pub fn to_stored(&self, matrix: &Tensor) -> Tensor {
        matrix.unpermuted(&self.shape, &self.axes)
    }
}

impl Network {
    /// The node as a weight matrix, if it is one.
    pub fn linear(&self, node: &Node) -> Option<Linear> {
        (node.kind() == Kind::Weighted).then_some(())?;
        let linear = if node.domain == TFLITE_DOMAIN { tflite::linear(self, node) } else { onnx::linear(self, node) }?;
        let weights = &self[node.input(linear.weight_slot)?];
        let grouped = if linear.is_transposed() { linear.group_inputs() } else { linear.rows() };
        let plain_bias = linear.bias_slot.and_then(|slot| node.input(slot)).is_none_or(|bias| {
            let per_channel =
                |bias: &Tensor| bias.count() == linear.outputs() && bias.shape().last() == Some(&bias.count());
            self[bias].is_f32() && self[bias].constant.as_ref().is_some_and(per_channel)
        });
        let sound = weights.is_f32() && !linear.shape.contains(&0) && grouped.is_multiple_of(linear.groups());
        (sound && plain_bias && node.input(linear.input_slot).is_some() && node.output(0).is_some()).then_some(linear)
    }
}
