//! Rewrites a network with the chosen factors. They may come from a recipe, so everything is checked first.

use std::collections::HashMap;

use itertools::Itertools;
use rayon::prelude::*;

use super::{LayerFactors, Multiplication, Scaling};
use crate::cache::disk;
use crate::error::{Error, Result};
use crate::exec;
use crate::format::tflite;
use crate::ir::{Attribute, Format, Kind, Linear, Network, Node, NodeId, Value, ValueId, Wiring};
use crate::plan::weights::Matrix;
use crate::tensor::{DType, Tensor};
use crate::transform::Transformed;

/// No tensor has more axes after its channels.
const MOST_INNER_AXES: usize = 8;

/// The factors on a layer's input and output channels.
struct ScaledLayer<'a> {
    node: &'a Node,
    linear: Linear,
    inputs: Option<&'a [f32]>,
    outputs: Option<&'a [f32]>,
}

/// Changes to make in one sweep.
struct Edits<'a> {
    result: &'a mut Transformed,
    inputs: HashMap<(NodeId, usize), ValueId>,
    /// Nodes that write a new value in place of their first output.
    results: HashMap<NodeId, ValueId>,
    /// New nodes, by the value that they wait for.
    following: HashMap<ValueId, Vec<Node>>,
    /// For each scaled network output, the multiplication's result that takes its place.
    outputs: Vec<(ValueId, ValueId)>,
}

impl Scaling {
    pub fn apply(&self, transformed: &mut Transformed) -> Result<()> {
        self.try_apply(transformed).ok_or_else(|| Error::new("its channel scaling does not fit the network"))
    }

    fn vector(&self, position: usize) -> Option<&[f32]> {
        self.factors.get(position).map(Vec::as_slice).filter(|factors| factors.iter().all(|&factor| factor > 0.0))
    }

    fn layer<'a>(&'a self, network: &Network, node: &'a Node, factors: LayerFactors) -> Option<ScaledLayer<'a>> {
        let linear = network.linear(node).filter(|linear| !linear.is_transposed())?;
        let side = |position: Option<usize>, count: usize| match position {
            Some(position) => self.vector(position).filter(|factors| factors.len() == count).map(Some),
            None => Some(None),
        };
        let (inputs, outputs) =
            (side(factors.inputs, linear.group_inputs() * linear.groups())?, side(factors.outputs, linear.rows())?);
        Some(ScaledLayer { node, linear, inputs, outputs })
    }

    fn try_apply(&self, result: &mut Transformed) -> Option<()> {
        let original = result.network.clone();
        let wiring = Wiring::new(&original);
        let nodes: HashMap<_, _> =
            original.entries.iter().flat_map(|&entry| &original[entry].nodes).map(|node| (node.id, node)).collect();
        let (inputs, results, following, outputs) = Default::default();
        let mut edits = Edits { result, inputs, results, following, outputs };
        for &(value, factors) in &self.divided {
            edits.result.origins.insert(value, (value, Some(self.vector(factors)?.to_vec())));
        }
        for &((node, slot), factors) in &self.constants {
            edits.divide(nodes.get(&node)?, slot, self.vector(factors)?)?;
        }
        for multiplication in &self.multiplications {
            let reads = |(node, slot): &(NodeId, usize)| {
                nodes.get(node).is_some_and(|node| node.input(*slot) == Some(multiplication.value))
            };
            let is_activation = original
                .values
                .get(multiplication.value.0)
                .is_some_and(|value| value.is_f32() && value.constant.is_none());
            (is_activation && multiplication.readers.iter().all(reads) && multiplication.inner_axes <= MOST_INNER_AXES)
                .then_some(())?;
            edits.multiply(multiplication, self.vector(multiplication.factors)?);
        }
        let layers = self.layers.iter().map(|(node, factors)| self.layer(&original, nodes.get(node)?, *factors));
        let layers = layers.collect::<Option<Vec<_>>>()?;
        let is_large = exec::is_large(&original);
        let stored = |weights: Tensor| if is_large { disk::spill(weights) } else { weights };
        let weights: Vec<_> = layers.par_iter().map(|layer| layer.weights(&original).map(stored)).collect();
        for (layer, weights) in layers.iter().zip(weights) {
            edits.replace(layer.node, layer.linear.weight_slot, weights?)?;
            if let Some((slot, factors)) =
                layer.linear.bias_slot.filter(|&slot| layer.node.input(slot).is_some()).zip(layer.outputs)
            {
                edits.divide(layer.node, slot, factors)?;
            }
            edits.bypass(&wiring, &original, layer)?;
        }
        edits.finish()
    }
}

