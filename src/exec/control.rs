//! If, Loop and Scan. Their bodies run on the same machine, so that the values in them are observed.

use super::array::{Array, Item, Layout, MAX_ELEMENTS};
use super::call::axis;
use super::machine::Machine;
use super::ops::movers::{concatenate, gather};
use crate::error::{Error, Result, bail};
use crate::ir::{Attribute, GraphId, Node, ValueId};
use crate::tensor::{DType, Tensor};

/// The most iterations of all loops together, for one sample.
pub const MAX_ITERATIONS: usize = 100_000;

/// A loop's state: its loop-carried values, and the slices of its scan outputs so far.
struct LoopState {
    body: GraphId,
    carried: Vec<Item>,
    slices: Vec<Vec<Array>>,
    sliced_elements: usize,
}

impl Machine<'_> {
    pub fn run_control(&mut self, node: &Node) -> Result<Vec<Item>> {
        let inputs = self.scope().inputs(node)?;
        match node.op.as_str() {
            "If" => {
                let Some(Some(condition)) = inputs.first() else { bail!("the condition is missing") };
                let branch = if single(condition)? != 0 { "then_branch" } else { "else_branch" };
                self.run_graph(body(node, branch)?, Vec::new())
            }
            "Loop" => self.run_loop(node, inputs),
            _ => self.run_scan(node, inputs.into_iter().flatten().collect()),
        }
    }

    fn run_loop(&mut self, node: &Node, inputs: Vec<Option<Item>>) -> Result<Vec<Item>> {
        let given = |slot: usize| inputs.get(slot).and_then(Option::as_ref).map(single).transpose();
        let (trips, condition) = (given(0)?.unwrap_or(i64::MAX), given(1)?);
        let truth = Array::from(Tensor::scalar(1u8)).cast(DType::Bool)?;
        // The condition is the first loop-carried value. If the node has no condition input, the body's is ignored.
        let carried = [Item::Array(truth)].into_iter().chain(inputs.into_iter().skip(2).flatten()).collect();
        let mut state = self.begin(node, carried)?;
        for trip in 0..if condition == Some(0) { 0 } else { trips } {
            self.iterate(&mut state, vec![Item::Array(Tensor::scalar(trip).into())], Vec::new())?;
            if condition.is_some() && single(&state.carried[0])? == 0 {
                break;
            }
        }
        state.carried.remove(0);
        self.conclude(node, state)
    }

    fn run_scan(&mut self, node: &Node, mut carried: Vec<Item>) -> Result<Vec<Item>> {
        let count = node.int("num_scan_inputs").and_then(|count| usize::try_from(count).ok());
        let Some(count) = count.filter(|count| (1..=carried.len()).contains(count)) else {
            bail!("`num_scan_inputs` does not fit the inputs");
        };
        let scanned = carried.split_off(carried.len() - count);
        let mut sources = Vec::new();
        for (index, item) in scanned.iter().enumerate() {
            let array = item.array()?;
            let along = axis(setting(node, "scan_input_axes", index), array.rank())?;
            sources.push((array, along, setting(node, "scan_input_directions", index) != 0));
        }
        let mut state = self.begin(node, carried)?;
        for trip in 0..sources[0].0.shape()[sources[0].1] as i64 {
            let slice = |&(array, along, backwards): &(&Array, usize, bool)| {
                gather(array, along, &[], &[if backwards { -1 - trip } else { trip }]).map(Item::Array)
            };
            self.iterate(&mut state, Vec::new(), sources.iter().map(slice).collect::<Result<_>>()?)?;
        }
        self.conclude(node, state)
    }

    fn begin(&self, node: &Node, carried: Vec<Item>) -> Result<LoopState> {
        let body = body(node, "body")?;
        let Some(sliced) = self.program.schedules[&body].outputs.len().checked_sub(carried.len()) else {
            bail!("the body returns fewer values than it is given");
        };
        Ok(LoopState { body, carried, slices: vec![Vec::new(); sliced], sliced_elements: 0 })
    }

    /// Runs the body on the carried values, with other inputs before and after them.
    fn iterate(&mut self, state: &mut LoopState, mut inputs: Vec<Item>, after: Vec<Item>) -> Result<()> {
        self.iterations += 1;
        if self.iterations > MAX_ITERATIONS {
            bail!("one sample's loops are past the limit of {MAX_ITERATIONS} iterations");
        }
        let count = state.carried.len();
        inputs.extend(state.carried.drain(..).chain(after));
        state.carried = self.run_graph(state.body, inputs)?;
        for (slices, slice) in state.slices.iter_mut().zip(state.carried.drain(count..)) {
            let mut slice = slice.array()?.arranged(false)?.into_owned();
            slice.settle();
            state.sliced_elements += slice.count();
            slices.push(slice);
        }
        if state.sliced_elements > MAX_ELEMENTS {
            bail!("the loop's outputs are past the limit of {MAX_ELEMENTS} elements");
        }
        Ok(())
    }

    fn conclude(&self, node: &Node, state: LoopState) -> Result<Vec<Item>> {
        let mut outputs = state.carried;
        for (index, mut slices) in state.slices.into_iter().enumerate() {
            if setting(node, "scan_output_directions", index) != 0 {
                slices.reverse();
            }
            let stacked = self.stack(&slices, setting(node, "scan_output_axes", index), node.output(outputs.len()))?;
            outputs.push(Item::Array(stacked));
        }
        Ok(outputs)
    }

    fn stack(&self, slices: &[Array], along: i64, output: Option<ValueId>) -> Result<Array> {
        let Some(first) = slices.first() else {
            let dtype = output.and_then(|output| self.program.dtypes[output.0]).unwrap_or(DType::F32);
            return Array::build(dtype, Layout::standard([0]), |_, _| {});
        };
        let along = axis(along, first.rank() + 1)?;
        let widened = |slice: &Array| {
            let mut shape = slice.shape().to_vec();
            shape.insert(along.min(shape.len()), 1);
            slice.relabelled(Layout::standard(shape))
        };
        concatenate(&slices.iter().map(widened).collect::<Vec<_>>(), along)
    }
}

fn body(node: &Node, name: &str) -> Result<GraphId> {
    if let Some(Attribute::Graph(graph)) = node.attribute(name) { Ok(*graph) } else { bail!("`{name}` is missing") }
}

/// An entry of a list whose entries are zero by default.
fn setting(node: &Node, name: &str, index: usize) -> i64 {
    node.ints(name).and_then(|list| list.get(index).copied()).unwrap_or(0)
}

fn single(item: &Item) -> Result<i64> {
    let array = item.array()?;
    let [value] = array.integers()?[..] else {
        return Err(Error::new(format!("a condition or count has the shape {:?}, not one element", array.shape())));
    };
    Ok(value)
}
