//! Runs a few samples in lockstep, so that a layer with many weights and a small input can batch them.

use super::array::Item;
use super::call::Scope;
use super::machine::{Machine, Values};
use super::ops::Op;
use super::schedule::Step;
use super::{Observer, Program};
use crate::error::Result;
use crate::ir::GraphId;

/// The samples in a group. Larger groups are hardly faster, and divide the work unevenly among threads.
pub const SIZE: usize = 4;
/// A sample whose live values take more memory than this is not paused for batching, to bound a group's memory.
const MAX_PAUSED_BYTES: usize = 16 << 20;

/// The graph's outputs for each sample's inputs. There is at least one sample, and an observer for each.
pub fn run(
    program: &Program,
    graph: GraphId,
    inputs: Vec<Vec<Item>>,
    observers: &mut [impl Observer],
) -> Result<Vec<Vec<Item>>> {
    let mut values = vec![Values::new(); inputs.len()];
    let mut machines: Vec<_> =
        values.iter_mut().zip(observers).map(|(values, observer)| Machine::new(program, values, observer)).collect();
    machines.iter_mut().zip(inputs).try_for_each(|(machine, inputs)| machine.feed(graph, inputs))?;

    let mut steps = &program.schedules[&graph].steps[..];
    while !steps.is_empty() {
        // The first sample runs up to the next layer worth batching, and then the others run the same steps.
        let passed;
        (passed, steps) = steps.split_at(machines[0].run_until(steps, is_worth_batching)?);
        machines[1..].iter_mut().try_for_each(|machine| machine.run_steps(passed))?;
        if let [Step { op: Op::Layer(layer), node, .. }, following @ ..] = steps {
            let scopes: Vec<_> = machines.iter().map(Machine::scope).collect();
            // If the samples cannot be batched, each runs the layer alone, which also reports any error.
            let results = layer.run_batched(&scopes, node, following).unwrap_or_default();
            machines.iter_mut().zip(results).for_each(|(machine, result)| machine.next_result = Some(result));
        }
    }
    machines.iter().map(|machine| machine.outputs(graph)).collect()
}

fn is_worth_batching(scope: Scope<'_>, step: &Step) -> bool {
    let Op::Layer(layer) = &step.op else { return false };
    let live = scope.values.values().filter_map(|item| item.array().ok()).map(|array| array.bytes().len());
    layer.gains_from_batching(scope, &step.node) && live.sum::<usize>() <= MAX_PAUSED_BYTES
}
