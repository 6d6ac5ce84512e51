//! Turns a plan and ranges into numbers: scales, offsets, weight codes and biases.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use super::weights::{Grid, Matrix, Weights};
use super::{EncodingId, Layer, Plan, StoredInput, ranges, sharing};
use crate::error::{Error, Result};
use crate::ir::{Linear, Network, Node, NodeId, ValueId};
use crate::scheme::{Params, Range, Scheme};
use crate::target::{BiasType, Target};
use crate::tensor::{ChannelAxis, DType, Tensor};

/// A bias takes at most half of an int32, which leaves the rest to the products and to corrections.
const BIAS_CODES: f32 = (1u32 << 30) as f32;
/// Fixed-point kernels refuse a much smaller factor from sums to output codes.
const LEAST_MULTIPLIER: f32 = 1.0 / (1u32 << 26) as f32;

/// The scales, offsets, weight codes and biases of one plan.
#[derive(Debug, Clone)]
pub struct Quantization {
    /// By encoding.
    pub ranges: Vec<Range>,
    pub params: Vec<Params>,
    /// For each of the plan's layers.
    pub weights: BTreeMap<NodeId, Weights>,
    /// For each of the plan's stored inputs, with the codes as a matrix.
    inputs: BTreeMap<NodeId, Vec<Weights>>,
}

impl std::ops::Index<EncodingId> for Quantization {
    type Output = Params;
    fn index(&self, id: EncodingId) -> &Params {
        &self.params[id.0]
    }
}

impl Quantization {
    /// Solves the encodings from the activations' ranges, and rounds every weight to its nearest code.
    pub fn nearest(
        network: &Network,
        plan: &Plan,
        target: &Target,
        range_of: &(dyn Fn(ValueId, Scheme) -> Range + Sync),
    ) -> Result<Self> {
        let solve = |encoding: &super::Encoding| {
            if let Some(fixed) = encoding.fixed {
                return (fixed.span(), fixed);
            }
            let of_member = |&member: &ValueId| match &network[member].constant {
                Some(constant) => ranges::of_constant(constant),
                None => range_of(member, encoding.scheme),
            };
            let covering = || encoding.members.iter().map(of_member).fold(Range::EMPTY, Range::union);
            let mut range = encoding.pin.map_or_else(covering, |pin| pin.range);
            if range.magnitude() > 0.0 && range.magnitude() < target.least_range {
                range.max = range.max.max(range.min.min(0.0) + target.least_range);
            }
            let mut params = encoding.scheme.params_of_valid(range);
            if encoding.pin.is_none() && encoding.members.iter().any(|member| plan.unit_fractions.contains(member)) {
                params.scale = unit_fraction(params.scale);
            }
            (range, params)
        };
        let (ranges, params) = plan.encodings.par_iter().map(solve).unzip();
        let mut solved = Self { ranges, params, weights: BTreeMap::new(), inputs: BTreeMap::new() };
        let nodes: Vec<_> = network.nodes().filter_map(|node| Some((node, plan.layers.get(&node.id)?))).collect();
        let in_node = |node: &Node, error: Error| error.within(format!("node `{}`", network.label(node)));
        // Layers that share weights get equal codes only from equal floors.
        let key = |layer: &Layer| sharing::key(network, layer.weight, &layer.linear);
        let mut floors: HashMap<_, Vec<f32>> = HashMap::new();
        for (node, layer) in &nodes {
            let own = solved.scale_floors(plan, node, layer.float_bias(network).as_deref());
            let common = floors.entry(key(layer)).or_insert_with(|| own.clone());
            common.iter_mut().zip(own).for_each(|(common, own)| *common = common.max(own));
        }
        let round = |&(node, layer): &(&Node, &Layer)| {
            let rounded =
                round_nearest(&layer.linear, &layer.grid(), layer.float_weights(network), &floors[&key(layer)]);
            Ok((node.id, Weights { bias: layer.float_bias(network), ..rounded.map_err(|error| in_node(node, error))? }))
        };
        solved.weights = nodes.par_iter().map(round).collect::<Result<_>>()?;
        for (node, inputs) in network.nodes().filter_map(|node| Some((node, plan.stored_inputs.get(&node.id)?))) {
            let rounded: Result<_> = inputs.iter().map(|stored| stored.nearest(network)).collect();
            solved.inputs.insert(node.id, rounded.map_err(|error| in_node(node, error))?);
        }
        Ok(solved)
    }

