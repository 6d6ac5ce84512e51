//! The cheapest precision for every node, given a price for error. The higher the price, the more is raised.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::min_cut::Cut;
use crate::cost::{Kernel, Table, When, Workload};
use crate::ir::{Network, Node, NodeId, ValueId, Wiring};
use crate::plan::{Adjustment, Compute, Plan};
use crate::scheme::Scheme;
use crate::sensitivity::ErrorSources;
use crate::settings::Activations;
use crate::target::Target;

/// A quarter of the float network's size costs as much as all of its time.
const SIZE_PRICE: f64 = 4.0;
/// Integer kernels count as this much slower than estimated, so that an error of the estimate does not make a
/// network slower than float.
const CAUTION: f64 = 1.1;
/// Estimated times within this share of one another are a tie, which the more accurate plan wins.
const TIE: f64 = 0.05;
/// The smallest layers, up to this share of the file together, may keep float weights without harm to its size.
const SMALL_LAYERS: f64 = 0.01;
/// Four more bits leave this share of a weight's rounding noise.
const EIGHT_BIT_SHARE: f64 = 1.0 / 256.0;
/// The prices of error among which a search looks, as powers of two, and how finely.
const PRICES: [f64; 2] = [-30.0, 40.0];
const BISECTIONS: usize = 11;

/// A plan whose precision may be raised, and what is known of it.
pub struct Situation<'a> {
    pub network: &'a Network,
    pub plan: &'a Plan,
    pub target: &'a Target,
    pub workload: &'a Workload,
    /// Each counts by the share of the float time that it gives.
    pub tables: &'a [Table],
    pub errors: &'a ErrorSources,
}

/// What to change in the plan.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    /// Without their reasons.
    pub adjustments: BTreeMap<NodeId, Adjustment>,
    /// As predicted, in units of the noise that is allowed.
    pub error: f64,
    /// Time as a share of the float network's, plus the price of size.
    pub cost: f64,
}

/// One way to run one node.
#[derive(Clone)]
struct Variant {
    adjustment: Adjustment,
    cost: f64,
    error: f64,
}

/// The variants that keep a node's activations as they are quantized now, and those that give them more precision.
#[derive(Clone)]
struct Variants {
    kept: Vec<Variant>,
    raised: Vec<Variant>,
}

/// A cost and an error that are due when some of the first nodes keep their activations, and some of the others do not.
#[derive(Clone)]
struct Shared {
    kept: Vec<NodeId>,
    raised: Vec<Option<NodeId>>,
    cost: f64,
    error: f64,
}

#[derive(Clone)]
pub struct Choices<'a> {
    plan: &'a Plan,
    nodes: BTreeMap<NodeId, Variants>,
    shared: Vec<Shared>,
    /// Layers, and the clamps that their kernels apply.
    ties: Vec<(NodeId, NodeId)>,
    /// The cost of the plan's time that counts as nothing.
    slack: f64,
    /// The layers whose float weights would show in the file's size.
    large: Vec<NodeId>,
}

/// The nodes that must all be raised for a tensor not to be rounded.
pub fn rounders(wiring: &Wiring<'_>, plan: &Plan, target: &Target, value: ValueId) -> Vec<NodeId> {
    let readers = wiring.readers(value).iter().filter(|(reader, slot)| plan.reads.contains_key(&(reader.id, *slot)));
    let writer =
        wiring.writer(value).filter(|writer| plan.stored.contains_key(&value) && !target.writes_floats(writer));
    writer.into_iter().chain(readers.map(|(reader, _)| *reader)).map(|node| node.id).unique().collect()
}

