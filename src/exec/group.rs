//! Runs a few samples in step, so that layers with many weights and few pixels take them all at once.

use super::array::Item;
use super::call::Scope;
use super::machine::{Machine, Values};
use super::ops::Op;
use super::schedule::Step;
use super::{Observer, Program};
use crate::error::Result;
use crate::ir::GraphId;

/// More samples gain little, and share out badly among threads.
pub const SIZE: usize = 4;
/// A sample whose live values take more memory than this does not wait for the others.
const WAITING_BYTES: usize = 16 << 20;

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
        // The first sample finds the next layer to meet at, and the others catch up.
        let passed;
        (passed, steps) = steps.split_at(machines[0].run_until(steps, is_worth_meeting)?);
        machines[1..].iter_mut().try_for_each(|machine| machine.run_steps(passed))?;
        if let [Step { op: Op::Layer(layer), node, .. }, following @ ..] = steps {
            let scopes: Vec<_> = machines.iter().map(Machine::scope).collect();
            // Samples that do not go together, or are at fault, take the layer one by one.
            let results = layer.run_together(&scopes, node, following).unwrap_or_default();
            machines.iter_mut().zip(results).for_each(|(machine, result)| machine.next_result = Some(result));
        }
    }
    machines.iter().map(|machine| machine.outputs(graph)).collect()
}

fn is_worth_meeting(scope: Scope<'_>, step: &Step) -> bool {
    let Op::Layer(layer) = &step.op else { return false };
    let live = scope.values.values().filter_map(|item| item.array().ok()).map(|array| array.bytes().len());
    layer.gains_from_company(scope, &step.node) && live.sum::<usize>() <= WAITING_BYTES
}
