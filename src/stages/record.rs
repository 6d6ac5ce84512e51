//! Writes down what a run decided and measured.

mod advice;
mod lines;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;

use super::attempt::Attempt;
use super::refine::Refined;
use super::{Optimized, ranges};
use crate::calibrate::Runnable;
use crate::cost::{Sizes, matrix_weights};
use crate::error::Result;
use crate::evaluate::{self, Accuracy, TensorError, Watch};
use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::plan::{self, Compute, EncodingId, Plan, Quantization};
use crate::recipe::Planned;
use crate::record::{RangeOrigin, RangeRecord, Record};
use crate::settings::Integer;
use crate::target::BiasType;
pub use advice::{costliest, override_table};
use lines::Recorder;
pub use settings::{dotted_keys, listed};

/// The samples on which tensors inside the network are compared.
const WATCHED_SAMPLES: usize = 4;
/// Under this estimated speed-up, integer kernels are said not to pay.
const LEAST_SPEEDUP: f64 = 1.05;

/// The errors of watched values, each as an encoding rounds it or as it is.
type TensorErrors = BTreeMap<(ValueId, Option<EncodingId>), TensorError>;

/// A tensor that is stored in fewer bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stored {
    Encoded(ValueId, EncodingId),
    /// By the slot in which the node reads them.
    Weights(NodeId, usize),
    Bias(NodeId),
}

/// Every such tensor in graph order, with the node that it goes with.
fn stored<'a>(network: &'a Network, plan: &'a Plan) -> impl Iterator<Item = (Stored, Option<&'a Node>)> {
    let wiring = Wiring::new(network);
    let kept = move |value: ValueId| {
        plan.stored.get(&value).filter(|_| !plan.absorbed.contains_key(&value)).map(|&id| Stored::Encoded(value, id))
    };
    let inputs = network
        .entries
        .iter()
        .flat_map(|&entry| &network[entry].inputs)
        .filter_map(move |&input| Some((kept(input)?, None)));
    let of_node = move |node: &'a Node| {
        let read = |(slot, value): (usize, ValueId)| {
            let id = plan.reads.get(&(node.id, slot)).filter(|_| !plan.absorbed.contains_key(&value))?;
            Some((
                Stored::Encoded(value, *id),
                if network[value].constant.is_some() { Some(node) } else { wiring.writer(value) },
            ))
        };
        let layer = plan.layers.get(&node.id);
        let bias = layer.filter(|layer| layer.bias_type != BiasType::Float32).map(|_| Stored::Bias(node.id));
        let own = plan
            .weight_forms(node.id)
            .map(|(slot, _)| Stored::Weights(node.id, slot))
            .chain(bias)
            .chain(node.output_values().filter_map(kept));
        node.data_inputs().filter_map(read).chain(own.map(|stored| (stored, Some(node)))).collect_vec()
    };
    inputs.chain(network.nodes().flat_map(of_node)).unique_by(|(stored, _)| *stored)
}

/// The value that shows a node's work: its output after any bias and absorbed clamp.
fn result(wiring: &Wiring<'_>, plan: &Plan, node: &Node) -> Option<(ValueId, Option<EncodingId>)> {
    let mut value = node.output(0)?;
    if plan.layers.get(&node.id).and_then(|layer| layer.bias_site).is_some_and(|(adder, _)| adder != node.id) {
        value = wiring.sole_reader(value)?.0.output(0)?;
    }
    let value = plan.absorbed.get(&value).copied().unwrap_or(value);
    Some((value, plan.stored.get(&value).copied()))
}

