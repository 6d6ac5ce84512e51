//! What an operator sees while it runs, and what it hands back.

use super::array::{Array, Item, Layout};
use super::buffer::Buffer;
use super::chain::{Action, Chain};
use super::kernels::Sink;
use super::machine::Values;
use super::schedule::Step;
use super::{Observer, Program};
use crate::error::{Error, Result, bail};
use crate::ir::{Node, ValueId};

/// Everything that can be read: live values and constants.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub program: &'a Program,
    pub values: &'a Values,
}

/// One step being run.
pub struct Call<'a> {
    pub scope: Scope<'a>,
    pub node: &'a Node,
    pub step: &'a Step,
    pub following: &'a [Step],
    pub observer: &'a mut dyn Observer,
}

/// What a step did.
pub enum Outcome {
    /// A result for each output slot. The observer has not seen them yet.
    Items(Vec<Item>),
    /// The step ran fused with the next `fused` steps, and the observer has seen their values. `live` holds those
    /// that later steps may read.
    Chained { fused: usize, live: Vec<(ValueId, Array)> },
    /// This form of the operator is left to rten.
    Declined,
}

impl From<Array> for Outcome {
    fn from(array: Array) -> Self {
        Self::Items(vec![Item::Array(array)])
    }
}

impl From<Vec<Array>> for Outcome {
    fn from(arrays: Vec<Array>) -> Self {
        Self::Items(arrays.into_iter().map(Item::Array).collect())
    }
}

impl<'a> Scope<'a> {
    pub fn item(self, value: ValueId) -> Result<&'a Item> {
        let found = self.values.get(&value).or_else(|| self.program.constants.get(&value));
        found.ok_or_else(|| Error::new("an input is read before it is computed"))
    }

    pub fn array(self, value: ValueId) -> Result<&'a Array> {
        self.item(value)?.array()
    }

    /// A node's inputs by slot, with `None` for an omitted one.
    pub fn inputs(self, node: &Node) -> Result<Vec<Option<Item>>> {
        node.inputs.iter().map(|input| input.map(|value| self.item(value).cloned()).transpose()).collect()
    }
}

impl<'a> Call<'a> {
    pub fn opset(&self) -> i64 {
        self.scope.program.opsets.get("").copied().unwrap_or(i64::MAX)
    }

    pub fn optional(&self, slot: usize) -> Result<Option<&'a Array>> {
        self.node.input(slot).map(|value| self.scope.array(value)).transpose()
    }

    pub fn input(&self, slot: usize) -> Result<&'a Array> {
        self.optional(slot)?.ok_or_else(|| Error::new(format!("input {slot} is missing")))
    }

    /// A list that newer operator sets take as an input and older ones as an attribute.
    pub fn list(&self, slot: usize, attribute: &str) -> Result<Option<Vec<i64>>> {
        match self.optional(slot)? {
            Some(array) => array.integers().map(Some),
            None => Ok(self.node.ints(attribute).map(<[i64]>::to_vec)),
        }
    }

    pub fn required_list(&self, slot: usize, attribute: &str) -> Result<Vec<i64>> {
        self.list(slot, attribute)?.ok_or_else(|| Error::new(format!("`{attribute}` is missing")))
    }

    pub fn flag(&self, attribute: &str, default: bool) -> bool {
        self.node.int(attribute).map_or(default, |flag| flag != 0)
    }

    /// The `axis` attribute, counted from the front.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.node.int("axis").unwrap_or(default), rank)
    }

    pub fn has_one_output(&self) -> bool {
        self.node.outputs.iter().skip(1).all(Option::is_none)
    }

    /// Lets a kernel write the float result, and runs the elementwise steps that follow on each finished block.
    /// An empty result needs no kernel.
    pub fn produce(&mut self, layout: Layout, kernel: impl FnOnce(&mut dyn Sink)) -> Result<Outcome> {
        let buffer = Buffer::scratch(layout.checked_count()?);
        let mut chain = Chain::new(self, layout, buffer, Action::Nothing);
        if !chain.data().is_empty() {
            kernel(&mut chain);
        }
        Ok(chain.close())
    }
}

/// An axis that may be counted from the back.
pub fn axis(given: i64, rank: usize) -> Result<usize> {
    match usize::try_from(if given < 0 { given + rank as i64 } else { given }) {
        Ok(axis) if axis < rank => Ok(axis),
        _ => bail!("there is no axis {given} among {rank}"),
    }
}

/// Which of `rank` axes a list names.
pub fn axis_set(given: &[i64], rank: usize) -> Result<Vec<bool>> {
    let mut named = vec![false; rank];
    for &each in given {
        named[axis(each, rank)?] = true;
    }
    Ok(named)
}

/// A list of sizes.
pub fn sizes(given: &[i64]) -> Result<Vec<usize>> {
    let sizes: Result<_, _> = given.iter().map(|&size| usize::try_from(size)).collect();
    sizes.map_err(|_| Error::new(format!("the sizes {given:?} must not be negative")))
}
