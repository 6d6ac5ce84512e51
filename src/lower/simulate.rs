//! Fake quantization: a float network that computes what the quantized one will.

mod kernels;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rayon::prelude::*;

use super::edges::{self, Dialect, Draft};
use super::half::to_half;
use crate::cache::disk;
use crate::error::Result;
use crate::exec::{self, Program, WeightSource};
use crate::ir::{Attribute, Format, Network, Node, NodeId, OWN_DOMAIN, ROUNDS_STATE, TFLITE_DOMAIN, ValueId};
use crate::plan::{Compute, EncodingId, Layer, Plan, Quantization, Weights};
use crate::scheme::{Params, Rounding};
use crate::tensor::{DType, Tensor};
pub use kernels::fixed_point_offsets;

/// A network for the executor, in which original values keep their ids.
pub struct Simulation {
    /// In a large network, the deferred layers still have their float weights here.
    network: Network,
    deferred: Vec<(ValueId, WeightSource)>,
    pub layers: BTreeMap<NodeId, SimulatedLayer>,
}

/// What a layer reads in a simulation. Nothing else reads its constants.
#[derive(Clone, Copy)]
pub struct SimulatedLayer {
    pub input: Option<ValueId>,
    pub weight: ValueId,
    pub bias: Option<ValueId>,
    /// Where its kernel rounds twice, the [`fixed_point_offsets`], which change with the weights' scales.
    pub offsets: Option<ValueId>,
}

struct Simulator<'a> {
    plan: &'a Plan,
    quantization: &'a Quantization,
    restored: HashMap<NodeId, Tensor>,
    layers: BTreeMap<NodeId, SimulatedLayer>,
    /// New biases, by the node that adds them.
    biases: HashMap<NodeId, (usize, ValueId)>,
    /// The scales of the activations that have been rounded.
    held: HashMap<ValueId, Params>,
}

impl Simulation {
    pub fn new(network: &Network, plan: &Plan, quantization: &Quantization) -> Self {
        let is_large = network.format == Format::Onnx && exec::is_large(network);
        let defers = |layer: &Layer| is_large && !layer.is_table;
        let source = |node: &NodeId| restored_weights(&plan.layers[node], &quantization.weights[node]);
        let restore = |(node, layer): (&NodeId, &Layer)| {
            let weights = match () {
                () if defers(layer) => layer.float_weights(network).clone(),
                () if is_large => disk::spill(source(node)()),
                () => source(node)(),
            };
            (*node, weights)
        };
        let restored = plan.layers.par_iter().map(restore).collect();
        let (layers, biases, held) = Default::default();
        let mut simulator = Simulator { plan, quantization, restored, layers, biases, held };
        let network = edges::rewrite(network, plan, &mut simulator);
        let deferred = simulator.layers.iter().filter(|(node, _)| defers(&plan.layers[node]));
        let deferred = deferred.map(|(node, ids)| (ids.weight, source(node))).collect();
        Self { network, deferred, layers: simulator.layers }
    }

    /// Takes the weights with it, so that the program can let go of each layer's once it has packed them.
    pub fn compile(mut self, edit: impl FnOnce(&mut Network)) -> Result<Program> {
        edit(&mut self.network);
        let mut program = Program::new(&self.network)?;
        self.deferred.into_iter().for_each(|(weight, source)| program.set_weights(weight, source));
        Ok(program)
    }
}

/// Computes the floats that a layer's codes stand for.
pub fn restored_weights(layer: &Layer, weights: &Weights) -> WeightSource {
    let (linear, grid, weights) = (layer.linear.clone(), layer.grid(), weights.clone());
    Arc::new(move || weights.restored_as_stored(&linear, &grid))
}

/// Appends a rounding of `inputs[0]`.
fn round_into(draft: &mut Draft, inputs: &[ValueId], rounded: ValueId, rounding: Rounding) {
    let node = draft.emit("FakeQuantize", inputs, &[rounded]);
    node.domain = OWN_DOMAIN.to_owned();
    node.set_attribute("rounding", Attribute::Rounding(rounding));
}

fn round(draft: &mut Draft, value: ValueId, rounding: Rounding) -> ValueId {
    let rounded = draft.derive(value, "rounded", DType::F32);
    round_into(draft, &[value], rounded, rounding);
    rounded
}