    /// The weights of a node that is no plain layer, each with its codes. Empty for any other node.
    pub fn stored_inputs<'a>(
        &'a self,
        plan: &'a Plan,
        node: NodeId,
    ) -> impl Iterator<Item = (&'a StoredInput, &'a Weights)> + use<'a> {
        plan.stored_inputs.get(&node).into_iter().flatten().zip(self.inputs.get(&node).into_iter().flatten())
    }

    /// The codes of the weights in one of the slots that [`Plan::weight_forms`] lists.
    pub fn weights_in(&self, plan: &Plan, node: NodeId, slot: usize) -> Option<&Weights> {
        let stored = || plan.stored_inputs.get(&node)?.iter().position(|stored| stored.input.slot == slot);
        self.weights.get(&node).or_else(|| self.inputs.get(&node)?.get(stored()?))
    }

    /// For each matrix row, the least weight scale at which the bias and the kernel's multiplier fit.
    pub fn scale_floors(&self, plan: &Plan, node: &Node, bias: Option<&[f32]>) -> Vec<f32> {
        let rows = plan.layers[&node.id].linear.rows();
        let Some(input) = plan.layer_input(node.id).map(|id| self[id].scale) else { return vec![0.0; rows] };
        let output = node.output(0).and_then(|output| plan.stored.get(&output)).map_or(0.0, |&id| self[id].scale);
        let mut floors = vec![output / input * LEAST_MULTIPLIER; rows];
        // A runtime may turn a float bias into int32 itself, so that has to fit too.
        let codes = if plan.layers[&node.id].bias_type == BiasType::Int64 { BIAS_CODES * 256.0 } else { BIAS_CODES };
        for (channel, bias) in bias.unwrap_or_default().iter().enumerate() {
            floors[channel % rows] = floors[channel % rows].max(bias.abs() / input / codes);
        }
        floors
    }

    /// The weight scales for a layer's integer kernel.
    ///
    /// From a multiplier of 255 on, every sum but zero saturates an 8-bit output, so a smaller scale that keeps the
    /// multiplier within the kernel's limit changes no result.
    pub fn kernel_scales(&self, plan: &Plan, node: NodeId, output: Option<Params>) -> Vec<f32> {
        let limit =
            || Some(plan.layers[&node].largest_multiplier? * output?.scale / self[plan.layer_input(node)?].scale);
        let largest = limit().unwrap_or(f32::MAX);
        self.weights[&node].steps.iter().map(|step| step.scale.min(largest)).collect()
    }

    /// Whether the lowest and highest code of a clamp's output already limit it as the clamp does.
    pub fn saturates_like(&self, network: &Network, plan: &Plan, clamp: &Node) -> bool {
        let params = clamp.output(0).and_then(|output| plan.stored.get(&output)).map(|&id| self[id]);
        params.zip(network.clamp_bounds(clamp)).is_some_and(|(params, bounds)| {
            (params.quantize(bounds.min), params.quantize(bounds.max)) == params.scheme.codes()
        })
    }

    /// An integer bias and each output channel's scale, for a layer that has one.
    pub fn bias_codes(&self, plan: &Plan, node: NodeId) -> Option<(Tensor, Vec<f32>)> {
        let (dtype, limit) = match plan.layers[&node].bias_type {
            BiasType::Float32 => return None,
            BiasType::Int32 => (DType::I32, f64::from(i32::MAX)),
            BiasType::Int64 => (DType::I64, i64::MAX as f64),
        };
        let (weights, input) = (&self.weights[&node], self[plan.layer_input(node)?].scale);
        let bias = weights.bias.as_ref()?;
        let scales: Vec<_> = weights.steps.iter().cycle().take(bias.len()).map(|step| step.scale * input).collect();
        let code =
            |(&bias, &scale): (&f32, &f32)| (f64::from(bias) / f64::from(scale)).round_ties_even().clamp(-limit, limit);
        Some((Tensor::vector(bias.iter().zip(&scales).map(code).collect()).cast(dtype)?, scales))
    }

    /// The floats that a layer's bias stands for, in the old bias's shape. Zeros for a layer without one.
    pub fn restored_bias(&self, network: &Network, plan: &Plan, node: NodeId) -> Tensor {
        let layer = &plan.layers[&node];
        let values = match self.bias_codes(plan, node) {
            Some((codes, scales)) => codes.to_f32().iter().zip(scales).map(|(code, scale)| code * scale).collect(),
            None => self.weights[&node].bias.clone().unwrap_or_else(|| vec![0.0; layer.linear.outputs()]),
        };
        let old = layer.bias.and_then(|bias| network[bias].constant.as_ref());
        Tensor::from_vec(old.map_or(vec![values.len()], |old| old.shape().to_vec()), values)
    }

    /// A constant operand's codes, in the encoding's storage type.
    pub fn constant_codes(&self, constant: &Tensor, encoding: EncodingId) -> Tensor {
        let params = self[encoding];
        let codes = constant.to_f32().iter().map(|&value| params.quantize(value)).collect();
        Tensor::from_vec(constant.shape(), codes).cast(params.scheme.dtype()).expect("schemes are stored as numbers")
    }
}

