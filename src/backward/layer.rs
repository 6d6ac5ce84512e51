//! Gradients of convolutions and dense layers: each is another such layer, with the same weights.

use super::arrays::sum_to;
use super::windows::depthwise;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::Call;
use crate::exec::kernels::LANES;
use crate::exec::kernels::geometry::{Axis, Geometry};
use crate::exec::ops::layer::with_constant_weights;
use crate::exec::ops::{Layer, Op};
use crate::ir::{Linear, Network, Node, Padding, Window};
use crate::tensor::Tensor;

/// The transpose of a layer's linear map.
pub enum Adjoint {
    /// Input and output channels trade places. A convolution becomes a transposed one, and the other way round.
    Swapped(Layer),
    /// For a convolution of stride 1: a convolution with the kernel reversed, which runs on the faster kernels.
    Flipped(Layer),
    /// For other depthwise convolutions. The weights are `[kernel position][output channel]`.
    Depthwise(Vec<f32>),
}

impl Adjoint {
    pub fn new(network: &Network, node: &Node) -> Option<Self> {
        let linear = network.linear(node)?;
        let stored = network.constant_input(node, linear.weight_slot)?;
        let mut swapped = linear.clone();
        swapped.axes.swap(0, linear.axes.len() - 1);
        let Some(window) = &linear.window else {
            return Some(Self::Swapped(Layer::with_weights(swapped, stored.clone())));
        };
        // With few channels in the result, a transposed convolution fills more of each vector.
        let fills_vectors = linear.is_depthwise() || linear.group_inputs() >= LANES;
        Some(if can_flip(window) && window.groups == 1 && window.kernel.iter().all(|&size| size == 1) {
            Self::Flipped(Layer::with_weights(swapped, stored.clone()))
        } else if can_flip(window) && fills_vectors {
            Self::Flipped(flipped(&linear, &window.kernel, stored))
        } else if !window.transposed && window.groups > 1 && linear.group_inputs() == 1 {
            Self::Depthwise(linear.to_matrix(stored).permuted(&[1, 0]).to_f32().into_owned())
        } else {
            swapped.window = Some(Window { transposed: !window.transposed, ..window.clone() });
            Self::Swapped(Layer::with_weights(swapped, stored.clone()))
        })
    }

    /// The gradient of the input of the step that this was made for.
    pub fn gradient(&self, call: &Call<'_>, gradient: &Array) -> Result<Array> {
        let Op::Layer(forward) = &call.step.op else { bail!("the step is no layer") };
        self.gradient_through(forward, call, gradient)
    }

    fn gradient_through(&self, forward: &Layer, call: &Call<'_>, gradient: &Array) -> Result<Array> {
        let (input, geometry, layout) = forward.locate(call.scope, call.node)?;
        let gradient = gradient.arranged(layout.channels_last)?;
        let (data, geometry) = (gradient.floats()?, Geometry { channels: layout.row(), ..geometry });
        let (layer, geometry) = match self {
            Self::Swapped(layer) => (layer, geometry),
            Self::Flipped(layer) => (layer, Geometry { axes: geometry.axes.map(reversed), ..geometry }),
            Self::Depthwise(weights) => {
                // Each input channel feeds several neighbouring output channels, or just one.
                let copies = Layout::standard([input.count(), layout.row() / input.layout.row()]);
                let terms = Array::from_buffer(copies, depthwise(&geometry, weights, &data));
                return Ok(sum_to(&terms, &[input.count(), 1])?.relabelled(input.layout.clone()));
            }
        };
        let mut result = Buffer::scratch(input.count());
        layer.apply(&geometry, &data, &mut result);
        Ok(Array::from_buffer(input.layout.clone(), result))
    }
}

/// A convolution whose weights are computed, or of another float type. Computed weights get no gradient.
pub fn with_computed_weights(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let (network, node) = with_constant_weights(call)?;
    match (slot, Layer::new(&network, &node), Adjoint::new(&network, &node)) {
        (0, Some(forward), Some(adjoint)) => adjoint.gradient_through(&forward, call, gradient),
        _ => bail!("input {slot} has no rule"),
    }
}

/// Whether the stride is 1 and every window touches the input, so that the reversed kernel needs no negative padding.
fn can_flip(window: &Window) -> bool {
    let Window { kernel, dilations, .. } = window;
    let touches =
        |(axis, &(before, after)): (usize, &(usize, usize))| before.max(after) <= (kernel[axis] - 1) * dilations[axis];
    let all_touch =
        if let Padding::Explicit(pads) = &window.padding { pads.iter().enumerate().all(touches) } else { true };
    all_touch && !window.transposed && window.strides.iter().all(|&stride| stride == 1)
}

/// The layer with its kernel reversed, and the input and output channels of each group swapped.
fn flipped(linear: &Linear, kernel: &[usize], stored: &Tensor) -> Layer {
    let (groups, inputs, taps) = (linear.groups(), linear.group_inputs(), kernel.iter().product());
    let outputs = linear.rows() / groups;
    let swapped = linear.to_matrix(stored).reshaped([groups, outputs, taps, inputs]).permuted(&[0, 3, 2, 1]);
    let mut weights = Vec::with_capacity(swapped.count());
    for tap in swapped.to_f32().chunks(taps * outputs).flat_map(|filter| filter.rchunks(outputs)) {
        weights.extend_from_slice(tap);
    }
    let shape = [&[groups * inputs], kernel, &[outputs]].concat();
    let weights = Tensor::from_vec(&shape[..], weights);
    Layer::with_weights(Linear { axes: (0..shape.len()).collect(), shape, ..linear.clone() }, weights)
}

/// Where the reversed kernel lies on the output's gradient.
fn reversed(axis: Axis) -> Axis {
    Axis { input: axis.output, output: axis.input, before: (axis.kernel - 1) * axis.dilation - axis.before, ..axis }
}
