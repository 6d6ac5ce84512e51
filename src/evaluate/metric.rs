//! The measures of a quantized output against the float one, and estimates of them with their uncertainty.

use serde::{Deserialize, Serialize};

use crate::settings::OutputKind;

/// No ratio of two float32 powers means more than this.
pub const MOST_DECIBELS: f64 = 150.0;

/// One way to compare an output with the float network's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Metric {
    /// The power of the float output over that of the error, in decibels.
    Sqnr,
    /// The same about the mean, so that an offset is no signal: each row's mean for classes, or else each channel's.
    Centred,
    /// The same for the worst channel, without the few samples that are far larger than the rest.
    WorstChannel,
    /// The same after a sigmoid.
    AfterSigmoid,
    /// Cosine similarity: the mean over the rows of an embedding, or else that of the whole output.
    Cosine,
    /// The share of top classes, tokens or ids that are the float network's.
    Agreement,
    /// The float network's top-1 accuracy.
    FloatTop1,
    /// The quantized network's top-1 accuracy.
    Top1,
    /// The difference of those two.
    Top1Drop,
    /// Kullback-Leibler divergence per token, in nats.
    Kl,
    /// The float network's perplexity on its input.
    FloatPerplexity,
    /// The quantized network's perplexity on its input.
    Perplexity,
    /// How far the user's own metric falls below the float network's. It is of all outputs together.
    MetricDrop,
}

/// How a metric follows from the ratio of two sums over samples.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    /// Noise over signal, in decibels.
    Decibels,
    /// Hits over cases, of which more is better.
    Share,
    /// Losses over cases, of which fewer is better.
    LostShare,
    Similarity,
    Divergence,
    /// The exponential of the ratio.
    Perplexity,
}

/// A metric as measured on some samples.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figure {
    /// What was measured.
    pub metric: Metric,
    /// Always finite.
    pub value: f64,
    /// One standard error, in the value's unit: other samples of the same kind give a figure that is this far off.
    pub uncertainty: f64,
}

/// The quantized network against the float one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// How many samples were compared.
    pub samples: usize,
    /// Whether nothing was tuned on them. It is false only where evaluation samples are calibration samples too.
    pub held_out: bool,
    /// Where they came from.
    pub source: SampleSource,
    /// One entry for each output that was judged, in the network's order.
    pub outputs: Vec<OutputAccuracy>,
}

/// Where the samples that judge a network come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SampleSource {
    /// They were given as evaluation samples.
    Evaluation,
    /// They are calibration samples that were set aside.
    Calibration,
    /// Each calibration sample judged a network that was tuned on the others.
    CrossValidation,
}

/// One output against the float network's. The plain fields repeat the most used of its `figures`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputAccuracy {
    /// The output's name, or that of an inner tensor that is judged in its place.
    pub name: String,
    /// What it was judged as.
    pub kind: OutputKind,
    /// Whether the kind was inferred rather than set.
    pub inferred: bool,
    /// How many of the samples gave this output.
    pub samples: usize,
    /// Signal to quantization noise, in decibels, capped to stay finite.
    pub sqnr_db: f64,
    /// Cosine similarity.
    pub cosine: f64,
    /// The share of top classes, tokens or ids that are the float network's.
    pub agreement: Option<f64>,
    /// Top-1 accuracy of the float and the quantized network, if the samples have labels.
    pub top1: Option<[f64; 2]>,
    /// Channels that are under the floor, however good the whole output looks.
    pub lost_channels: usize,
    /// Every figure of its kind, each with its uncertainty.
    pub figures: Vec<Figure>,
    /// How far it is above the default aim for its kind, in decibels. The output with the least is the worst.
    pub margin_db: f64,
}

/// A ratio of two sums to which each sample adds a term, with what its standard error needs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ratio {
    samples: f64,
    pub numerator: f64,
    pub denominator: f64,
    /// Sums of the terms' squares and of their product.
    squares: [f64; 3],
}

/// A ratio of powers, kept finite.
pub fn decibels(signal: f64, noise: f64) -> f64 {
    match 10.0 * (signal / noise).log10() {
        _ if noise == 0.0 => MOST_DECIBELS,
        ratio if ratio.is_nan() => -MOST_DECIBELS,
        ratio => ratio.clamp(-MOST_DECIBELS, MOST_DECIBELS),
    }
}

