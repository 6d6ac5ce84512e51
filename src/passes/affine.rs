//! Folds a scale and shift per channel into the weighted layer before it, in any format.
//!
//! That covers batch norm, and Mul, Div, Add and Sub with a constant.

use super::batch_norm::scale_and_shift;
use super::patch::Patch;
use super::sweep::Sweep;
use crate::ir::{Kind, Linear, Network, Node, TFLITE_DOMAIN, ValueId};
use crate::tensor::{ChannelAxis, DType, Tensor};

/// Folding copies weights out of their mapped file. In a network with more elements, a Mul is not worth that memory.
const MOST_COPIED_ELEMENTS: usize = 1 << 28;

/// `y = scale * x + shift`, with an entry for each channel.
struct Affine {
    scale: Vec<f32>,
    shift: Vec<f32>,
}

/// A weighted node and, where it has no slot for a bias, the Add that holds one.
struct Layer<'a> {
    node: &'a Node,
    linear: Linear,
    /// The Add that holds the bias, and the slot of its constant.
    add: Option<(&'a Node, usize)>,
}

pub fn fold(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let network = sweep.network();
    let is_batch_norm = node.kind() == Kind::BatchNorm;
    let input = if is_batch_norm { node.input(0)? } else { constant_operand(network, node)?.0 };
    let layer = Layer::ending_in(sweep, input)?;
    (!has_fused_activation(layer.node)).then_some(())?;
    let Affine { scale, shift } = layer.affine(network, node)?;
    let (mut weighted, mut patch) = (layer.node.clone(), sweep.patch());
    if sweep.keeps_name(node) {
        (!sweep.keeps_name(layer.node)).then_some(())?;
        weighted.name.clone_from(&node.name);
    }

    let mut add = layer.add.map(|(add, slot)| (add.clone(), slot));
    let bias_place = layer.add.or(layer.linear.bias_slot.map(|slot| (layer.node, slot)));
    let bias = bias_place.and_then(|(holder, slot)| network.constant_input(holder, slot));
    if bias.is_some() || shift.iter().any(|&shift| shift != 0.0) {
        let old = bias.map_or_else(|| vec![0.0; scale.len()], |bias| spread(bias, scale.len()));
        let new: Vec<_> = (0..old.len()).map(|c| old[c] * scale[c] + shift[c]).collect();
        let new = finite([new.len()], new)?;
        match &mut add {
            Some((add, slot)) => sweep.set_constant_input(&mut patch, add, *slot, "bias", new),
            None => sweep.set_constant_input(&mut patch, &mut weighted, layer.linear.bias_slot?, "bias", new),
        }
    }
    if scale.iter().any(|&scale| scale != 1.0) {
        let slot = layer.linear.weight_slot;
        let is_cheap = is_batch_norm || sweep.constant_elements().0 <= MOST_COPIED_ELEMENTS;
        (is_cheap && !sweep.is_shared(weighted.input(slot)?)).then_some(())?;
        let weights = scaled_weights(&layer.linear, network.constant_input(layer.node, slot)?, &scale)?;
        sweep.set_constant_input(&mut patch, &mut weighted, slot, "weights", weights);
    }

    // The layer's last node takes over the output. The old nodes go when their results lose their readers.
    match add {
        Some((mut add, slot)) => {
            let product = patch.add_value(network[weighted.output(0)?].clone());
            weighted.outputs = vec![Some(product)];
            add.set_input(1 - slot, product);
            add.outputs = vec![node.output(0)];
            Some(patch.with(weighted).with(add))
        }
        None => Some(patch.with(Node { outputs: vec![node.output(0)], ..weighted })),
    }
}

impl<'a> Layer<'a> {
    /// The layer that writes a value, if nothing but the visited node needs what it computes.
    fn ending_in(sweep: &'a Sweep, value: ValueId) -> Option<Self> {
        let network = sweep.network();
        let last = sweep.private_writer(value)?;
        if let Some(linear) = network.linear(last) {
            return Some(Self { node: last, linear, add: None });
        }
        let (product, slot) = constant_operand(network, last).filter(|_| last.kind() == Kind::Add)?;
        let node = sweep.private_writer(product)?;
        let linear = network.linear(node).filter(|linear| linear.bias_slot.is_none())?;
        let layer = Self { node, linear, add: Some((last, slot)) };
        layer.per_channel(network, network.constant_input(last, slot)?).map(|_| layer)
    }

