//! Runs float networks and shows their activations to an observer.

pub mod array;
pub mod buffer;
pub mod call;
pub mod chain;
mod control;
mod foreign;
mod group;
pub mod kernels;
mod machine;
pub mod ops;
mod schedule;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::error::{Error, Result, bail};
use crate::format;
use crate::ir::{Format, GraphId, Network, Node, NodeId, Value, ValueId};
use crate::sample::Sample;
use crate::tensor::{ChannelAxis, DType, Tensor, View};
use array::{Array, Item};
pub use foreign::hide_caught_panics;
pub use kernels::limit_to_avx2;
use machine::Machine;
pub use machine::Values;
pub use ops::packed::{WeightSource, is_large};
use ops::{Layer, Op};
use schedule::Schedule;
pub use schedule::Step;

/// Receives float activations while they are in cache.
pub trait Observer {
    fn wants(&self, value: ValueId) -> bool;

    /// Receives a wanted value, whole or in consecutive parts. Its shape alone decides where the parts begin.
    /// A loop's body shows its values on every iteration.
    fn observe(&mut self, value: ValueId, part: View<'_>);
}

impl Observer for () {
    fn wants(&self, _: ValueId) -> bool {
        false
    }

    fn observe(&mut self, _: ValueId, _: View<'_>) {}
}

/// A network, ready to run. One run uses one thread; many threads can share a program.
pub struct Program {
    schedules: BTreeMap<GraphId, Schedule>,
    /// The constants that steps read. Layers keep their own weights, so those are not here.
    constants: HashMap<ValueId, Item>,
    /// The declared type of every value.
    dtypes: Vec<Option<DType>>,
    opsets: BTreeMap<String, i64>,
    /// The graph and step of each node.
    places: HashMap<NodeId, (GraphId, usize)>,
    /// For each constant, the layers that have it as their weights.
    weight_users: HashMap<ValueId, Vec<NodeId>>,
}

/// A sample part of the way through a program. It holds only the values that later steps read.
#[derive(Clone)]
pub struct State {
    graph: GraphId,
    next_step: usize,
    values: Values,
}

impl Program {
    /// Packs no weights yet. Fails if there are operators that cannot be executed, and names them all.
    pub fn new(network: &Network) -> Result<Self> {
        match network.format {
            Format::Onnx => schedule::compile(network),
            Format::Tflite => schedule::compile(&format::tflite::executable(network)?),
        }
    }

    /// A program of one node, for [`Self::apply`]. Each filled input slot is an input of any type and shape.
    pub fn of_node(node: &Node, opsets: &BTreeMap<String, i64>) -> Result<Self> {
        Self::new(&foreign::isolate(node, opsets))
    }

    /// The first output of a program made by [`Self::of_node`].
    pub fn apply(&self, inputs: impl IntoIterator<Item = Array>) -> Result<Array> {
        let inputs = inputs.into_iter().map(Item::Array).collect();
        let outputs = Machine::new(self, &mut Values::new(), &mut ()).run_graph(GraphId(0), inputs)?;
        outputs.first().ok_or_else(|| Error::new("the node has no output"))?.array().cloned()
    }

    /// Keeps the steps of an entry from freeing or overwriting any value, so that [`Self::trace`] returns them all.
    pub fn keep_values(&mut self, entry: GraphId) {
        let steps = self.schedules.get_mut(&entry).into_iter().flat_map(|schedule| &mut schedule.steps);
        steps.for_each(|step| step.frees.clear());
    }

    /// Runs a sample, and returns the values that are still alive at its end.
    pub fn trace(&self, sample: &Sample) -> Result<Values> {
        let (mut values, observer) = (Values::new(), &mut ());
        let mut machine = Machine::new(self, &mut values, observer);
        machine.feed(sample.graph, items(sample))?;
        machine.run_steps(self.steps(sample.graph))?;
        Ok(values)
    }

    /// The node of the sample's entry that fails, or that writes an output which is no tensor of numbers, and why.
    pub fn first_failure(&self, sample: &Sample) -> Option<(NodeId, Error)> {
        let (mut values, observer) = (Values::new(), &mut ());
        let mut machine = Machine::new(self, &mut values, observer);
        machine.feed(sample.graph, items(sample)).ok()?;
        self.steps(sample.graph).iter().find_map(|step| {
            let ran = machine.run_steps(std::slice::from_ref(step)).and_then(|()| {
                let mut returned = step.node.output_values().filter(|value| self.outputs(sample.graph).contains(value));
                let is_numeric = |value| machine.scope().array(value).is_ok_and(|array| array.dtype.bits().is_some());
                if returned.all(is_numeric) {
                    Ok(())
                } else {
                    bail!("node `{}`: it returns text or a sequence", step.label)
                }
            });
            Some((step.node.id, ran.err()?))
        })
    }

    /// A graph's steps, in the order in which they run.
    pub fn steps(&self, graph: GraphId) -> &[Step] {
        &self.schedules[&graph].steps
    }

    /// The outputs of the sample's entry, in their declared types.
    pub fn run(&self, sample: &Sample, observer: &mut dyn Observer) -> Result<Vec<Tensor>> {
        let outputs = Machine::new(self, &mut Values::new(), observer).run_graph(sample.graph, items(sample))?;
        self.export(sample.graph, &outputs)
    }

    fn export(&self, entry: GraphId, outputs: &[Item]) -> Result<Vec<Tensor>> {
        let export = |(output, value): (&Item, &ValueId)| {
            let output = output.array()?;
            output.cast(self.dtypes[value.0].unwrap_or(output.dtype))?.to_tensor()
        };
        outputs.iter().zip(self.outputs(entry)).map(export).collect()
    }

