//! Rewrites a network with the chosen factors.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use rayon::prelude::*;

use super::Scaling;
use super::groups::{Group, Port};
use crate::calibrate::Channels;
use crate::ir::{Attribute, Format, Kind, Linear, Network, Node, NodeId, TFLITE_DOMAIN, Value, ValueId, Wiring};
use crate::plan::ranges;
use crate::plan::weights::Matrix;
use crate::scheme::Range;
use crate::tensor::{ChannelAxis, DType, Tensor};

/// The factors on a layer's input and output channels.
struct LayerFactors<'a> {
    node: &'a Node,
    linear: &'a Linear,
    inputs: Option<&'a [f32]>,
    outputs: Option<&'a [f32]>,
}

/// Changes to make in one sweep.
struct Edits<'a> {
    network: Network,
    scaling: Scaling,
    statistics: &'a BTreeMap<ValueId, Channels>,
    inputs: HashMap<(NodeId, usize), ValueId>,
    /// Nodes that write a new value in place of their first output.
    results: HashMap<NodeId, ValueId>,
    /// New nodes, by the value that they wait for.
    multiplications: HashMap<ValueId, Vec<Node>>,
    /// For each scaled network output, the multiplication's result that takes its place.
    outputs: HashMap<ValueId, ValueId>,
}