impl ScaledLayer<'_> {
    fn matrix(&self, network: &Network) -> Option<Vec<f32>> {
        Some(
            Matrix::stored(&self.linear, network.constant_input(self.node, self.linear.weight_slot)?)
                .strip(0..self.linear.rows()),
        )
    }

    fn weights(&self, network: &Network) -> Option<Tensor> {
        let (linear, mut matrix) = (&self.linear, self.matrix(network)?);
        let (run, rows_per_group) = (linear.group_inputs(), linear.rows() / linear.groups());
        let absorbed = self
            .inputs
            .map(|inputs| inputs.iter().map(|&factor| if factor.is_finite() { factor } else { 0.0 }).collect_vec());
        for (index, row) in matrix.chunks_exact_mut(linear.columns()).enumerate() {
            if let Some(inputs) = &absorbed {
                let inputs = &inputs[index / rows_per_group * run..];
                row.chunks_exact_mut(run)
                    .for_each(|tap| tap.iter_mut().zip(inputs).for_each(|(w, factor)| *w *= factor));
            }
            if let Some(outputs) = self.outputs {
                row.iter_mut().for_each(|weight| *weight /= outputs[index]);
            }
        }
        Some(linear.to_stored(&Tensor::vector(matrix)))
    }
}

impl Edits<'_> {
    /// Adds the part of a dense layer's product that its bypassed channels make, in floats, after its bias.
    fn bypass(&mut self, wiring: &Wiring<'_>, original: &Network, layer: &ScaledLayer<'_>) -> Option<()> {
        let ScaledLayer { node, linear, .. } = layer;
        let channels = layer.inputs.unwrap_or_default().iter().positions(|factor| factor.is_infinite()).collect_vec();
        if channels.is_empty() {
            return Some(());
        }
        let input =
            node.input(linear.input_slot).filter(|_| linear.window.is_none() && original.format == Format::Onnx)?;
        let matrix = layer.matrix(original)?;
        let weight = |(&channel, row): (&usize, usize)| {
            matrix[row * linear.columns() + channel] / layer.outputs.map_or(1.0, |outputs| outputs[row])
        };
        let weights = channels.iter().cartesian_product(0..linear.rows()).map(weight).collect();
        let weights = Tensor::from_vec([channels.len(), linear.rows()], weights);
        let adds_bias = |&(add, slot): &(&Node, usize)| {
            linear.bias_slot.is_none()
                && add.kind() == Kind::Add
                && original.constant_input(add, usize::from(slot == 0)).is_some()
        };
        let last = wiring.sole_reader(node.output(0)?).filter(adds_bias).map_or(*node, |(add, _)| add);
        let whole = last.output(0)?;

        let network = &mut self.result.network;
        let name = network[whole].name.clone();
        let [picked, product] =
            ["outliers", "bypass"].map(|part| network.add_value(Value::new(format!("{name}_{part}"), DType::F32)));
        let partial = network.add_value(Value {
            shape: network[whole].shape.clone(),
            ..Value::new(format!("{name}_partial"), DType::F32)
        });
        let indices = Tensor::vector(channels.iter().map(|&channel| channel as i64).collect());
        let indices = network.add_constant(format!("{name}_channels"), indices);
        let weights = network.add_constant(format!("{name}_bypass_weights"), weights);
        let nodes = [
            network.make_node("Gather", &[input, indices], &[picked]).with("axis", Attribute::Int(-1)),
            network.make_node("MatMul", &[picked, weights], &[product]),
            network.make_node("Add", &[partial, product], &[whole]),
        ];
        self.result.float_nodes.extend(nodes.iter().map(|node| node.id));
        self.result.origins.insert(partial, (whole, layer.outputs.map(<[f32]>::to_vec)));
        self.results.insert(last.id, partial);
        self.following.insert(partial, nodes.into());
        Some(())
    }

    /// Gives a node a constant of its own, since others may read the old one.
    fn replace(&mut self, node: &Node, slot: usize, constant: Tensor) -> Option<()> {
        let network = &mut self.result.network;
        let new = network.add_value(Value { constant: Some(constant), ..network[node.input(slot)?].clone() });
        self.inputs.insert((node.id, slot), new);
        Some(())
    }

    fn divide(&mut self, node: &Node, slot: usize, factors: &[f32]) -> Option<()> {
        let old = self
            .result
            .network
            .constant_input(node, slot)
            .filter(|old| old.dtype() == DType::F32 && old.count() == factors.len())?;
        self.replace(
            node,
            slot,
            Tensor::from_vec(old.shape(), old.to_f32().iter().zip(factors).map(|(x, f)| x / f).collect()),
        )
    }

    fn multiply(&mut self, multiplication: &Multiplication, factors: &[f32]) {
        let (&Multiplication { value, restores, inner_axes, .. }, network) = (multiplication, &mut self.result.network);
        let name = format!("{}_{}", network[value].name, if restores { "unscaled" } else { "scaled" });
        let shape = [vec![1; usize::from(inner_axes > 0)], vec![factors.len()], vec![1; inner_axes]].concat();
        let multipliers = factors.iter().map(|&factor| if restores { factor } else { factor.recip() }).collect();
        let multipliers = network.add_constant(format!("{name}_factors"), Tensor::from_vec(shape, multipliers));
        let product =
            network.add_value(Value { name: name.clone(), extra: Default::default(), ..network[value].clone() });
        let mut node = match network.format {
            Format::Onnx => network.make_node("Mul", &[value, multipliers], &[product]),
            Format::Tflite => tflite::make_node(network, "MUL", &[value, multipliers], &[product]),
        };
        node.name = name;
        self.result.origins.insert(product, (value, (!restores).then(|| factors.to_vec())));
        self.result.float_nodes.extend((!multiplication.feeds_gate).then_some(node.id));
        self.inputs.extend(multiplication.readers.iter().map(|&reader| (reader, product)));
        self.outputs.extend(multiplication.is_output.then_some((value, product)));
        self.following.entry(value).or_default().push(node);
    }

    fn finish(mut self) -> Option<()> {
        let network = &mut self.result.network;
        for entry in network.entries.clone() {
            let graph = &mut network[entry];
            let mut readers_of = |value| self.following.remove(&value).unwrap_or_default();
            let mut nodes = graph.inputs.iter().flat_map(|&input| readers_of(input)).collect_vec();
            for mut node in std::mem::take(&mut graph.nodes) {
                for (slot, input) in node.inputs.iter_mut().enumerate() {
                    *input = self.inputs.get(&(node.id, slot)).copied().or(*input);
                }
                let partial = self.results.get(&node.id).copied();
                let following = partial.into_iter().chain(node.output_values()).flat_map(&mut readers_of).collect_vec();
                partial.into_iter().for_each(|partial| node.outputs[0] = Some(partial));
                nodes.push(node);
                nodes.extend(following);
            }
            graph.nodes = nodes;
            for &(scaled, restored) in &self.outputs {
                graph.outputs.iter_mut().filter(|output| **output == scaled).for_each(|output| *output = restored);
            }
        }
        self.outputs.into_iter().for_each(|(scaled, restored)| network.hand_over_name(scaled, restored, "scaled"));
        self.following.is_empty().then_some(())
    }
}