impl<'a> Choices<'a> {
    pub fn new(situation: &Situation<'a>) -> Self {
        let Situation { network, plan, target, workload, tables, errors } = *situation;
        let float_times = tables
            .iter()
            .map(|table| workload.time(table, &|_| Kernel::Float).max(1.0) * tables.len() as f64)
            .collect_vec();
        let (mut times, mut shared) = (BTreeMap::<_, f64>::new(), Vec::new());
        for charge in &workload.charges {
            let time: f64 = tables.iter().zip(&float_times).map(|(table, whole)| table.time(charge) / whole).sum();
            match &charge.when {
                When::Runs(node, Kernel::Float) => *times.entry((*node, Kernel::Float)).or_default() += time,
                When::Runs(node, kernel) => *times.entry((*node, *kernel)).or_default() += CAUTION * time,
                When::Mixed(kept, raised) => {
                    shared.push(Shared { kept: kept.clone(), raised: raised.clone(), cost: CAUTION * time, error: 0.0 })
                }
            }
        }
        let wiring = Wiring::new(network);
        for (&value, &error) in &errors.tensors {
            shared.push(Shared { kept: rounders(&wiring, plan, target, value), raised: vec![None], cost: 0.0, error });
        }
        let bytes: usize = network
            .nodes()
            .flat_map(Node::input_values)
            .unique()
            .filter_map(|value| network[value].constant.as_ref())
            .map(|constant| constant.bytes().len())
            .sum();
        let time = |node, kernel| times.get(&(node, kernel)).copied().unwrap_or(0.0);
        let quantized = network.nodes().filter(|node| plan.compute(node) != Compute::Float);
        let nodes = quantized
            .map(|node| (node.id, situation.variants(node, &time, SIZE_PRICE / bytes.max(1) as f64)))
            .collect();
        let ties = plan
            .absorbed
            .iter()
            .filter_map(|(&unclamped, &clamped)| Some((wiring.writer(unclamped)?.id, wiring.writer(clamped)?.id)));
        let estimates = tables.iter().zip(&float_times).filter(|(table, _)| !table.is_nominal);
        let own_time: f64 =
            estimates.map(|(table, whole)| workload.time(table, &|node| Kernel::of(plan, node)) / whole).sum();
        let weights = plan.layers.keys().chain(plan.stored_inputs.keys()).map(|&node| (plan.weight_count(node), node));
        let mut room = SMALL_LAYERS * (bytes / size_of::<f32>()) as f64;
        let large = weights.sorted().skip_while(|(weights, _)| {
            room -= *weights as f64;
            room >= 0.0
        });
        let large = large.map(|(_, node)| node).collect();
        Self { plan, nodes, shared, ties: ties.collect(), slack: TIE * own_time, large }
    }

    /// Only the choices in which every large layer keeps integer weights. `None` if there are no others.
    pub fn keeping_size(&self) -> Option<Self> {
        let (mut kept, mut removed) = (self.clone(), 0);
        for node in &self.large {
            if let Some(variants) = kept.nodes.get_mut(node) {
                let is_float = |variant: &mut Variant| variant.adjustment.scheme == Some(Scheme::Float32);
                removed += variants.raised.extract_if(.., is_float).count();
            }
        }
        (removed > 0).then_some(kept)
    }

    /// The plan as it is.
    pub fn unchanged(&self) -> Choice {
        self.choice(&BTreeSet::new(), |variants| &variants[0])
    }

    /// The choice of least cost plus `price` times error.
    pub fn at_price(&self, price: f64) -> Choice {
        let total = |variant: &Variant| variant.cost + price * variant.error;
        let least = |variants: &[Variant]| variants.iter().map(total).fold(f64::INFINITY, f64::min);
        let (free, fixed): (Vec<_>, Vec<_>) = self.nodes.iter().partition(|(_, variants)| !variants.raised.is_empty());
        let fixed = fixed.into_iter().map(|(node, _)| *node).filter(|&node| self.has_codes(node)).collect();
        let mut cut = Cut::new(free.iter().map(|(node, _)| **node), fixed);
        free.into_iter().for_each(|(&node, variants)| cut.own(node, least(&variants.kept), least(&variants.raised)));
        for shared in &self.shared {
            let raised = shared.raised.iter().map(|node| node.filter(|&node| self.has_codes(node))).collect_vec();
            let kept = shared.kept.iter().copied().filter(|&node| self.has_codes(node)).collect_vec();
            cut.mixed(&kept, &raised, shared.cost + price * shared.error);
        }
        self.ties.iter().for_each(|&(layer, clamp)| cut.tie(layer, clamp));
        self.choice(&cut.solve(), |variants| {
            variants.iter().min_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or(&variants[0])
        })
    }

    fn has_codes(&self, node: NodeId) -> bool {
        Kernel::of(self.plan, node) == Kernel::Integer
    }

    fn choice(&self, raised: &BTreeSet<NodeId>, pick: impl Fn(&[Variant]) -> &Variant) -> Choice {
        let mut choice = Choice::default();
        for (node, variants) in &self.nodes {
            let variant = pick(if raised.contains(node) { &variants.raised } else { &variants.kept });
            (choice.cost, choice.error) = (choice.cost + variant.cost, choice.error + variant.error);
            choice
                .adjustments
                .extend((variant.adjustment != Adjustment::default()).then(|| (*node, variant.adjustment.clone())));
        }
        let is_kept = |node: NodeId| self.has_codes(node) && !raised.contains(&node);
        for shared in &self.shared {
            // A tensor that no node rounds is rounded by an override, or as an end of the network.
            let is_due = shared.kept.iter().any(|&node| is_kept(node)) || shared.kept.is_empty() && shared.cost == 0.0;
            if is_due && shared.raised.iter().any(|node| !node.is_some_and(is_kept)) {
                (choice.cost, choice.error) = (choice.cost + shared.cost, choice.error + shared.error);
            }
        }
        choice
    }