pub fn apply(
    network: &Network,
    wiring: &Wiring<'_>,
    chosen: &[(&Group<'_>, Vec<f32>)],
    statistics: &BTreeMap<ValueId, Channels>,
) -> (Network, Scaling) {
    let (scaling, inputs, results, multiplications, outputs) = Default::default();
    let mut edits = Edits { network: network.clone(), scaling, statistics, inputs, results, multiplications, outputs };
    let mut layers = BTreeMap::new();
    for (group, factors) in chosen {
        let sides =
            group.sinks.iter().map(|layer| (layer, true)).chain(group.sources.iter().map(|layer| (layer, false)));
        for ((node, linear), is_sink) in sides {
            let layer = layers.entry(node.id).or_insert(LayerFactors { node, linear, inputs: None, outputs: None });
            *(if is_sink { &mut layer.inputs } else { &mut layer.outputs }) = Some(factors);
        }
        edits.group(wiring, network, group, factors);
    }
    let layers = layers.into_values().collect_vec();
    let weights: Vec<_> = layers.par_iter().map(|layer| layer.weights(network)).collect();
    for (layer, weights) in layers.iter().zip(weights) {
        edits.replace((layer.node, layer.linear.weight_slot), |_| {
            weights.clone().expect("a layer's weights are constant")
        });
        if let (Some(slot), Some(factors)) = (layer.linear.bias_slot, layer.outputs) {
            edits.divide((layer.node, slot), factors);
        }
        edits.bypass(wiring, network, layer);
    }
    edits.finish()
}

impl LayerFactors<'_> {
    fn weights(&self, network: &Network) -> Option<Tensor> {
        let linear = self.linear;
        let mut matrix =
            Matrix::stored(linear, network.constant_input(self.node, linear.weight_slot)?).strip(0..linear.rows());
        let (run, rows_per_group) = (linear.group_inputs(), linear.rows() / linear.groups());
        for (index, row) in matrix.chunks_exact_mut(linear.columns()).enumerate() {
            if let Some(inputs) = self.inputs {
                let inputs = &inputs[index / rows_per_group * run..];
                row.chunks_exact_mut(run).for_each(|tap| {
                    tap.iter_mut()
                        .zip(inputs)
                        .for_each(|(w, factor)| *w *= if factor.is_finite() { *factor } else { 0.0 })
                });
            }
            if let Some(outputs) = self.outputs {
                row.iter_mut().for_each(|weight| *weight /= outputs[index]);
            }
        }
        Some(linear.to_stored(&Tensor::vector(matrix)))
    }
}

impl Edits<'_> {
    fn group(&mut self, wiring: &Wiring<'_>, original: &Network, group: &Group<'_>, factors: &[f32]) {
        group.constants.iter().for_each(|&port| self.divide(port, factors));
        for &(member, axis) in &group.members {
            let mut scaled = member;
            if let Some((_, readers)) = group.copied.iter().find(|(copied, _)| *copied == member) {
                let reciprocals = factors.iter().map(|factor| factor.recip()).collect();
                let (node, copy) = self.multiply(member, axis, reciprocals, "scaled");
                self.scaling.float_nodes.push(node);
                self.inputs.extend(readers.iter().map(|(reader, slot)| ((reader.id, *slot), copy)));
                scaled = copy;
            }
            let outsiders =
                group.outsiders.iter().filter(|(node, slot)| node.input(*slot) == Some(member)).collect_vec();
            if !outsiders.is_empty() || group.outputs.contains(&member) {
                let (node, restored) = self.multiply(member, axis, factors.to_vec(), "unscaled");
                self.inputs.extend(outsiders.iter().map(|(reader, slot)| ((reader.id, *slot), restored)));
                self.outputs.extend(group.outputs.contains(&member).then_some((member, restored)));
                if !outsiders.iter().any(|(reader, _)| ranges::gate_span(reader).is_some()) {
                    self.scaling.float_nodes.push(node);
                }
            }
            let relevant = ranges::relevant(original, wiring, member);
            let reach = |(extent, factor): (Range, &f32)| {
                // Other samples reach a little further than the measured ones.
                Range::of(
                    (1.25 * extent.min).max(relevant.min) / factor,
                    (1.25 * extent.max).min(relevant.max) / factor,
                )
            };
            let reach =
                self.statistics[&member].extents().zip(factors).map(reach).fold(Range::of(0.0, 0.0), Range::union);
            let bounded = |bound: f32, reach| if bound.is_finite() { reach } else { bound };
            self.scaling
                .scaled
                .insert(scaled, Range::of(bounded(relevant.min, reach.min), bounded(relevant.max, reach.max)));
        }
    }

    /// Adds the part of a dense layer's product that its bypassed channels make, in floats, after its bias.
    fn bypass(&mut self, wiring: &Wiring<'_>, original: &Network, layer: &LayerFactors<'_>) -> Option<()> {
        let LayerFactors { node, linear, .. } = *layer;
        let channels = layer.inputs?.iter().positions(|factor| factor.is_infinite()).collect_vec();
        let input = node.input(linear.input_slot).filter(|_| !channels.is_empty())?;
        let matrix = Matrix::stored(linear, original.constant_input(node, linear.weight_slot)?).strip(0..linear.rows());
        let weight = |(&channel, row): (&usize, usize)| {
            matrix[row * linear.columns() + channel] / layer.outputs.map_or(1.0, |outputs| outputs[row])
        };
        let weights = Tensor::from_vec(
            [channels.len(), linear.rows()],
            channels.iter().cartesian_product(0..linear.rows()).map(weight).collect(),
        );
        let adds_bias = |&(add, slot): &(&Node, usize)| {
            linear.bias_slot.is_none()
                && add.kind() == Kind::Add
                && original.constant_input(add, usize::from(slot == 0)).is_some()
        };
        let last = wiring.sole_reader(node.output(0)?).filter(adds_bias).map_or(node, |(add, _)| add);
        let whole = last.output(0)?;

        let name = self.network[whole].name.clone();
        let network = &mut self.network;
        let [picked, product, partial] = ["outliers", "bypass", "partial"]
            .map(|part| network.add_value(Value::new(format!("{name}_{part}"), DType::F32)));
        let indices = network.add_constant(
            format!("{name}_channels"),
            Tensor::vector(channels.iter().map(|&channel| channel as i64).collect()),
        );
        let weights = network.add_constant(format!("{name}_bypass_weights"), weights);
        let nodes = [
            network.make_node("Gather", &[input, indices], &[picked]).with("axis", Attribute::Int(-1)),
            network.make_node("MatMul", &[picked, weights], &[product]),
            network.make_node("Add", &[partial, product], &[whole]),
        ];
        self.scaling.float_nodes.extend(nodes.iter().map(|node| node.id));
        self.results.insert(last.id, partial);
        self.multiplications.insert(partial, nodes.into());
        Some(())
    }

    /// Gives a node a constant of its own, since others may read the old one.
    fn replace(&mut self, (node, slot): Port<'_>, change: impl FnOnce(&Tensor) -> Tensor) {
        let Some(old) = node.input(slot).map(|old| self.network[old].clone()) else { return };
        let constant = old.constant.as_ref().map(change);
        self.inputs.insert((node.id, slot), self.network.add_value(Value { constant, ..old }));
    }

    fn divide(&mut self, port: Port<'_>, factors: &[f32]) {
        self.replace(port, |old| {
            Tensor::from_vec(old.shape(), old.to_f32().iter().zip(factors).map(|(x, f)| x / f).collect())
        });
    }

    fn multiply(&mut self, value: ValueId, axis: ChannelAxis, factors: Vec<f32>, suffix: &str) -> (NodeId, ValueId) {
        let name = format!("{}_{suffix}", self.network[value].name);
        let mut shape = vec![factors.len()];
        if axis == ChannelAxis::Second && self.statistics[&value].rank > 2 {
            shape.insert(0, 1);
            shape.resize(self.statistics[&value].rank, 1);
        }
        let factors = self.network.add_constant(format!("{name}_factors"), Tensor::from_vec(shape, factors));
        let product = self.network.add_value(Value {
            name: name.clone(),
            extra: Default::default(),
            ..self.network[value].clone()
        });
        let mut node = self.network.make_node("Mul", &[value, factors], &[product]);
        node.name = name;
        if self.network.format == Format::Tflite {
            (node.domain, node.op) = (TFLITE_DOMAIN.to_owned(), "MUL".to_owned());
        }
        (self.multiplications.entry(value).or_default().push_mut(node).id, product)
    }

    fn finish(mut self) -> (Network, Scaling) {
        for entry in self.network.entries.clone() {
            let graph = &mut self.network[entry];
            let mut readers_of = |value| self.multiplications.remove(&value).unwrap_or_default();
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
            graph.outputs.iter_mut().for_each(|output| *output = *self.outputs.get(output).unwrap_or(output));
        }
        for (scaled, restored) in self.outputs {
            self.network.hand_over_name(scaled, restored, "scaled");
        }
        (self.network, self.scaling)
    }
}
