//! Meets accuracy limits by raising the precision of the fewest and cheapest nodes.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::limits::Miss;
use super::quantize::{Attempt, attempt, check_pass, nearest};
use super::refine::Refined;
use super::{Context, account};
use crate::error::Result;
use crate::exec::Program;
use crate::ir::NodeId;
use crate::lower::{Noise, Simulation};
use crate::plan::{Compute, Plan};
use crate::record::{Raised, Shortfall};
use crate::scheme::Scheme;
use crate::settings::Effort;
use crate::weights::precision::{self, Culprit};

const PROBE_SAMPLES: usize = 6;
/// Once a limit is met, the attempts left for meeting it with less.
const TRIMMINGS: usize = 3;
/// Decibels to spare: a runtime rounds a little differently, and calibration samples flatter.
const MARGIN_HELD_OUT: f64 = 0.15;
const MARGIN_OTHERWISE: f64 = 0.75;

pub(super) struct Outcome {
    pub attempt: Attempt,
    pub raised: Vec<Raised>,
    pub shortfall: Option<Shortfall>,
}

struct Search<'a> {
    refined: &'a Refined,
    context: &'a Context<'a>,
    first: &'a Attempt,
    culprits: Vec<Culprit>,
}

pub(super) fn meet_limits(refined: &Refined, first: Attempt, context: &Context<'_>) -> Result<Outcome> {
    let settings = &refined.optimized.settings;
    let limits = &settings.accuracy;
    let missed = |attempt: &Attempt, margin| limits.miss(attempt.accuracy.as_ref()?, margin);
    let margin = if context.evaluation.is_some() { MARGIN_HELD_OUT } else { MARGIN_OTHERWISE };
    let Some(miss) = missed(&first, if limits.are_set() { margin } else { 0.0 }) else {
        return Ok(Outcome { attempt: first, raised: Vec::new(), shortfall: None });
    };
    let mut search = Search { refined, context, first: &first, culprits: rank(refined, &first, context)? };
    let mut found = search.fewest(&miss, |attempt| missed(attempt, margin))?;
    if let Some(found) = found.as_mut().filter(|(_, attempt)| missed(attempt, margin).is_none()) {
        search.take_back(found, |attempt| missed(attempt, margin).is_none())?;
    }
    let raised = found.as_ref().map_or_else(Vec::new, |(count, _)| search.pins(*count));
    let at_fault = search.culprits.iter().take(found.as_ref().map_or(3, |(count, _)| *count).clamp(1, 8));
    let at_fault = at_fault.map(|culprit| format!("`{}`", search.name(culprit.noise))).unique().join(", ");
    let accept = "To accept the result as it is:\n\n[accuracy]\nmin-sqnr-db = -inf";

    let may_raise = limits.are_set() || settings.quantize.effort > Effort::Fast && refined.table.is_none();
    let (attempt, raised, help) = match found {
        Some((_, attempt)) if may_raise && missed(&attempt, 0.0).is_none() => (attempt, raised, String::new()),
        Some((_, attempt)) if missed(&attempt, 0.0).is_none() => {
            let pins = raised.iter().map(|raised| raised.pin.trim_end()).join("\n\n");
            let better = if refined.table.is_some() {
                "calibration samples instead of the static strategy"
            } else {
                "`effort = \"balanced\"`"
            };
            (
                first,
                Vec::new(),
                format!("The tensors at fault: {at_fault}.\nTo fix it, use {better}, or add:\n\n{pins}\n\n{accept}"),
            )
        }
        found => {
            let best =
                found.filter(|_| may_raise && missed(&first, 0.0).is_some()).map_or(first, |(_, attempt)| attempt);
            let way = if limits.are_set() { "Lower the limit, or try `effort = \"best\"`." } else { accept };
            let reach = "That is the best figure reached by raising precision as far as the target allows.";
            (best, Vec::new(), format!("{reach}\nThe tensors most at fault: {at_fault}.\n{way}"))
        }
    };
    let shortfall = missed(&attempt, 0.0).map(|miss| Shortfall { message: miss.message, help });
    Ok(Outcome { attempt, raised, shortfall })
}

fn rank(refined: &Refined, first: &Attempt, context: &Context<'_>) -> Result<Vec<Culprit>> {
    let (plan, Some(float)) = (&first.plan, refined.runnable()) else { return Ok(Vec::new()) };
    // A corrected layer makes up for errors before it, which a probe leaves out.
    let uncorrected = nearest(refined, plan)?;
    let probe = |causes: &HashSet<Noise>| {
        let simulation = Simulation::with_only(&float.network, plan, &uncorrected, &|noise| causes.contains(&noise));
        let program = Program::new(&simulation.network)?;
        let Some((contest, pass)) =
            refined.contest(&program, &[]).zip(check_pass(context, "Finding the cause", PROBE_SAMPLES))
        else {
            return Ok(0.0);
        };
        let outputs = contest.compare(&pass)?.outputs(contest.network);
        Ok(outputs.iter().map(|output| 10f64.powf(-output.sqnr_db / 10.0) + f64::from(output.lost_channels > 0)).sum())
    };
    let mut local: HashMap<Noise, f64> = HashMap::new();
    for (&(_, encoding), error) in first.errors.iter().filter(|(_, error)| error.signal > 0.0) {
        local.extend(encoding.map(|id| (Noise::Encoding(id), error.own / error.signal)));
    }
    let weights = uncorrected.weights.iter().filter(|(_, weights)| weights.power[0] > 0.0);
    local.extend(weights.map(|(&node, weights)| (Noise::Node(node), weights.power[1] / weights.power[0])));
    let network = &refined.network;
    let work: HashMap<_, _> =
        network.nodes().map(|n| (n.id, account::work(network, n, refined.statistics.as_ref()))).collect();
    let typical =
        (work.values().sorted_by(|a, b| a.total_cmp(b)).sum::<f64>() / plan.layers.len().max(1) as f64).max(1.0);
    precision::rank(
        network,
        plan,
        probe,
        |noise| local.get(&noise).copied().unwrap_or(0.0),
        |node| 0.25 + work[&node] / typical,
    )
}

