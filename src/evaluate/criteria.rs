//! What a result must meet: the floor, and the user's limits or else the default aim for each kind of output.

use super::metric::{Figure, Metric, Unit};
use crate::settings::{Limits, OutputKind};

/// Under this, a channel of values is drowned.
pub const CHANNEL_FLOOR_DB: f64 = 15.0;
/// Class scores that are right nine times in ten are of use, however noisy they are.
const SPARING_AGREEMENT: f64 = 0.9;

/// A rare input that calibrated ranges clip has about this many times a usual one's noise.
const RARE_SAMPLE_NOISE: f64 = 10.0;

/// Where a criterion comes from, the most binding first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// Below it nothing is written.
    Floor,
    /// The key that sets it.
    Limit(&'static str),
    /// The search works towards it, and a result that misses it is still written.
    Aim,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Criterion {
    pub demand: Demand,
    pub metric: Metric,
    pub threshold: f64,
}

/// A criterion applied to one output.
#[derive(Debug, Clone)]
pub struct Check {
    pub output: String,
    pub criterion: Criterion,
    pub figure: Figure,
    /// The figure after allowing for its uncertainty, which is what meets the threshold or not.
    pub bound: f64,
    /// How much more noise the criterion would bear, in decibels. Negative where it is missed.
    pub margin_db: f64,
}

/// The metrics that judge a kind of output, each with its floor and its aim.
fn standards(kind: OutputKind) -> &'static [(Metric, Option<f64>, f64)] {
    match kind {
        OutputKind::Classes => &[(Metric::Centred, Some(10.0), 20.0), (Metric::Agreement, Some(0.8), 0.96)],
        OutputKind::Tokens => &[(Metric::Kl, Some(1.0), 0.1)],
        OutputKind::Logits => &[(Metric::AfterSigmoid, Some(CHANNEL_FLOOR_DB), 20.0)],
        OutputKind::Embedding => &[(Metric::Cosine, Some(0.95), 0.995)],
        OutputKind::Ids => &[(Metric::Agreement, Some(0.9), 0.99)],
        OutputKind::Values => &[
            (Metric::WorstChannel, Some(CHANNEL_FLOOR_DB), 18.0),
            (Metric::AfterSigmoid, Some(CHANNEL_FLOOR_DB), 20.0),
            (Metric::Centred, None, 23.0),
        ],
        OutputKind::Ignored => &[],
    }
}

pub fn aims(kind: OutputKind) -> impl Iterator<Item = Criterion> {
    standards(kind).iter().map(|&(metric, _, threshold)| Criterion { demand: Demand::Aim, metric, threshold })
}

/// The aim for scores that decide an integer output.
pub const DECIDING_SCORES: Criterion = Criterion { demand: Demand::Aim, metric: Metric::Agreement, threshold: 0.98 };

/// The limits that are set, but for the `-inf` that waives the floor.
pub fn of_limits(limits: &Limits) -> impl Iterator<Item = Criterion> {
    let keys = [
        ("min-sqnr-db", Metric::Sqnr, limits.min_sqnr_db.filter(|_| !limits.waive_floor())),
        ("min-agreement", Metric::Agreement, limits.min_agreement),
        ("max-top1-drop", Metric::Top1Drop, limits.max_top1_drop),
        ("max-kl", Metric::Kl, limits.max_kl),
    ];
    keys.into_iter()
        .filter_map(|(key, metric, set)| Some(Criterion { demand: Demand::Limit(key), metric, threshold: set? }))
}

/// Everything that holds for an output with these figures. A limit that concerns it takes the place of the aim.
pub fn all(kind: OutputKind, limits: &Limits, figures: &[Figure]) -> Vec<Criterion> {
    let figure = |metric| figures.iter().find(|figure| figure.metric == metric);
    let mut criteria: Vec<_> = of_limits(limits).filter(|limit| figure(limit.metric).is_some()).collect();
    if !limits.waive_floor() {
        if criteria.is_empty() {
            criteria.extend(aims(kind));
        }
        let agrees = figure(Metric::Agreement).is_some_and(|agreement| agreement.value >= SPARING_AGREEMENT);
        let floors = standards(kind).iter().filter(|_| !(kind == OutputKind::Classes && agrees));
        criteria
            .extend(floors.filter_map(|&(metric, floor, _)| {
                Some(Criterion { demand: Demand::Floor, metric, threshold: floor? })
            }));
    }
    criteria
}

/// The standard errors by which a figure must clear a threshold, to hold on fresh samples 19 times in 20.
///
/// Each look at the same samples is another chance to pass by luck, so the 1 in 20 is shared among the looks. The
/// formula follows the normal quantile of that share, and the last factor Student's allowance for few samples.
pub fn confidence(samples: usize, looks: usize) -> f64 {
    (1.645 + 0.45 * (looks.max(1) as f64).ln()) * (1.0 + 1.5 / (samples.max(2) - 1) as f64)
}

/// What one more sample would take off a figure in decibels, if it were one of the rare ones that ranges clip.
///
/// A few dozen samples seldom hold such a one, so their spread does not show it. On ten public networks, 32 samples
/// overstated the SQNR of 400 others by 1.1 dB on average, which is what this gives.
pub fn rare_sample_db(samples: usize) -> f64 {
    10.0 * ((samples as f64 + RARE_SAMPLE_NOISE) / (samples as f64 + 1.0)).log10()
}