    /// The cheapest choice whose predicted error is within `budget`, or else the most precise that quantizes anything.
    /// Of choices that are about as fast, it is the most precise.
    pub fn within(&self, budget: f64) -> Choice {
        let (over, within) = self.border(|choice| choice.error <= budget);
        let Some(within) = within.filter(|choice| choice.error > 0.0) else {
            return over.unwrap_or_else(|| self.unchanged());
        };
        if self.slack == 0.0 {
            return within;
        }
        let (tied, _) = self.border(|choice| choice.cost > within.cost + self.slack || choice.error == 0.0);
        tied.filter(|tied| tied.error < within.error).unwrap_or(within)
    }

    /// The last choice before `is_past` holds as the price rises, and the first for which it does.
    fn border(&self, is_past: impl Fn(&Choice) -> bool) -> (Option<Choice>, Option<Choice>) {
        let ([mut low, mut high], mut before, mut past) = (PRICES, None, None);
        for _ in 0..BISECTIONS {
            let middle = low.midpoint(high);
            match self.at_price(middle.exp2()) {
                choice if is_past(&choice) => (high, past) = (middle, Some(choice)),
                choice => (low, before) = (middle, Some(choice)),
            }
        }
        (before, past)
    }
}

impl Situation<'_> {
    /// The first variant that is kept is the node as it is.
    fn variants(&self, node: &Node, time: &impl Fn(NodeId, Kernel) -> f64, byte_price: f64) -> Variants {
        let Self { plan, target, errors, .. } = self;
        let (compute, layer, is_free) =
            (plan.compute(node), plan.layers.get(&node.id), !plan.overridden.contains(&node.id));
        let [weights, operands, runtime] = [&errors.weights, &errors.operands, &errors.runtime]
            .map(|errors| errors.get(&node.id).copied().unwrap_or(0.0));
        let size = |bits: u8| plan.weight_count(node.id) as f64 * f64::from(bits) / 8.0 * byte_price;
        let bits = layer.map_or(8, |layer| layer.form.bits);
        let may_widen = !plan.overridden_bits.contains(&node.id);
        // Each way to run the node, with its weights as they are and, if they have 4 bits, with 8.
        let with_weights = |adjustment: Adjustment, kernel, error: f64| {
            let wide = Variant {
                adjustment: Adjustment { weight_bits: Some(8), ..adjustment.clone() },
                cost: time(node.id, kernel) + size(8),
                error: error + weights * EIGHT_BIT_SHARE,
            };
            let own = Variant { adjustment, cost: time(node.id, kernel) + size(bits), error: error + weights };
            [own].into_iter().chain((bits == 4 && may_widen).then_some(wide))
        };
        let own_error = operands + if compute == Compute::Runtime { runtime } else { 0.0 };
        let kept = with_weights(Adjustment::default(), Kernel::of(plan, node.id), own_error).collect();
        let mut raised = Vec::new();
        let in_activations = |activations| Adjustment { activations: Some(activations), ..Adjustment::default() };
        let has_floats = compute.scheme().is_none() || target.raise_to.is_some() && target.has_float_kernels();
        if is_free && has_floats {
            let layer = layer.filter(|layer| !layer.is_table && compute != Compute::WeightsOnly);
            let is_dense = layer.is_some_and(|layer| layer.linear.window.is_none());
            let keeps_weights = (layer.is_some() || compute == Compute::Runtime) && target.runs_weights_only();
            if keeps_weights {
                let kernel = if is_dense && bits == 4 { Kernel::Packed } else { Kernel::Float };
                raised.extend(with_weights(in_activations(Activations::Float), kernel, 0.0));
            }
            let has_runtime =
                target.activations.contains(&Activations::Runtime) && target.runtime_kernels.contains(&node.op);
            // Finding a range is more work than knowing it, so this is for accuracy alone, and needs its measure.
            if is_dense
                && errors.runtime.contains_key(&node.id)
                && has_runtime
                && compute != Compute::Runtime
                && self.tables.iter().all(|table| table.has_form("runtime"))
            {
                raised.extend(with_weights(in_activations(Activations::Runtime), Kernel::Runtime, runtime));
            }
            if may_widen || !plan.layers.contains_key(&node.id) {
                let adjustment = Adjustment::to_scheme(Scheme::Float32, "");
                raised.push(Variant { adjustment, cost: time(node.id, Kernel::Float) + size(32), error: 0.0 });
            }
        } else if let Some(wider) = target
            .raise_to
            .filter(|&wider| is_free && compute.scheme() != Some(wider) && target.has_kernel(node, wider))
        {
            raised.extend(with_weights(Adjustment::to_scheme(wider, ""), Kernel::Float, 0.0));
        }
        Variants { kept, raised }
    }
}