    /// The values that [`Self::run`] returns. A TFLite entry ends before trailing operators that cannot run.
    pub fn outputs(&self, entry: GraphId) -> &[ValueId] {
        &self.schedules[&entry].outputs
    }

    /// [`Self::run`] for each sample with its own observer: the same bits, and faster where layers have many weights.
    pub fn run_group(&self, samples: &[Sample], observers: &mut [impl Observer]) -> Result<Vec<Vec<Tensor>>> {
        match samples {
            [first, _, ..] if samples.iter().all(|sample| sample.graph == first.graph) => {
                let outputs = group::run(self, first.graph, samples.iter().map(items).collect(), observers)?;
                outputs.iter().map(|outputs| self.export(first.graph, outputs)).collect()
            }
            _ => samples.iter().zip(observers).map(|(sample, observer)| self.run(sample, observer)).collect(),
        }
    }

    /// How many samples [`Self::run_group`] should get.
    pub fn group_size(&self) -> usize {
        let mut steps = self.schedules.values().flat_map(|schedule| &schedule.steps);
        if steps.any(|step| matches!(&step.op, Op::Layer(layer) if layer.has_large_weights())) {
            group::SIZE
        } else {
            1
        }
    }

    /// The state of a sample before the first step.
    pub fn start(&self, sample: &Sample) -> Result<State> {
        let mut values = Values::new();
        Machine::new(self, &mut values, &mut ()).feed(sample.graph, items(sample))?;
        Ok(State { graph: sample.graph, next_step: 0, values })
    }

    /// Runs every step before a linear node of the sample's entry. Linear nodes run in graph order.
    pub fn advance(&self, state: &mut State, until: NodeId) -> Result<()> {
        let ahead = |&&(graph, step): &&(GraphId, usize)| graph == state.graph && step >= state.next_step;
        let Some(&(graph, stop)) = self.places.get(&until).filter(ahead) else {
            bail!("a sample can only stop at a node that lies ahead of it");
        };
        let steps = &self.schedules[&graph].steps[state.next_step..stop];
        Machine::new(self, &mut state.values, &mut ()).run_steps(steps)?;
        state.next_step = stop;
        for output in steps.iter().flat_map(|step| step.node.output_values()) {
            if let Some(Item::Array(array)) = state.values.get_mut(&output) {
                array.settle();
            }
        }
        Ok(())
    }

    /// Gives the steps that have yet to run new weights, a new bias or a new operand, of the same shape and type.
    pub fn set_constant(&mut self, value: ValueId, tensor: Tensor) {
        self.set_weights(value, Arc::new(move || tensor.clone()));
    }

    /// The same for weights that layers compute only when they pack them.
    pub fn set_weights(&mut self, value: ValueId, source: WeightSource) {
        if let Some(constant) = self.constants.get_mut(&value) {
            *constant = Item::Array(source().into());
        }
        for node in self.weight_users.get(&value).cloned().unwrap_or_default() {
            if let Some(layer) = self.layer_mut(node) {
                layer.set_weights(source.clone());
            }
        }
    }

    fn layer_mut(&mut self, node: NodeId) -> Option<&mut Layer> {
        let (graph, step) = self.places.get(&node)?;
        if let Op::Layer(layer) = &mut self.schedules.get_mut(graph)?.steps[*step].op { Some(layer) } else { None }
    }
}

fn items(sample: &Sample) -> Vec<Item> {
    sample.inputs.iter().map(|input| Item::Array(input.clone().into())).collect()
}

impl State {
    /// The memory that the live values take.
    pub fn bytes(&self) -> usize {
        self.values.values().filter_map(|item| item.array().ok()).map(|array| array.footprint()).sum()
    }

    /// A live value's shape, and its data with the channels innermost.
    pub fn rows(&self, value: ValueId, channels: ChannelAxis) -> Option<(&[usize], Cow<'_, [f32]>)> {
        let array = self.values.get(&value)?.array().ok()?;
        let data = match array.arranged(channels == ChannelAxis::Second).ok()? {
            Cow::Borrowed(array) => array.floats().ok()?,
            Cow::Owned(array) => Cow::Owned(array.floats().ok()?.into_owned()),
        };
        Some((array.shape(), data))
    }
}

/// The outputs of one ONNX node without bodies, given a tensor for each of its input slots.
/// Integer results are exact or refused; floats are computed in single precision.
pub fn evaluate(network: &Network, node: &Node, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    if node.bodies().next().is_some() {
        return Err(Error::new(format!("`{}` cannot be evaluated apart from its network", node.op)));
    }
    let mut alone = foreign::isolate(node, &network.opsets);
    let copy = alone.main().nodes[0].clone();
    for (slot, tensor) in copy.inputs.iter().zip(inputs) {
        if let (Some(value), Some(tensor)) = (slot, tensor) {
            alone[*value] = Value::constant("", tensor.clone());
        }
    }
    for (value, original) in copy.output_values().zip(node.output_values()) {
        alone[value].dtype = network[original].dtype;
    }
    let graph = alone.entries[0];
    alone[graph].inputs.clear();
    Program::new(&alone)?.run(&Sample { name: String::new(), graph, inputs: Vec::new(), label: None }, &mut ())
}

/// Whether the executor has this ONNX operator, with these attributes.
pub fn can_execute(node: &Node) -> bool {
    let loads = |opset| foreign::Foreign::new(node, &BTreeMap::from([(String::new(), opset)])).is_ok();
    let alone = foreign::isolate(node, &BTreeMap::new());
    !matches!(Op::new(&alone, &alone.main().nodes[0]), Op::Foreign) || loads(21) || loads(13)
}