impl Search<'_> {
    /// The attempt that raises the fewest culprits and has no miss, or else the one that raises the most.
    fn fewest(&self, miss: &Miss, missed: impl Fn(&Attempt) -> Option<Miss>) -> Result<Option<(usize, Attempt)>> {
        let mut most = self.culprits.len();
        // A limit that only the float network meets is not met. Ruin, though, is worse than float.
        if self.refined.optimized.settings.accuracy.are_set() {
            let counts = (1..=most).collect_vec();
            most = counts.partition_point(|&count| self.plan(count).is_ok_and(|plan| plan.quantizes_anything()));
        }
        let (mut failing, mut remaining, mut best) = (0, miss.remaining, None);
        while failing < most {
            let count = self.enough(failing, remaining).max(failing + failing / 4 + 1).min(most);
            let (_, tried) = best.insert((count, attempt(self.refined, self.plan(count)?, self.context)?));
            let Some(miss) = missed(tried) else { break };
            (failing, remaining) = (count, miss.remaining.min(0.9));
        }
        for _ in 0..TRIMMINGS {
            let Some(count) =
                best.as_ref().map(|(passing, _)| failing.midpoint(*passing)).filter(|&count| count > failing)
            else {
                break;
            };
            let tried = attempt(self.refined, self.plan(count)?, self.context)?;
            match missed(&tried) {
                Some(_) => failing = count,
                None => best = Some((count, tried)),
            }
        }
        Ok(best)
    }

    /// The last culprit raised may have made earlier ones needless. Tries the least harmful of them.
    fn take_back(&mut self, (count, best): &mut (usize, Attempt), passes: impl Fn(&Attempt) -> bool) -> Result<()> {
        let earlier = self.culprits[..*count - 1].iter().sorted_by(|a, b| a.harm.total_cmp(&b.harm));
        for noise in earlier.map(|culprit| culprit.noise).take(TRIMMINGS).collect_vec() {
            let (before, order) = (self.raised(*count).len(), self.culprits.clone());
            self.culprits.retain(|culprit| culprit.noise != noise);
            if self.raised(*count - 1).len() < before {
                let tried = attempt(self.refined, self.plan(*count - 1)?, self.context)?;
                if !passes(&tried) {
                    self.culprits = order;
                    continue;
                }
                *best = tried;
            }
            *count -= 1;
        }
        Ok(())
    }

    /// How many culprits should be raised to leave a share of the harm that the first `raised` leave.
    fn enough(&self, raised: usize, remaining: f64) -> usize {
        let harms = || self.culprits[raised..].iter().map(|culprit| culprit.harm);
        let to_remove = (1.0 - remaining) * harms().sum::<f64>();
        let removed_before = harms().scan(0.0, |removed, harm| Some(std::mem::replace(removed, *removed + harm)));
        raised + removed_before.take_while(|&removed| removed < to_remove).count()
    }

    /// The nodes to raise for the first culprits. Those that channel scaling added follow their neighbours.
    fn raised(&self, count: usize) -> BTreeMap<NodeId, (Scheme, String)> {
        let original: HashSet<_> = self.refined.optimized.network.nodes().map(|node| node.id).collect();
        let mut raised = BTreeMap::new();
        for culprit in &self.culprits[..count] {
            for &node in culprit.nodes.iter().filter(|node| original.contains(node)) {
                let scheme = match self.first.plan.nodes[&node].compute {
                    Compute::Integer(_) => self.refined.optimized.target.raise_to,
                    _ => Some(Scheme::Float32),
                };
                let reason = || format!("search: the error of `{}`", self.name(culprit.noise));
                scheme.into_iter().for_each(|scheme| _ = raised.entry(node).or_insert_with(|| (scheme, reason())));
            }
        }
        raised
    }

    fn plan(&self, count: usize) -> Result<Plan> {
        let mut constraints = self.refined.constraints.clone();
        let adjust = |(node, (scheme, reason))| (node, crate::plan::Adjustment::to_scheme(scheme, reason));
        constraints.adjusted.extend(self.raised(count).into_iter().map(adjust));
        self.refined.plan_with(&constraints)
    }

    fn pins(&self, count: usize) -> Vec<Raised> {
        let (network, mut raised) = (&self.refined.optimized.network, self.raised(count));
        let pin = |node: &crate::ir::Node| {
            let (scheme, reason) = raised.remove(&node.id)?;
            let name = network.label(node);
            let pin = format!("[[override]]\nnodes = {}\nscheme = \"{scheme}\"", toml::Value::from(name));
            Some(Raised { node: name.to_owned(), reason, pin })
        };
        network.nodes().filter_map(pin).collect()
    }

    /// The tensor whose rounding a cause is.
    fn name(&self, noise: Noise) -> &str {
        let (network, plan) = (&self.refined.network, &self.first.plan);
        match noise {
            Noise::Encoding(id) => &network[plan.encodings[id.0].members[0]].name,
            Noise::Node(id) => match plan.layers.get(&id) {
                Some(layer) => &network[layer.weight].name,
                None => network.nodes().find(|node| node.id == id).map_or("", |node| network.label(node)),
            },
        }
    }
}