    /// The rank of the layer's output, where it is known.
    fn rank(&self, network: &Network) -> Option<usize> {
        match &self.linear.window {
            Some(window) => Some(window.kernel.len() + 2),
            None if self.node.is("Gemm") => Some(2),
            None => network[self.node.output(0)?].rank(),
        }
    }

    /// A constant's value for each channel, if broadcasting it varies along nothing else and adds no axis.
    fn per_channel(&self, network: &Network, constant: &Tensor) -> Option<Vec<f32>> {
        let (shape, channels) = (constant.shape(), self.linear.outputs());
        let rank = self.rank(network).unwrap_or(1);
        let from_end = if self.linear.channels == ChannelAxis::Second { rank - 2 } else { 0 };
        let along_channels = constant.count() == channels && shape.iter().rev().nth(from_end) == Some(&channels);
        (shape.len() <= rank && (constant.count() == 1 || along_channels)).then(|| spread(constant, channels))
    }

    /// What a node does to each of the layer's channels.
    fn affine(&self, network: &Network, node: &Node) -> Option<Affine> {
        let channels = self.linear.outputs();
        if node.kind() == Kind::BatchNorm {
            let (scale, shift) = scale_and_shift(network, node)?;
            let same_axis = self.linear.channels == ChannelAxis::Second || self.rank(network) == Some(2);
            return (same_axis && scale.len() == channels).then_some(Affine { scale, shift });
        }
        let (_, slot) = constant_operand(network, node)?;
        let values = self.per_channel(network, network.constant_input(node, slot)?)?;
        let (all, each) = (|value| vec![value; channels], |f: fn(f32) -> f32| values.iter().copied().map(f).collect());
        let (scale, shift) = match (node.kind(), slot) {
            _ if is_division(node) => (slot == 1).then(|| (each(f32::recip), all(0.0)))?,
            (Kind::Mul, _) => (values, all(0.0)),
            (Kind::Add, _) => (all(1.0), values),
            (_, 0) => (all(-1.0), values),
            _ => (all(1.0), each(|value| -value)),
        };
        Some(Affine { scale, shift })
    }
}

/// TFLite's reader makes nodes of the usual activations, but leaves the rare ones and those of unknown operators.
fn has_fused_activation(node: &Node) -> bool {
    node.int("fused_activation").is_some_and(|code| code != 0)
}

fn is_division(node: &Node) -> bool {
    node.is("Div") || node.domain == TFLITE_DOMAIN && node.op == "DIV"
}

/// For arithmetic on an activation and a float32 constant: the activation, and the slot of the constant.
fn constant_operand(network: &Network, node: &Node) -> Option<(ValueId, usize)> {
    let is_arithmetic = matches!(node.kind(), Kind::Add | Kind::Sub | Kind::Mul) || is_division(node);
    (is_arithmetic && node.inputs.len() == 2 && !has_fused_activation(node)).then_some(())?;
    let is_constant = |&slot: &usize| network.constant_input(node, slot).is_some_and(|c| c.dtype() == DType::F32);
    let slot = [1, 0].into_iter().find(is_constant)?;
    Some((node.input(1 - slot)?, slot))
}

fn spread(constant: &Tensor, channels: usize) -> Vec<f32> {
    constant.to_f32().iter().copied().cycle().take(channels).collect()
}

fn scaled_weights(linear: &Linear, weights: &Tensor, scale: &[f32]) -> Option<Tensor> {
    let mut values = weights.to_f32().into_owned();
    let run = linear.shape[linear.axes[0] + 1..].iter().product();
    // A transposed convolution stores its groups one after another, each with the rows of its own channels.
    let group_size = values.len() / (scale.len() / linear.rows());
    for (group, scale) in values.chunks_mut(group_size).zip(scale.chunks(linear.rows())) {
        for (run, scale) in group.chunks_mut(run).zip(scale.iter().cycle()) {
            run.iter_mut().for_each(|weight| *weight *= scale);
        }
    }
    finite(weights.shape(), values)
}

fn finite(shape: impl Into<Vec<usize>>, values: Vec<f32>) -> Option<Tensor> {
    values.iter().fold(true, |finite, value| finite & value.is_finite()).then(|| Tensor::from_vec(shape, values))
}