/// How much worse fresh samples may be than those that were measured.
#[derive(Clone, Copy)]
pub struct Doubt {
    /// See [`confidence`].
    pub confidence: f64,
    /// See [`rare_sample_db`]. It is zero for a network that clips nothing.
    pub rare_sample_db: f64,
    /// The share of decisions that fresh samples are expected to flip, which few samples may not show.
    pub near_ties: f64,
}

impl Criterion {
    pub fn check(self, output: &str, kind: OutputKind, figure: Figure, doubt: Doubt) -> Check {
        let Doubt { confidence, rare_sample_db, near_ties } = doubt;
        let is_more_better = matches!(self.metric.unit(), Unit::Decibels | Unit::Share | Unit::Similarity);
        let allowance = confidence * figure.uncertainty * if is_more_better { -1.0 } else { 1.0 };
        let bound = match (self.demand, self.metric) {
            (Demand::Limit(_), Metric::Agreement) => (figure.value + allowance).min(1.0 - near_ties),
            // A few flips among few samples are often chance. The near ties are the finer measure.
            (Demand::Floor, Metric::Agreement) if kind == OutputKind::Classes => (figure.value - allowance).min(1.0),
            (_, Metric::Agreement) if kind == OutputKind::Classes => (figure.value - allowance).min(1.0 - near_ties),
            (Demand::Floor, _) | (Demand::Aim, Metric::Agreement) => figure.value,
            _ if self.metric.unit() == Unit::Decibels => figure.value + allowance - rare_sample_db,
            _ => figure.value + allowance,
        };
        let (loss, allowed) =
            if is_more_better { (1.0 - bound, 1.0 - self.threshold) } else { (bound, self.threshold) };
        let room = |exponent: f64| match loss <= allowed + 1e-9 {
            true => (exponent * 10.0 * (allowed / loss.max(1e-9)).log10()).clamp(0.0, 60.0),
            false => (exponent * 10.0 * (allowed / loss).log10()).clamp(-20.0, -0.01),
        };
        let margin_db = match self.metric.unit() {
            Unit::Decibels => bound - self.threshold,
            // Flips grow with the noise's amplitude, and the other losses with its power.
            Unit::Share | Unit::LostShare => room(2.0),
            _ => room(1.0),
        };
        Check { output: output.to_owned(), criterion: self, figure, bound, margin_db }
    }

    /// The noise that it allows, as a share of the signal's power or, for divergence, in nats.
    pub fn allowed_noise(self) -> Option<f64> {
        match self.metric.unit() {
            Unit::Decibels => Some(10f64.powf(-self.threshold / 10.0)),
            Unit::Similarity => Some(2.0 * (1.0 - self.threshold)),
            Unit::Divergence => Some(self.threshold),
            _ => None,
        }
    }
}

impl Check {
    /// The user's metric has no known uncertainty. Like other counts of flips, it is taken to fall with the noise's amplitude.
    pub fn of_metric_drop(drop: f64, allowed: f64) -> Self {
        let (demand, metric) = (Demand::Limit("max-metric-drop"), Metric::MetricDrop);
        let (criterion, room) = (Criterion { demand, metric, threshold: allowed }, 20.0 * (allowed / drop).log10());
        let margin_db = match () {
            () if drop <= 0.0 => 60.0,
            () if drop <= allowed => room,
            () => room.clamp(-20.0, -0.01),
        };
        let figure = Figure { metric, value: drop, uncertainty: 0.0 };
        Self { output: String::new(), criterion, figure, bound: drop, margin_db }
    }

    /// What was measured.
    pub fn subject(&self) -> String {
        match self.criterion.metric {
            Metric::MetricDrop => "the metric's drop".to_owned(),
            metric => format!("the {} of `{}`", metric.describe().1, self.output),
        }
    }

    /// Says how the criterion stands.
    pub fn standing(&self) -> String {
        let (show, verb) =
            (|value| self.criterion.metric.show(value), if self.is_missed() { "misses" } else { "meets" });
        let (value, bound) = (show(self.figure.value), show(self.bound));
        let doubt = if bound == value { String::new() } else { format!(" ({bound} on other samples, at worst)") };
        format!("{} is {value}{doubt}, which {verb} {}", self.subject(), self.demand())
    }

    pub fn is_missed(&self) -> bool {
        self.margin_db < 0.0
    }

    /// What is asked, without the figure.
    pub fn demand(&self) -> String {
        let Criterion { demand, metric, threshold } = self.criterion;
        match demand {
            Demand::Floor => format!("the floor of {}", metric.show(threshold)),
            Demand::Aim => format!("the aim of {}", metric.show(threshold)),
            Demand::Limit(key) => format!("{key} = {threshold}"),
        }
    }

    /// Says that the criterion is missed.
    pub fn message(&self) -> String {
        let (Self { output, figure, .. }, metric) = (self, self.criterion.metric);
        let (name, value, demand) = (metric.describe().1, metric.show(figure.value), self.demand());
        match self.criterion.demand {
            Demand::Floor => format!("the output `{output}` has collapsed: its {name} is {value}, against {demand}"),
            _ if metric == Metric::MetricDrop => self.standing(),
            _ if metric.show(self.bound) == value => {
                format!("the {name} of the output `{output}` is {value}, which misses {demand}")
            }
            _ => format!(
                "the {name} of the output `{output}` is {value} and may be {} on other samples, which misses {demand}",
                metric.show(self.bound)
            ),
        }
    }
}

impl Demand {
    /// The key that sets a limit.
    pub fn key(self) -> Option<&'static str> {
        if let Self::Limit(key) = self { Some(key) } else { None }
    }
}