/// `floors` has the least scale of each row.
fn round_nearest(linear: &Linear, grid: &Grid, weights: &Tensor, floors: &[f32]) -> Result<Weights> {
    let (matrix, mut floors) = (Matrix::stored(linear, weights), floors.to_vec());
    grid.level(&matrix, &mut floors);
    Weights::by_strips(linear, grid, &matrix, |first, strip| {
        let mut steps = Vec::new();
        for (row, &floor) in strip.chunks_exact_mut(grid.columns).zip(&floors[first..]) {
            for span in &grid.spans {
                let step = grid.fit(&row[span.clone()], floor, [1.0; 2]);
                grid.round(&mut row[span.clone()], step);
                steps.push(step);
            }
        }
        steps
    })
}

impl StoredInput {
    /// Its matrix as a dense layer.
    fn dense(&self) -> (Linear, Grid) {
        let linear = Linear {
            input_slot: 0,
            weight_slot: self.input.slot,
            bias_slot: None,
            shape: vec![self.input.rows(), self.input.columns()],
            axes: vec![0, 1],
            channels: ChannelAxis::Last,
            window: None,
        };
        let grid = Grid::new(&linear, self.form);
        (linear, grid)
    }

    fn nearest(&self, network: &Network) -> Result<Weights> {
        let (linear, grid) = self.dense();
        let stored = network[self.input.weight].constant.as_ref().expect("weights are constant");
        let mut matrix = self.input.to_matrix(stored).to_f32().into_owned();
        matrix.iter_mut().zip(self.column_scales.iter().cycle()).for_each(|(weight, scale)| *weight /= scale);
        round_nearest(&linear, &grid, &Tensor::vector(matrix), &vec![0.0; linear.rows()])
    }

    /// The floats that the codes stand for, in the stored shape.
    pub fn restored(&self, weights: &Weights) -> Tensor {
        let (linear, grid) = self.dense();
        let mut matrix = weights.restored(&linear, &grid);
        matrix.iter_mut().zip(self.column_scales.iter().cycle()).for_each(|(weight, scale)| *weight *= scale);
        self.input.to_stored(&Tensor::vector(matrix))
    }
}

/// The next larger scale whose reciprocal is just above a whole number, so that rounding it down changes next to nothing.
fn unit_fraction(scale: f32) -> f32 {
    if scale < 1.0 { (1.0 / (1.0 / scale).floor()).next_down() } else { scale }
}

impl Layer {
    pub fn grid(&self) -> Grid {
        Grid::new(&self.linear, self.form)
    }

    pub fn float_weights<'a>(&self, network: &'a Network) -> &'a Tensor {
        network[self.weight].constant.as_ref().expect("a layer's weights are constant")
    }

    pub fn float_bias(&self, network: &Network) -> Option<Vec<f32>> {
        Some(network[self.bias?].constant.as_ref()?.to_f32().into_owned())
    }
}
