//! Carries one sample through the steps of a graph.

use std::collections::BTreeMap;

use super::array::{Array, Item};
use super::call::{Call, Outcome, Scope};
use super::chain::Action;
use super::ops::{self, Op};
use super::schedule::Step;
use super::{Observer, Program};
use crate::error::{Result, bail};
use crate::ir::{GraphId, ValueId};
use crate::tensor::DType;

/// The live values of the running graph and of the graphs around it.
pub type Values = BTreeMap<ValueId, Item>;

/// One run of a program.
pub struct Machine<'a> {
    pub program: &'a Program,
    values: &'a mut Values,
    observer: &'a mut dyn Observer,
    /// The iterations of all loops so far, which are limited.
    pub iterations: usize,
    /// The next step's result, if it has already been computed in a batch with other samples.
    pub next_result: Option<Array>,
}

impl<'a> Machine<'a> {
    pub fn new(program: &'a Program, values: &'a mut Values, observer: &'a mut dyn Observer) -> Self {
        Self { program, values, observer, iterations: 0, next_result: None }
    }

    pub fn scope(&self) -> Scope<'_> {
        Scope { program: self.program, values: self.values }
    }

    pub fn run_graph(&mut self, graph: GraphId, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let schedule = &self.program.schedules[&graph];
        // A body may use the same ids as a graph around it.
        let shadowed: Vec<_> = self.values.extract_if(.., |value, _| schedule.own.contains(value)).collect();
        self.feed(graph, inputs)?;
        self.run_steps(&schedule.steps)?;
        let outputs = self.outputs(graph);
        self.values.retain(|value, _| !schedule.own.contains(value));
        self.values.extend(shadowed);
        outputs
    }

    pub fn outputs(&self, graph: GraphId) -> Result<Vec<Item>> {
        self.program.outputs(graph).iter().map(|&value| self.scope().item(value).cloned()).collect()
    }

    pub fn feed(&mut self, graph: GraphId, inputs: Vec<Item>) -> Result<()> {
        let declared = &self.program.schedules[&graph].inputs;
        if declared.len() != inputs.len() {
            bail!("a graph with {} inputs is given {}", declared.len(), inputs.len());
        }
        declared.iter().zip(inputs).try_for_each(|(&value, item)| self.publish(value, item))
    }

    pub fn run_steps(&mut self, steps: &[Step]) -> Result<()> {
        self.run_until(steps, |_, _| false).map(drop)
    }

    /// Runs the first step, and goes on until `is_stop` holds for the next one. Returns how many steps ran.
    pub fn run_until(&mut self, all: &[Step], is_stop: fn(Scope<'_>, &Step) -> bool) -> Result<usize> {
        let mut steps = all;
        while let [step, following @ ..] = steps {
            let name_node = |error: crate::Error| error.within(format!("node `{}` ({})", step.label, step.node.op));
            let fused = self.run_step(step, following).map_err(name_node)?;
            for value in steps[..=fused].iter().flat_map(|step| &step.frees) {
                self.values.remove(value);
            }
            steps = &following[fused..];
            if steps.first().is_some_and(|step| is_stop(self.scope(), step)) {
                break;
            }
        }
        Ok(all.len() - steps.len())
    }

    /// Returns how many of the following steps were fused with this one, and so have run too.
    fn run_step(&mut self, step: &Step, following: &[Step]) -> Result<usize> {
        let (slots, items): (Vec<_>, _) = match self.compute(step, following)? {
            Outcome::Chained { fused, live } => {
                self.values.extend(live.into_iter().map(|(value, array)| (value, Item::Array(array))));
                return Ok(fused);
            }
            Outcome::Items(items) => {
                let used = step.node.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
                (step.node.outputs[..used].to_vec(), items)
            }
            Outcome::Declined => (step.node.output_values().map(Some).collect(), self.run_foreign(step)?),
        };
        if items.len() < slots.len() {
            bail!("cannot compute all of its {} outputs", slots.len());
        }
        for (value, item) in slots.into_iter().zip(items) {
            value.map_or(Ok(()), |value| self.publish(value, item))?;
        }
        Ok(0)
    }

    fn compute(&mut self, step: &Step, following: &[Step]) -> Result<Outcome> {
        if let Op::Control = step.op {
            return self.run_control(&step.node).map(Outcome::Items);
        }
        if step.node.input_values().any(|value| matches!(self.values.get(&value), Some(Item::Sequence(_)))) {
            let passed_on = self.scope().inputs(&step.node)?.into_iter().flatten().collect();
            return Ok(if step.node.is("Identity") { Outcome::Items(passed_on) } else { Outcome::Declined });
        }
        let reused = ops::overwritable(self.scope(), step).and_then(|(slot, value)| Some((slot, self.take(value)?)));
        let scope = Scope { program: self.program, values: self.values };
        let mut call = Call { scope, node: &step.node, step, following, observer: self.observer };
        if let Some(result) = self.next_result.take() {
            return ops::start_chain(&mut call, result, Action::Nothing);
        }
        match &step.op {
            Op::Unary(_) | Op::Binary(_) => ops::elementwise(&mut call, reused),
            Op::Layer(layer) => layer.run(&mut call),
            Op::Native(run) => run(&mut call),
            Op::Foreign | Op::Control => Ok(Outcome::Declined),
        }
    }

    fn take(&mut self, value: ValueId) -> Option<Array> {
        if let Item::Array(array) = self.values.remove(&value)? { Some(array) } else { None }
    }

    fn run_foreign(&self, step: &Step) -> Result<Vec<Item>> {
        let inputs = self.scope().inputs(&step.node)?.into_iter().flatten().collect();
        let dtypes = step.node.output_values().map(|output| self.program.dtypes[output.0]).collect();
        step.foreign(&self.program.opsets)?.run(inputs, dtypes)
    }

    fn publish(&mut self, value: ValueId, item: Item) -> Result<()> {
        if let Item::Array(array) = &item
            && array.dtype == DType::F32
            && array.count() > 0
            && self.observer.wants(value)
        {
            self.observer.observe(value, array.layout.view(0, &array.floats()?));
        }
        self.values.insert(value, item);
        Ok(())
    }
}