impl Simulator<'_> {
    fn layer(&mut self, draft: &mut Draft, node: &mut Node, weights: Tensor) {
        let Layer { linear, bias_site, input_rounding, .. } = &self.plan.layers[&node.id];
        let weight = draft.network.add_constant("weights", weights);
        node.set_input(linear.weight_slot, weight);
        if let Some((rounding, input)) = input_rounding.zip(node.input(linear.input_slot)) {
            node.set_input(linear.input_slot, round(draft, input, rounding));
        }
        let bias = bias_site.map(|(adder, slot)| {
            let bias = self.quantization.restored_bias(&draft.network, self.plan, node.id);
            let bias = draft.network.add_constant("bias", bias);
            self.biases.insert(adder, (slot, bias));
            bias
        });
        self.layers
            .insert(node.id, SimulatedLayer { input: node.input(linear.input_slot), weight, bias, offsets: None });
    }

    /// Rounds the weights of a node that is no plain layer and, where its kernel does, its input and hidden state.
    fn stored_inputs(&self, draft: &mut Draft, node: &mut Node) {
        for (stored, weights) in self.quantization.stored_inputs(self.plan, node.id) {
            node.set_input(stored.input.slot, draft.network.add_constant("weights", stored.restored(weights)));
        }
        let first = self.plan.stored_inputs.get(&node.id).filter(|_| self.plan.compute(node) == Compute::Runtime);
        if let Some((stored, input)) = first.zip(node.input(0)) {
            let row = (node.domain == TFLITE_DOMAIN).then(|| stored[0].input.columns());
            node.set_input(0, round(draft, input, Rounding::Runtime(row)));
            node.set_attribute(ROUNDS_STATE, Attribute::Int(1));
        }
    }
}

/// Appends a node, and a rounding between it and each of its float32 results.
fn with_rounded_results(draft: &mut Draft, mut node: Node, rounding: Rounding, parameter: Option<ValueId>) {
    let mut pairs = Vec::new();
    for output in node.outputs.iter_mut().flatten() {
        if draft.network[*output].is_f32() {
            let exact = draft.derive(*output, "exact", DType::F32);
            pairs.push((exact, std::mem::replace(output, exact)));
        }
    }
    draft.nodes.push(node);
    for (exact, output) in pairs {
        round_into(draft, &Vec::from_iter([exact].into_iter().chain(parameter)), output, rounding);
    }
}

impl Dialect for Simulator<'_> {
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId {
        let params = self.quantization[encoding];
        match &draft.network[floats].constant {
            Some(constant) => {
                let rounded = constant.to_f32().iter().map(|&x| params.dequantize(params.quantize(x))).collect();
                let rounded = Tensor::from_vec(constant.shape(), rounded);
                draft.network.add_constant("rounded", rounded)
            }
            None => {
                let converted = self.as_converted(draft, floats, params);
                let rounded = round(draft, converted, Rounding::Fixed(params));
                self.held.insert(rounded, params);
                rounded
            }
        }
    }

    fn dequantize(&mut self, _: &mut Draft, _: ValueId, codes: ValueId, _: EncodingId) -> ValueId {
        codes
    }

    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId {
        self.quantize(draft, input, encoding)
    }

    fn half_operand(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        match &draft.network[floats].constant {
            Some(constant) => {
                let rounded = to_half(constant).cast(DType::F32).expect("floats convert");
                draft.network.add_constant("half", rounded)
            }
            None => round(draft, floats, Rounding::Half),
        }
    }

    /// The executor takes float32 samples, which half nodes round as they read them.
    fn half_input(&mut self, _: &mut Draft, input: ValueId) -> ValueId {
        input
    }

    fn half_output(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        round(draft, floats, Rounding::Half)
    }

    /// Rounding on both sides of a clamp gives what rounding after it does.
    fn fuses_clamp(&self, _: ValueId) -> bool {
        true
    }

    fn node(&mut self, draft: &mut Draft, mut node: Node) {
        if let Some(weights) = self.restored.remove(&node.id) {
            self.layer(draft, &mut node, weights);
        }
        self.stored_inputs(draft, &mut node);
        if let Some((slot, bias)) = self.biases.remove(&node.id) {
            node.set_input(slot, bias);
        }
        if self.plan.compute(&node) == Compute::Half {
            return with_rounded_results(draft, node, Rounding::Half, None);
        }
        self.as_its_kernel(draft, node);
    }
}
