//! Turns a graph's nodes into steps, orders them so that elementwise steps can fuse, and finds each value's last use.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use itertools::Itertools;

use super::Program;
use super::array::{Array, Item};
use super::foreign::Foreign;
use super::ops::Op;
use super::ops::packed::is_large;
use crate::error::{Error, Result};
use crate::ir::{GraphId, Network, Node, ValueId};

/// Constants up to this many elements are copied to aligned storage. Larger ones stay in the mapped file.
const SMALL_CONSTANT: usize = 1 << 14;

/// How one graph runs.
pub struct Schedule {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub steps: Vec<Step>,
    /// The values that the graph defines: its inputs, and what its steps write.
    pub own: BTreeSet<ValueId>,
}

/// One node, ready to run.
pub struct Step {
    pub node: Node,
    pub label: String,
    pub op: Op,
    /// Its inputs, and what its bodies capture from the graphs around them.
    pub reads: Vec<ValueId>,
    /// The values that nothing reads after this step.
    pub frees: Vec<ValueId>,
    foreign: OnceLock<Result<Arc<Foreign>>>,
}

impl Step {
    /// The node as rten runs it.
    pub fn foreign(&self, opsets: &BTreeMap<String, i64>) -> Result<&Arc<Foreign>> {
        self.foreign.get_or_init(|| Foreign::new(&self.node, opsets).map(Arc::new)).as_ref().map_err(Error::clone)
    }
}

pub fn compile(network: &Network) -> Result<Program> {
    let mut program = Program {
        schedules: BTreeMap::new(),
        constants: HashMap::new(),
        dtypes: network.values.iter().map(|value| value.dtype).collect(),
        opsets: network.opsets.clone(),
        places: HashMap::new(),
        weight_users: HashMap::new(),
    };
    // Bodies come first, because the node that runs one reads whatever the body takes from outside.
    let (mut captures, is_large) = (HashMap::new(), is_large(network));
    for graph in network.live_graphs().into_iter().rev() {
        let (mut schedule, captured) = schedule(network, graph, &captures);
        for step in &mut schedule.steps {
            if let (Op::Layer(layer), true) = (&mut step.op, is_large) {
                layer.packing.repeat();
            }
        }
        captures.insert(graph, captured);
        collect_constants(&mut program, network, &schedule);
        for (position, step) in schedule.steps.iter().enumerate() {
            program.places.insert(step.node.id, (graph, position));
            if let Op::Layer(layer) = &step.op
                && let Some(weights) = step.node.input(layer.weight_slot())
            {
                program.weight_users.entry(weights).or_default().push(step.node.id);
            }
        }
        program.schedules.insert(graph, schedule);
    }
    refuse_unknown(&program)?;
    Ok(program)
}

fn collect_constants(program: &mut Program, network: &Network, schedule: &Schedule) {
    let read = schedule.steps.iter().flat_map(|Step { node, op, .. }| {
        let slots =
            (0..node.inputs.len()).filter(move |&slot| !matches!(op, Op::Layer(layer) if layer.weight_slot() == slot));
        slots.filter_map(move |slot| Some((node.input(slot)?, op)))
    });
    for (value, op) in read.chain(schedule.outputs.iter().map(|&value| (value, &Op::Control))) {
        let Some(tensor) = &network[value].constant else { continue };
        let item = program.constants.entry(value).or_insert_with(|| Item::Array(Array::from(tensor.clone())));
        if let Item::Array(array) = item
            && (array.count() <= SMALL_CONSTANT || matches!(op, Op::Foreign))
        {
            array.settle();
        }
    }
}

fn refuse_unknown(program: &Program) -> Result<()> {
    let steps = program.schedules.values().flat_map(|schedule| &schedule.steps);
    let mut refused = BTreeMap::new();
    for step in steps.filter(|step| matches!(step.op, Op::Foreign)) {
        let name = [step.node.domain.as_str(), &step.node.op].iter().filter(|part| !part.is_empty()).join(".");
        if !refused.contains_key(&name)
            && let Err(cause) = step.foreign(&program.opsets)
        {
            let entry = format!("`{name}` (node `{}`: {cause})", step.label);
            refused.insert(name, entry);
        }
    }
    if refused.is_empty() { Ok(()) } else { Err(Error::new(format!("cannot execute {}", refused.values().join(", ")))) }
}

/// Also returns the values that the graph takes from the graphs around it.
fn schedule(
    network: &Network,
    graph: GraphId,
    captures: &HashMap<GraphId, BTreeSet<ValueId>>,
) -> (Schedule, BTreeSet<ValueId>) {
    let graph = &network[graph];
    let step = |node: &Node| Step {
        node: node.clone(),
        label: network.label(node).to_owned(),
        op: Op::new(network, node),
        reads: node
            .input_values()
            .chain(node.bodies().filter_map(|body| captures.get(&body)).flatten().copied())
            .collect(),
        frees: Vec::new(),
        foreign: OnceLock::new(),
    };
    let mut steps = chained(graph.nodes.iter().map(step).collect());

    let written = graph.nodes.iter().flat_map(Node::output_values);
    let mut unfreed: BTreeSet<_> = graph.inputs.iter().copied().chain(written).collect();
    let own = unfreed.clone();
    let returned: HashSet<_> = graph.outputs.iter().collect();
    let is_captured = |value: &ValueId| !own.contains(value) && network[*value].constant.is_none();
    let mut captured: BTreeSet<_> = graph.outputs.iter().copied().filter(is_captured).collect();
    for Step { node, reads, frees, .. } in steps.iter_mut().rev() {
        for value in reads.iter().copied().chain(node.output_values()) {
            if is_captured(&value) {
                captured.insert(value);
            } else if !returned.contains(&value) && unfreed.remove(&value) {
                frees.push(value);
            }
        }
    }
    let (inputs, outputs) = (graph.inputs.clone(), graph.outputs.clone());
    (Schedule { inputs, outputs, steps, own }, captured)
}

/// Moves each elementwise step up behind the step whose result it reads, if its other operand is ready by then.
fn chained(steps: Vec<Step>) -> Vec<Step> {
    let mut pending: HashSet<_> = steps.iter().flat_map(|step| step.node.output_values()).collect();
    let elementwise = steps.iter().enumerate().filter(|(_, step)| matches!(step.op, Op::Unary(_) | Op::Binary(_)));
    let readers = elementwise
        .flat_map(|(position, step)| step.node.input_values().map(move |value| (value, position)))
        .into_group_map();
    let mut waiting: Vec<_> = steps.into_iter().map(Some).collect();
    let mut ordered = Vec::with_capacity(waiting.len());
    for position in 0..waiting.len() {
        let mut next = waiting[position].take();
        while let Some(step) = next {
            for value in step.node.output_values() {
                pending.remove(&value);
            }
            let is_ready = |step: &mut Step| !step.node.input_values().any(|value| pending.contains(&value));
            let candidates = step.node.output(0).and_then(|value| readers.get(&value));
            next = candidates.into_iter().flatten().find_map(|&reader| waiting[reader].take_if(is_ready));
            ordered.push(step);
        }
    }
    ordered
}