/// The activations whose errors the record gives.
fn watched(network: &Network, plan: &Plan) -> Vec<(ValueId, Option<EncodingId>)> {
    let wiring = Wiring::new(network);
    let of_stored = |(stored, node): (Stored, Option<&Node>)| match stored {
        Stored::Encoded(value, id) => network[value].constant.is_none().then_some((value, Some(id))),
        _ => result(&wiring, plan, node?),
    };
    let halves = network.nodes().filter(|node| plan.compute(node) == Compute::Half && node.kind() == Kind::Weighted);
    let halves = halves.filter_map(|node| result(&wiring, plan, node));
    stored(network, plan).filter_map(of_stored).chain(halves).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The record of a plan, with its numbers if it has been solved. `sizes` are those of the optimized network.
pub(super) fn planned(
    optimized: &Optimized,
    planned: &Planned,
    sizes: Option<&Sizes>,
    quantization: Option<&Quantization>,
) -> Record {
    with_errors(optimized, planned, sizes, quantization, &TensorErrors::new(), &BTreeMap::new())
}

fn with_errors(
    optimized: &Optimized,
    planned: &Planned,
    sizes: Option<&Sizes>,
    quantization: Option<&Quantization>,
    errors: &TensorErrors,
    error_shares: &BTreeMap<NodeId, f64>,
) -> Record {
    let (network, plan) = (&planned.transformed.network, &planned.plan);
    let estimate = sizes.and_then(|sizes| optimized.estimate(planned, sizes));
    let time_shares = estimate.as_ref().map(|estimate| &estimate.time_shares);
    let recorder =
        Recorder { optimized, planned, wiring: Wiring::new(network), quantization, errors, error_shares, time_shares };
    let unfused = network.nodes().filter(|node| plan.is_unfused_layer(node)).collect_vec();
    let is_integer = |node: &&Node| {
        let is_given = |input| recorder.wiring.writer(input).is_some_and(|it| plan.compute(it) == Compute::Given);
        plan.compute(node) == Compute::Given && node.input(0).is_some_and(is_given)
            || matches!(plan.compute(node), Compute::Integer(_) | Compute::Runtime) && !plan.is_unfused_layer(node)
    };
    // Where no sample gave a node's sizes, its weights stand for its work.
    let float = &optimized.network;
    let work =
        |node: &Node| sizes.map_or(0.0, |sizes| sizes.products(float, node)).max(matrix_weights(float, node) as f64);
    let total: f64 = float.nodes().map(work).sum();
    let mut seen = HashSet::new();
    let mut record = Record {
        settings: listed(optimized),
        rewrites: optimized.rewrites.clone(),
        nodes: network.nodes().filter_map(|node| recorder.node(node, &mut seen)).collect(),
        tensors: stored(network, plan).filter_map(|(stored, node)| recorder.tensor(stored, node)).collect(),
        integer_share: float.nodes().filter(is_integer).map(work).sum::<f64>() / total.max(1.0) + 0.0,
        ..Record::default()
    };
    if let Some(first) = unfused.first() {
        record.notes.push(format!(
            "The target `{}` will run {} of the layers in float kernels, `{}` first: the values are right, but there is no \
             speed to gain. Its integer kernels take every layer in {}.",
            optimized.target.name,
            unfused.len(),
            network.label(first),
            optimized.target.schemes[0],
        ));
    }
    if let Some(estimate) = estimate {
        let best = estimate.speeds.iter().map(|speed| speed.speedup).fold(0.0, f64::max);
        if best < LEAST_SPEEDUP && !optimized.plan.encodings.is_empty() {
            let is_forced = optimized.integer() == Integer::Everywhere && record.integer_share > 0.0;
            let note = if is_forced {
                "Integer kernels do not pay for this network on this target; `integer = \"where-faster\"` avoids them."
            } else {
                "Integer kernels cannot make this network faster on this target at this accuracy."
            };
            record.notes.push(note.to_owned());
        }
        (record.speeds, record.work) = (estimate.speeds, estimate.work);
    }
    record
}

pub(super) fn measured(refined: &Refined<'_>, attempt: &Attempt) -> Result<Record> {
    let (optimized, tuned) = (&refined.optimized, &attempt.tuned);
    let (network, plan) = (&tuned.planned.transformed.network, &tuned.planned.plan);
    let (mut error_shares, mut advice) = Default::default();
    if refined.uses_sensitivities() {
        (error_shares, advice) = advice::weigh(refined, tuned)?;
    }
    let errors = tensor_errors(refined, attempt)?;
    let mut record = with_errors(
        optimized,
        &tuned.planned,
        refined.sizes.as_ref(),
        Some(&tuned.quantization),
        &errors,
        &error_shares,
    );
    let inputs = network.entries.iter().flat_map(|&entry| network[entry].inputs.clone());
    let activations =
        inputs.chain(network.nodes().flat_map(Node::output_values)).filter(|&v| network[v].is_f32()).collect_vec();
    let statistics = refined.covering.as_ref().filter(|_| {
        optimized
            .plan
            .nodes
            .values()
            .any(|node| !matches!(node.compute, Compute::Float | Compute::WeightsOnly | Compute::Runtime))
    });
    let range = |&value: &ValueId| {
        let (range, origin) = match (plan.pins.get(&value), &refined.table) {
            (Some(pin), _) => (pin.range, RangeOrigin::Override(pin.index)),
            (None, Some(table)) => (*table.get(&value)?, RangeOrigin::Static),
            (None, None) => (ranges::extent(statistics?, &tuned.planned.transformed, value)?, RangeOrigin::Measured),
        };
        Some(RangeRecord { tensor: network[value].name.clone(), range, origin })
    };
    record.ranges = activations.iter().filter_map(range).collect();
    let is_non_finite =
        |value: &&ValueId| statistics.and_then(|all| all.get(**value)).is_some_and(|one| one.extent.non_finite);
    let non_finite =
        activations.iter().filter(is_non_finite).map(|&value| format!("`{}`", network[value].name)).collect_vec();
    if !non_finite.is_empty() {
        let (first, more) =
            (non_finite.iter().take(3).join(", "), if non_finite.len() > 3 { " and others" } else { "" });
        record.notes.push(format!("Non-finite values (NaN or infinity) in {first}{more} were left out of the ranges."));
    }
    record.notes.extend(tuned.notes.iter().cloned().chain(notes(refined, attempt)));
    let is_measured = refined.whole.judging.is_some() || !refined.folds.is_empty();
    let verdict = attempt.verdict.as_ref().filter(|verdict| is_measured && !verdict.outputs.is_empty());
    record.accuracy = verdict.map(|verdict| Accuracy {
        samples: attempt.samples,
        held_out: attempt.tuned_on == 0,
        source: refined.source,
        outputs: verdict.outputs.clone(),
    });
    record.padding_mask =
        refined.judge.as_ref().and_then(|judge| judge.padding.input(network)).map(|mask| network[mask].name.clone());
    Ok(Record { advice, ..record })
}

fn notes(refined: &Refined<'_>, attempt: &Attempt) -> Vec<String> {
    let mut notes = attempt.verdict.iter().flat_map(|verdict| verdict.notes.clone()).collect_vec();
    let mut note = |applies: bool, text: &str| notes.extend(applies.then(|| text.to_owned()));
    let has_samples = refined.whole.tuning.is_some() && refined.table.is_none();
    note(
        refined.optimized.settings.quantize.methods().changes_weights()
            && !has_samples
            && !attempt.tuned.planned.plan.layers.is_empty(),
        "Weights were rounded to nearest: the other methods need calibration samples and the dynamic strategy.",
    );
    note(!attempt.tuned.planned.plan.quantizes_anything(), "Nothing is quantized: every node stays float.");
    let Some((judge, verdict)) = refined.judge.as_ref().zip(attempt.verdict.as_ref()) else { return notes };
    let (float, is_measured) = (&judge.reference.float, refined.whole.judging.is_some() || !refined.folds.is_empty());
    note(!is_measured, "Accuracy was not measured: that takes a second sample, which nothing is tuned on.");
    note(
        is_measured && verdict.outputs.is_empty(),
        "No output that is judged differs from the float network's on these samples.",
    );
    note(
        attempt.tuned_on > 0,
        &format!(
            "{} of the evaluation samples are calibration samples too, which flatters the figures.",
            attempt.tuned_on
        ),
    );
    note(
        float.has_selections(),
        "The network selects rows, as TopK and NonMaxSuppression do. The tensors that go into a selection were judged, and the \
         outputs on the rows that the float network selects.",
    );
    note(
        float.network.entries.iter().any(|&entry| float.program.outputs(entry) != float.network[entry].outputs),
        "Accuracy was measured before the network's last operators, which cannot be executed.",
    );
    notes.extend(
        refined
            .cut
            .refusal
            .iter()
            .map(|refusal| format!("Only a part of the network was measured, since quantline {refusal}.")),
    );
    notes
}

fn tensor_errors(refined: &Refined<'_>, attempt: &Attempt) -> Result<TensorErrors> {
    let samples = refined.whole.judging.clone().or(refined.calibration.clone());
    let Some((judge, samples)) = refined.judge.as_ref().zip(samples) else { return Ok(TensorErrors::new()) };
    let (tuned, network) = (&attempt.tuned, &attempt.tuned.planned.transformed.network);
    let (keys, wiring) = (watched(network, &tuned.planned.plan), Wiring::new(network));
    let (float, float_wiring) = (&refined.optimized.network, Wiring::new(&refined.optimized.network));
    let watch = |&(value, encoding): &(ValueId, Option<EncodingId>)| {
        let params = encoding.map(|id| tuned.quantization[id]);
        let extent = |other| ranges::extent(refined.covering.as_ref()?, &tuned.planned.transformed, other);
        let mut relevant = plan::ranges::relevant_in_sum(network, &wiring, value, extent)
            .unwrap_or_else(|| plan::ranges::relevant(network, &wiring, value));
        // What a gate can tell apart differs by channel once they are scaled, and the range allows for that.
        if let (Some(params), (origin, Some(_))) = (params, tuned.planned.transformed.origin(value))
            && plan::ranges::relevant(float, &float_wiring, origin).min.is_finite()
        {
            relevant.min = params.span().min;
        }
        Watch { value, params, relevant }
    };
    let scaled = match &tuned.scaled {
        None if !tuned.recipe.transforms.is_empty() => &Runnable::new(network, &refined.cut)?,
        scaled => scaled.as_ref().unwrap_or(&judge.reference.float),
    };
    let simulation = match &tuned.simulation {
        Some(simulation) => simulation,
        None => &refined.simulate(scaled, tuned)?,
    };
    let run = refined.run("Comparing layers", samples.first(WATCHED_SAMPLES));
    let errors =
        evaluate::tensor_errors(judge, &scaled.program, simulation, &keys.iter().map(watch).collect_vec(), &run)?;
    Ok(keys.into_iter().zip(errors).collect())
}