impl Metric {
    /// Its key in a snapshot, its name in a sentence, and its unit.
    pub(crate) fn describe(self) -> (&'static str, &'static str, Unit) {
        match self {
            Self::Sqnr => ("sqnr", "SQNR", Unit::Decibels),
            Self::Centred => ("centred", "SQNR about the mean", Unit::Decibels),
            Self::WorstChannel => ("worst-channel", "worst channel", Unit::Decibels),
            Self::AfterSigmoid => ("after-sigmoid", "SQNR after a sigmoid", Unit::Decibels),
            Self::Cosine => ("cosine", "cosine", Unit::Similarity),
            Self::Agreement => ("agreement", "agreement", Unit::Share),
            Self::FloatTop1 => ("float-top1", "float top-1", Unit::Share),
            Self::Top1 => ("top1", "top-1", Unit::Share),
            Self::Top1Drop => ("top1-drop", "top-1 drop", Unit::LostShare),
            Self::Kl => ("kl", "KL divergence", Unit::Divergence),
            Self::FloatPerplexity => ("float-perplexity", "float perplexity", Unit::Perplexity),
            Self::Perplexity => ("perplexity", "perplexity", Unit::Perplexity),
            Self::MetricDrop => ("metric-drop", "metric's drop", Unit::Divergence),
        }
    }

    pub(crate) fn unit(self) -> Unit {
        self.describe().2
    }

    /// A value of this metric for a sentence.
    pub(crate) fn show(self, value: f64) -> String {
        match self.unit() {
            Unit::Decibels => format!("{value:.1} dB"),
            Unit::Share | Unit::LostShare => format!("{:.1}%", 100.0 * value),
            Unit::Similarity => format!("{value:.5}"),
            Unit::Divergence => format!("{value:.4}"),
            Unit::Perplexity => format!("{value:.2}"),
        }
    }
}

impl Ratio {
    pub fn of(numerator: f64, denominator: f64) -> Self {
        let squares = [numerator * numerator, denominator * denominator, numerator * denominator];
        Self { samples: 1.0, numerator, denominator, squares }
    }

    pub fn value(&self) -> f64 {
        if self.numerator == 0.0 { 0.0 } else { self.numerator / self.denominator }
    }

    /// By the delta method.
    fn standard_error(&self) -> f64 {
        let (ratio, [numerators, denominators, products]) = (self.value(), self.squares);
        let spread = (numerators - 2.0 * ratio * products + ratio * ratio * denominators).max(0.0);
        let error = (spread * self.samples / (self.samples - 1.0).max(1.0)).sqrt() / self.denominator;
        if error.is_finite() { error } else { 0.0 }
    }

    pub fn figure(&self, metric: Metric) -> Figure {
        let (ratio, error) = (self.value(), self.standard_error());
        let (value, uncertainty) = match metric.unit() {
            Unit::Decibels => (decibels(1.0, ratio), 10.0 / std::f64::consts::LN_10 * error / ratio),
            Unit::Perplexity => (ratio.exp(), ratio.exp() * error),
            _ => (ratio, error),
        };
        // Only a network that gives NaN or infinity has such a figure, and it must count as the worst possible.
        let worst = if matches!(metric.unit(), Unit::Divergence | Unit::Perplexity) { 1e9 } else { 0.0 };
        let or = |figure: f64, fallback| if figure.is_finite() { figure } else { fallback };
        Figure { metric, value: or(value, worst), uncertainty: or(uncertainty, 0.0) }
    }
}

impl std::ops::AddAssign for Ratio {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.numerator += other.numerator;
        self.denominator += other.denominator;
        self.squares.iter_mut().zip(other.squares).for_each(|(ours, theirs)| *ours += theirs);
    }
}

impl OutputAccuracy {
    /// The figure of one metric, if the output's kind has it.
    pub fn figure(&self, metric: Metric) -> Option<Figure> {
        self.figures.iter().copied().find(|figure| figure.metric == metric)
    }
}

impl Accuracy {
    pub(crate) fn worst_first(&self) -> Vec<&OutputAccuracy> {
        let mut outputs: Vec<_> = self.outputs.iter().collect();
        outputs.sort_by(|a, b| a.margin_db.total_cmp(&b.margin_db));
        outputs
    }
}
