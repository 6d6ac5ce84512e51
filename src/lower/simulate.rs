//! Fake quantization: a float network that computes what the quantized one will.

use std::collections::{BTreeMap, HashMap, HashSet};

use rayon::prelude::*;

use super::edges::{self, Dialect, Draft};
use crate::ir::{Attribute, Format, Network, Node, NodeId, OWN_DOMAIN, ValueId};
use crate::plan::{Compute, EncodingId, Layer, Plan, Quantization};
use crate::scheme::Rounding;
use crate::tensor::{DType, Tensor};

/// One cause of error in a quantized network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Noise {
    Encoding(EncodingId),
    /// A node's own rounding: of its weights, of an input at run time, or to half precision.
    Node(NodeId),
}

/// A network for the executor, in which original values keep their ids.
pub struct Simulation {
    pub network: Network,
    pub layers: BTreeMap<NodeId, SimulatedLayer>,
}

/// What a layer reads in a simulation. Nothing else reads its constants.
#[derive(Clone, Copy)]
pub struct SimulatedLayer {
    pub input: Option<ValueId>,
    pub weight: ValueId,
    pub bias: Option<ValueId>,
}

struct Simulator<'a> {
    plan: &'a Plan,
    quantization: &'a Quantization,
    is_on: &'a (dyn Fn(Noise) -> bool + Sync),
    restored: HashMap<NodeId, Tensor>,
    layers: BTreeMap<NodeId, SimulatedLayer>,
    /// New biases, by the node that adds them.
    biases: HashMap<NodeId, (usize, ValueId)>,
}

impl Simulation {
    pub fn new(network: &Network, plan: &Plan, quantization: &Quantization) -> Self {
        Self::with_only(network, plan, quantization, &|_| true)
    }

    /// With only some of the causes of error.
    pub fn with_only(
        network: &Network,
        plan: &Plan,
        quantization: &Quantization,
        is_on: &(dyn Fn(Noise) -> bool + Sync),
    ) -> Self {
        let restore = |(&node, layer): (&NodeId, &Layer)| {
            let matrix = || Tensor::vector(quantization.weights[&node].restored(&layer.linear, &layer.grid()));
            is_on(Noise::Node(node)).then(|| (node, layer.linear.to_stored(&matrix())))
        };
        let restored = plan.layers.par_iter().filter_map(restore).collect();
        let mut simulator =
            Simulator { plan, quantization, is_on, restored, layers: BTreeMap::new(), biases: HashMap::new() };
        let mut draft = Draft { network: edges::rewrite(network, plan, &mut simulator), nodes: Vec::new() };
        let is_half = |node: &&Node| plan.compute(node) == Compute::Half && is_on(Noise::Node(node.id));
        round_half_outputs(&mut draft, &network.nodes().filter(is_half).flat_map(Node::output_values).collect());
        Self { network: draft.network, layers: simulator.layers }
    }
}

/// Half-precision values are rounded as they are read, and no node reads the network's outputs.
fn round_half_outputs(draft: &mut Draft, halves: &HashSet<ValueId>) {
    for entry in draft.network.entries.clone() {
        for (position, output) in draft.network[entry].outputs.clone().into_iter().enumerate() {
            if halves.contains(&output) && draft.network[output].is_f32() {
                draft.network[entry].outputs[position] = round(draft, output, Rounding::Half);
            }
        }
        draft.network[entry].nodes.append(&mut draft.nodes);
    }
}

fn round(draft: &mut Draft, value: ValueId, rounding: Rounding) -> ValueId {
    let rounded = draft.derive(value, "rounded", DType::F32);
    let node = draft.emit("FakeQuantize", &[value], &[rounded]);
    node.domain = OWN_DOMAIN.to_owned();
    node.set_attribute("rounding", Attribute::Rounding(rounding));
    rounded
}

impl Simulator<'_> {
    fn layer(&mut self, draft: &mut Draft, node: &mut Node, weights: Tensor) {
        let Layer { linear, bias_site, .. } = &self.plan.layers[&node.id];
        let weight = draft.network.add_constant("weights", weights);
        node.set_input(linear.weight_slot, weight);
        if let (Compute::Runtime, Some(input)) = (self.plan.compute(node), node.input(linear.input_slot)) {
            // LiteRT gives each row of a dense layer's input a range of its own.
            let run = (draft.network.format == Format::Tflite && linear.window.is_none()).then(|| linear.columns());
            node.set_input(linear.input_slot, round(draft, input, Rounding::Runtime(run)));
        }
        let bias = bias_site.map(|(adder, slot)| {
            let bias = self.quantization.restored_bias(&draft.network, self.plan, node.id);
            let bias = draft.network.add_constant("bias", bias);
            self.biases.insert(adder, (slot, bias));
            bias
        });
        self.layers.insert(node.id, SimulatedLayer { input: node.input(linear.input_slot), weight, bias });
    }

    /// Rounds what a node reads to half precision.
    fn half(draft: &mut Draft, mut node: Node) {
        let exact = node.operator().map_or(&[][..], |operator| operator.f32_inputs);
        for (_, input) in node.inputs.iter_mut().enumerate().filter(|(slot, _)| !exact.contains(slot)) {
            let Some(value) = input.filter(|&value| draft.network[value].is_f32()) else { continue };
            *input = Some(match &draft.network[value].constant {
                Some(constant) => {
                    let rounded = constant.cast(DType::F16).and_then(|half| half.cast(DType::F32));
                    draft.network.add_constant("half", rounded.expect("floats convert"))
                }
                None => round(draft, value, Rounding::Half),
            });
        }
        draft.nodes.push(node);
    }
}

impl Dialect for Simulator<'_> {
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId {
        let params = self.quantization[encoding];
        match &draft.network[floats].constant {
            _ if !(self.is_on)(Noise::Encoding(encoding)) => floats,
            Some(constant) => {
                let rounded = constant.to_f32().iter().map(|&x| params.dequantize(params.quantize(x))).collect();
                let rounded = Tensor::from_vec(constant.shape(), rounded);
                draft.network.add_constant("rounded", rounded)
            }
            None => round(draft, floats, Rounding::Fixed(params)),
        }
    }

    fn dequantize(&mut self, _: &mut Draft, _: ValueId, codes: ValueId, _: EncodingId) -> ValueId {
        codes
    }

    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId {
        self.quantize(draft, input, encoding)
    }

    /// Rounding on both sides of a clamp gives what rounding after it does.
    fn fuses_clamp(&self, _: ValueId) -> bool {
        true
    }

    fn node(&mut self, draft: &mut Draft, mut node: Node) {
        if let Some(weights) = self.restored.remove(&node.id) {
            self.layer(draft, &mut node, weights);
        }
        if let Some((slot, bias)) = self.biases.remove(&node.id) {
            node.set_input(slot, bias);
        }
        if self.plan.compute(&node) == Compute::Half && (self.is_on)(Noise::Node(node.id)) {
            return Self::half(draft, node);
        }
        draft.nodes.push(node);
    }
}
