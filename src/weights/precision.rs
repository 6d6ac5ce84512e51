//! Ranks the causes of a network's error, for raising precision where it helps most.
//!
//! Errors from separate causes add. So a probe that simulates only a run of causes measures that run's
//! harm; the worst runs are halved and probed again, and each run's harm is shared out by local error.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::error::Result;
use crate::ir::{Network, NodeId};
use crate::lower::Noise;
use crate::plan::{Compute, Plan};

/// The runs probed at first, and the runs halved after that.
const FIRST_RUNS: usize = 8;
const HALVINGS: usize = 14;

/// One cause of error, and the nodes that must all be raised to remove it.
#[derive(Debug, Clone)]
pub struct Culprit {
    pub noise: Noise,
    pub nodes: BTreeSet<NodeId>,
    /// Its estimated part of the output's noise-to-signal ratio.
    pub harm: f64,
}

/// Every cause of error in graph order, with no harm yet.
fn culprits(network: &Network, plan: &Plan) -> Vec<Culprit> {
    let mut found: Vec<Culprit> = Vec::new();
    let mut positions = BTreeMap::new();
    for node in network.nodes() {
        let reads = (0..node.inputs.len()).filter_map(|slot| plan.reads.get(&(node.id, slot)));
        let writes = node.output_values().filter_map(|value| plan.stored.get(&value));
        let own =
            (plan.layers.contains_key(&node.id) || plan.compute(node) == Compute::Half).then_some(Noise::Node(node.id));
        let encoding = |&id| Noise::Encoding(id);
        for noise in reads.map(encoding).chain(own).chain(writes.map(encoding)) {
            let position = *positions.entry(noise).or_insert(found.len());
            if position == found.len() {
                found.push(Culprit { noise, nodes: BTreeSet::new(), harm: 0.0 });
            }
            found[position].nodes.insert(node.id);
        }
    }
    found
}

/// The causes of error, those that remove the most harm for the least cost first.
///
/// `probe` measures the harm of a set of causes, `local` gives one cause's error where it arises, and
/// `cost` the price of raising a node.
pub fn rank(
    network: &Network,
    plan: &Plan,
    probe: impl Fn(&HashSet<Noise>) -> Result<f64>,
    local: impl Fn(Noise) -> f64,
    cost: impl Fn(NodeId) -> f64,
) -> Result<Vec<Culprit>> {
    let mut culprits = culprits(network, plan);
    let measure =
        |run: std::ops::Range<usize>| Ok((probe(&culprits[run.clone()].iter().map(|c| c.noise).collect())?, run));
    let length = culprits.len().div_ceil(FIRST_RUNS).max(1);
    let firsts = (0..culprits.len()).step_by(length);
    let mut runs =
        firsts.map(|first| measure(first..culprits.len().min(first + length))).collect::<Result<Vec<_>>>()?;
    for _ in 0..HALVINGS {
        let divisible = (0..runs.len()).filter(|&index| runs[index].1.len() > 1);
        let Some(worst) = divisible.max_by(|&a, &b| runs[a].0.total_cmp(&runs[b].0)) else { break };
        let (_, run) = runs.swap_remove(worst);
        let middle = run.start.midpoint(run.end);
        runs.extend([measure(run.start..middle)?, measure(middle..run.end)?]);
    }
    for (harm, run) in runs {
        let share = |culprit: &Culprit| local(culprit.noise) + 1e-12;
        let total: f64 = culprits[run.clone()].iter().map(share).sum();
        culprits[run].iter_mut().for_each(|culprit| culprit.harm = harm * share(culprit) / total);
    }
    let worth = |culprit: &Culprit| culprit.harm / culprit.nodes.iter().map(|&node| cost(node)).sum::<f64>();
    culprits.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    Ok(culprits)
}
