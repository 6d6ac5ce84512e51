//! Ranks the sources of a result's error, and words the overrides that would remove them.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::cost::{Kernel, Workload};
use crate::error::Result;
use crate::ir::{NodeId, Wiring};
use crate::plan::{Adjustment, Plan};
use crate::record::Advice;
use crate::scheme::Scheme;
use crate::search::rounders;
use crate::sensitivity::ErrorSources;
use crate::settings::Activations;
use crate::stages::Optimized;
use crate::stages::attempt::Tuned;
use crate::stages::refine::Refined;

const MOST_ADVICE: usize = 5;

/// One tensor whose rounding causes error.
pub struct Source<'a> {
    pub name: &'a str,
    error: f64,
    /// The node to which the report ascribes it.
    owner: Option<NodeId>,
    /// The selector of the override that removes it, that selector's value, and what the override sets.
    remedy: Option<(&'static str, &'a str, Adjustment)>,
    /// The nodes that then leave their integer kernels.
    nodes: Vec<NodeId>,
    added_bytes: usize,
}

/// An `[[override]]` table as lines of TOML.
pub fn override_table(selector: &str, name: &str, adjustment: &Adjustment) -> String {
    // JSON's escapes are TOML's too, and keep any name on one line.
    let quoted = |text: &str| serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f");
    let keys = [
        Some((selector, quoted(name))),
        adjustment.scheme.map(|scheme| ("scheme", quoted(&scheme.to_string()))),
        adjustment.activations.map(|activations| ("activations", quoted(&activations.to_string()))),
        adjustment.weight_bits.map(|bits| ("weight-bits", bits.to_string())),
    ];
    format!("[[override]]\n{}", keys.into_iter().flatten().map(|(key, value)| format!("{key} = {value}")).join("\n"))
}

/// Every source, the costliest first. `plan` is for the optimized network.
pub fn costliest<'a>(
    optimized: &'a Optimized,
    plan: &Plan,
    errors: &ErrorSources,
) -> impl Iterator<Item = Source<'a>> + use<'a> {
    let (network, target, wiring) = (&optimized.network, &optimized.target, Wiring::new(&optimized.network));
    let wider = match target.raise_to {
        Some(Scheme::Float32) if target.runs_weights_only() => {
            Some(Adjustment { activations: Some(Activations::Float), ..Adjustment::default() })
        }
        scheme => scheme.map(|scheme| Adjustment::to_scheme(scheme, "")),
    };
    let unclamped: BTreeMap<_, _> = plan.absorbed.iter().map(|(unclamped, clamped)| (*clamped, *unclamped)).collect();
    let mut sources = Vec::new();
    for (&value, &error) in errors.tensors.iter().filter(|(value, _)| value.0 < network.values.len()) {
        let layer = unclamped.get(&value).and_then(|&unclamped| wiring.writer(unclamped)).map(|layer| layer.id);
        let (name, nodes) = (
            network[value].name.as_str(),
            layer.into_iter().chain(rounders(&wiring, plan, target, value)).collect_vec(),
        );
        let remedy = wider.clone().map(|wider| ("tensors", name, wider));
        sources.push(Source { name, error, owner: nodes.first().copied(), remedy, nodes, added_bytes: 0 });
    }
    for node in network.nodes() {
        let (label, layer) = (network.label(node), plan.layers.get(&node.id));
        let runtime = errors.runtime.get(&node.id).filter(|_| Kernel::of(plan, node.id) == Kernel::Runtime);
        let error: f64 =
            [errors.weights.get(&node.id), errors.operands.get(&node.id), runtime].into_iter().flatten().sum();
        let (weights, bits) =
            layer.map_or((0, 8), |layer| (layer.linear.rows() * layer.linear.columns(), layer.form.bits));
        let (remedy, nodes, added_bytes) = match bits {
            4 => (Some(Adjustment { weight_bits: Some(8), ..Adjustment::default() }), Vec::new(), weights / 2),
            _ => (
                target.has_float_kernels().then(|| Adjustment::to_scheme(Scheme::Float32, "")),
                vec![node.id],
                3 * weights,
            ),
        };
        let (name, remedy) =
            (layer.map_or(label, |layer| &network[layer.weight].name), remedy.map(|remedy| ("nodes", label, remedy)));
        sources.extend((error > 0.0).then_some(Source {
            name,
            error,
            owner: Some(node.id),
            remedy,
            nodes,
            added_bytes,
        }));
    }
    sources.into_iter().sorted_by(|a, b| b.error.total_cmp(&a.error))
}

/// Each node's share of the error, and what would remove the most of it.
pub fn weigh(refined: &Refined<'_>, tuned: &Tuned) -> Result<(BTreeMap<NodeId, f64>, Vec<Advice>)> {
    let (optimized, plan) = (&refined.optimized, refined.plan_with(&tuned.recipe.constraints)?);
    let sources = costliest(optimized, &plan, &refined.error_sources(tuned)?).collect_vec();
    let total: f64 = sources.iter().map(|source| source.error).sum();
    let shares =
        sources.iter().filter_map(|source| Some((source.owner?, source.error / total))).into_grouping_map().sum();
    let workload = refined.sizes.as_ref().map(|sizes| Workload::new(&optimized.network, sizes, &optimized.target));
    let time = |floated: &[NodeId]| {
        let kernel = |node| if floated.contains(&node) { Kernel::Float } else { Kernel::of(&plan, node) };
        Some(workload.as_ref()?.time(optimized.tables.first()?, &kernel).max(1.0))
    };
    let advise = |source: &Source<'_>| {
        let (selector, name, adjustment) = source.remedy.as_ref().filter(|_| source.error < total)?;
        Some(Advice {
            tensor: source.name.to_owned(),
            gain_db: -10.0 * (1.0 - source.error / total).log10(),
            added_time: time(&source.nodes).zip(time(&[])).map(|(after, before)| after / before - 1.0),
            added_bytes: source.added_bytes as u64,
            table: override_table(selector, name, adjustment),
        })
    };
    Ok((shares.into_iter().collect(), sources.iter().filter_map(advise).take(MOST_ADVICE).collect()))
}
