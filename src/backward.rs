//! The backward pass: the gradient of a network's outputs with respect to each activation.
//!
//! A sample first runs forward on the executor, which keeps every value. The steps are then visited in reverse, and
//! each operator's rule turns the gradient of its output into gradients of its inputs. An operator without a rule
//! is a barrier: no gradient crosses it, and a new one starts at its inputs.

mod arrays;
mod attention;
mod elementwise;
mod layer;
mod movers;
mod normalize;
mod products;
mod reduce;
mod rules;
#[cfg(test)]
mod tests;
mod windows;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::call::{Call, Scope};
use crate::exec::{Program, Step, Values};
use crate::format;
use crate::ir::{Format, GraphId, Network, ValueId};
use crate::sample::Sample;
use crate::tensor::{DType, Tensor, View};
use rules::Rule;

/// Chooses the gradients that a pass starts with, and receives those that it computes.
pub trait Probe {
    /// The gradient to start with at a float output of the sample's entry, in standard element order.
    /// `None` for no gradient.
    fn seed_output(&mut self, value: ValueId, output: &Tensor) -> Option<Vec<f32>>;

    /// The same at a float, non-constant input (or value captured by a body) of an operator without a rule, whose
    /// own outputs lead to an output of the entry. It is asked once, however many such operators read the value.
    fn seed_barrier(&mut self, value: ValueId, input: &Tensor) -> Option<Vec<f32>>;

    /// Called once for each float32 activation of the entry (its inputs included) that a gradient reaches, when its
    /// gradient is complete. Both views are whole and have the executor's layout. The gradient is finite.
    fn observe(&mut self, value: ValueId, activation: View<'_>, gradient: View<'_>);
}

/// A network, ready for backward passes. One pass uses one thread; many threads can share this.
pub struct Backward {
    program: Program,
    /// For each entry, the rule of each step.
    rules: BTreeMap<GraphId, Vec<Rule>>,
    /// The declared type of every value. The executor also holds other float types as float32.
    dtypes: Vec<Option<DType>>,
}

impl Backward {
    /// Fails only if the network cannot be executed.
    pub fn new(network: &Network) -> Result<Self> {
        let network = match network.format {
            Format::Onnx => Cow::Borrowed(network),
            Format::Tflite => Cow::Owned(format::tflite::executable(network)?),
        };
        let mut program = Program::new(&network)?;
        let mut rules = BTreeMap::new();
        for &entry in &network.entries {
            program.keep_values(entry);
            rules.insert(entry, rules::choose(&network, program.steps(entry), program.outputs(entry)));
        }
        Ok(Self { program, rules, dtypes: network.values.iter().map(|value| value.dtype).collect() })
    }

    /// Runs a sample forward and back.
    pub fn run(&self, sample: &Sample, probe: &mut dyn Probe) -> Result<()> {
        let values = self.program.trace(sample)?;
        let mut pass = Pass { backward: self, probe, values, gradients: HashMap::new(), at_barrier: HashSet::new() };
        for &output in self.program.outputs(sample.graph).iter().unique() {
            pass.seed(output, |probe, tensor| probe.seed_output(output, tensor))?;
        }
        for (step, rule) in self.program.steps(sample.graph).iter().zip(&self.rules[&sample.graph]).rev() {
            pass.step_back(step, rule)?;
        }
        // Only the entry's inputs are left.
        for input in pass.values.keys().copied().collect_vec() {
            pass.complete(input)?;
        }
        Ok(())
    }
}

/// One sample on its way back.
struct Pass<'a> {
    backward: &'a Backward,
    probe: &'a mut dyn Probe,
    /// The activations that the steps still to be visited read or write.
    values: Values,
    /// The sums so far, each in the layout of its activation.
    gradients: HashMap<ValueId, Array>,
    /// The values that some barrier reads.
    at_barrier: HashSet<ValueId>,
}

impl Pass<'_> {
    /// The value, if it can have a gradient: it is a float tensor, not empty and not a constant.
    fn activation(&self, value: ValueId) -> Option<&Array> {
        self.values.get(&value)?.array().ok().filter(|array| array.dtype.is_float() && array.count() > 0)
    }

    fn seed(&mut self, value: ValueId, ask: impl FnOnce(&mut dyn Probe, &Tensor) -> Option<Vec<f32>>) -> Result<()> {
        let Some(activation) = self.activation(value) else { return Ok(()) };
        let tensor = activation.cast(DType::F32)?.to_tensor()?;
        let Some(seed) = ask(self.probe, &tensor) else { return Ok(()) };
        if seed.len() != tensor.count() {
            bail!("a gradient of {} elements does not fit the shape {:?}", seed.len(), tensor.shape());
        }
        self.accumulate(value, arrays::finite(Tensor::from_vec(tensor.shape(), seed).into())?)
    }

    fn accumulate(&mut self, value: ValueId, term: Array) -> Result<()> {
        let Some(activation) = self.activation(value).filter(|activation| activation.shape() == term.shape()) else {
            bail!("a gradient of shape {:?} does not fit its activation", term.shape());
        };
        let term = term.arranged(activation.layout.channels_last)?.into_owned();
        let sum = match self.gradients.remove(&value) {
            Some(sum) => arrays::add(sum, term)?,
            None => term,
        };
        self.gradients.insert(value, sum);
        Ok(())
    }

    /// Shows and returns the gradient of a value whose readers have all been visited.
    fn complete(&mut self, value: ValueId) -> Result<Option<Array>> {
        if self.at_barrier.remove(&value) {
            self.seed(value, |probe, tensor| probe.seed_barrier(value, tensor))?;
        }
        let Some(gradient) = self.gradients.remove(&value) else { return Ok(None) };
        let activation = self.values[&value].array()?;
        if self.backward.dtypes[value.0].unwrap_or(activation.dtype) == DType::F32 {
            let layout = &activation.layout;
            self.probe.observe(value, layout.view(0, &activation.floats()?), layout.view(0, &gradient.floats()?));
        }
        Ok(Some(gradient))
    }

    fn step_back(&mut self, step: &Step, rule: &Rule) -> Result<()> {
        let outputs = step.node.outputs.iter().map(|output| output.map_or(Ok(None), |value| self.complete(value)));
        let gradients: Vec<_> = outputs.try_collect()?;
        if let Rule::Barrier = rule {
            self.at_barrier.extend(&step.reads);
        } else if gradients.iter().any(Option::is_some) {
            for (slot, input) in step.node.inputs.iter().enumerate() {
                let Some(input) = input.filter(|&input| self.activation(input).is_some()) else { continue };
                // The forward step ran, so an error only means that the rule does not cover this form.
                if self.pass_to_input(step, rule, slot, input, &gradients).is_err() {
                    self.at_barrier.insert(input);
                }
            }
        }
        for output in step.node.output_values() {
            self.values.remove(&output);
        }
        Ok(())
    }

    fn pass_to_input(
        &mut self,
        step: &Step,
        rule: &Rule,
        slot: usize,
        input: ValueId,
        gradients: &[Option<Array>],
    ) -> Result<()> {
        let scope = Scope { program: &self.backward.program, values: &self.values };
        let call = Call { scope, node: &step.node, step, following: &[], observer: &mut () };
        let Some(term) = rule.apply(&call, slot, gradients)? else { return Ok(()) };
        let is_unchanged = gradients.iter().flatten().any(|given| std::ptr::eq(given.bytes(), term.bytes()));
        self.accumulate(input, if is_unchanged { term } else { arrays::finite(term)? })
    }
}
