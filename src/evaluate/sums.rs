//! Compares one output on one sample, in sums that add up over samples.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};

use super::criteria::CHANNEL_FLOOR_DB;
use super::kind::{Judged, sigmoid};
use super::labels::UnknownClass;
use super::metric::{Figure, Metric, Ratio, decibels};
use super::profile::{Profile, rows};
use crate::calibrate::Tokens;
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::settings::OutputKind;
use crate::tensor::Tensor;

/// Enough decisions to tell how many are close.
const MOST_DECISIONS: usize = 1 << 14;

#[derive(Clone, Default)]
pub struct Sums {
    pub samples: usize,
    ratios: BTreeMap<Metric, Ratio>,
    /// For each profile, each channel's noise over its signal. Huge samples are left out.
    channels: Vec<Vec<Ratio>>,
    /// Of the whole output: the product of the two sides, and the power of each.
    products: [f64; 3],
    decisions: Vec<Decision>,
    /// For each class, how often the float network chose it, and how often it was the label.
    pub classes: BTreeMap<usize, [f64; 2]>,
}

/// The float network's choice between its two top classes.
#[derive(Clone, Copy)]
struct Decision {
    lead: f32,
    /// How far quantization moved the lead.
    shift: f32,
}

/// The float and the quantized value of an output.
pub struct Pair<'a> {
    pub float: &'a Tensor,
    pub quantized: &'a Tensor,
    pub sample: &'a Sample,
    pub tokens: &'a Tokens,
}

/// The first of the largest scores.
fn top_class(scores: &[f32], except: Option<usize>) -> usize {
    let others = scores.iter().enumerate().filter(|(class, _)| Some(*class) != except);
    others.rev().max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(class, _)| class)
}

pub fn log_softmax(scores: &[f32]) -> Vec<f64> {
    let top = f64::from(scores[top_class(scores, None)]);
    let total = scores.iter().map(|&x| (f64::from(x) - top).exp()).sum::<f64>().ln();
    scores.iter().map(|&x| f64::from(x) - top - total).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The sum of squares about the mean.
pub fn spread(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let mean = values.clone().sum::<f64>() / values.clone().count().max(1) as f64;
    values.map(|x| (x - mean) * (x - mean)).sum()
}

impl Pair<'_> {
    /// Both sides' rows, and their width.
    fn rows(&self, profile: &Profile) -> (Vec<f32>, Vec<f32>, usize) {
        let (mut float, width) = rows(self.float, profile.axis, self.tokens);
        let mut quantized = rows(self.quantized, profile.axis, self.tokens).0;
        // A list may come out longer or shorter; what is missing counts as zero.
        quantized.resize(float.len(), 0.0);
        // Masked scores are infinite on both sides, and say nothing.
        for (float, quantized) in izip!(&mut float, &mut quantized).filter(|(float, _)| !float.is_finite()) {
            (*float, *quantized) = (0.0, 0.0);
        }
        (float, quantized, width)
    }
}

impl Sums {
    pub fn of(output: &Judged, pair: &Pair<'_>) -> Result<Self> {
        let (float, quantized, width) = pair.rows(&output.profiles[0]);
        let mut sums = Self::default();
        if float.is_empty() {
            return Ok(sums);
        }
        sums.samples = 1;
        sums.products = [dot(&float, &quantized), dot(&float, &float), dot(&quantized, &quantized)];
        let noise = izip!(&float, &quantized).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
        sums.set(Metric::Sqnr, noise, sums.products[1]);
        let both = || float.chunks_exact(width).zip(quantized.chunks_exact(width));
        let count = both().count() as f64;
        match output.kind {
            OutputKind::Classes => {
                sums.add_classes(both());
                sums.add_label(
                    output,
                    pair.sample,
                    both().next().filter(|_| count == 1.0 || pair.float.shape().len() == 2),
                )?;
            }
            OutputKind::Tokens => sums.add_tokens(both(), next_tokens(pair)),
            OutputKind::Embedding => {
                let cosine = |(a, b): (&[f32], &[f32])| {
                    if a == b { 1.0 } else { dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(1e-300) }
                };
                sums.set(Metric::Cosine, both().map(cosine).sum(), count);
            }
            OutputKind::Ids => {
                let [float, quantized] = [pair.float, pair.quantized].map(Tensor::to_i64);
                let equal = izip!(&float, &quantized).filter(|(a, b)| a == b).count();
                sums.set(Metric::Agreement, equal as f64, float.len().max(quantized.len()) as f64);
            }
            OutputKind::Values => {
                sums.add_channels(&output.profiles[0], &float, &quantized);
                for profile in &output.profiles[1..] {
                    let (float, quantized, _) = pair.rows(profile);
                    sums.add_channels(profile, &float, &quantized);
                }
            }
            OutputKind::Logits | OutputKind::Ignored => {}
        }
        if let Some(profile) = &output.after_sigmoid {
            let [float, quantized] = [&float, &quantized].map(|side| side.iter().map(|&x| sigmoid(x)).collect_vec());
            sums.ratios.insert(Metric::AfterSigmoid, by_channel(profile, &float, &quantized)[0]);
        }
        Ok(sums)
    }

    fn set(&mut self, metric: Metric, numerator: f64, denominator: f64) {
        self.ratios.insert(metric, Ratio::of(numerator, denominator));
    }

    fn add_classes<'a>(&mut self, rows: impl Iterator<Item = (&'a [f32], &'a [f32])>) {
        let (mut noise, mut signal, mut agreed, mut count) = (0.0, 0.0, 0.0, 0.0);
        for (float, quantized) in rows {
            noise += spread(izip!(float, quantized).map(|(&a, &b)| f64::from(a) - f64::from(b)));
            signal += spread(float.iter().copied().map(f64::from));
            let top = top_class(float, None);
            let second = top_class(float, Some(top));
            agreed += f64::from(top == top_class(quantized, None));
            count += 1.0;
            let lead = float[top] - float[second];
            self.decisions.push(Decision { lead, shift: (quantized[top] - quantized[second] - lead).abs() });
            self.classes.entry(top).or_default()[0] += 1.0;
        }
        self.set(Metric::Centred, noise, signal);
        self.set(Metric::Agreement, agreed, count);
    }

    fn add_label(&mut self, output: &Judged, sample: &Sample, row: Option<(&[f32], &[f32])>) -> Result<()> {
        let Some((label, (float, quantized))) = sample.label.zip(row).filter(|_| output.is_labelled) else {
            return Ok(());
        };
        let Some(label) = usize::try_from(label).ok().filter(|&label| label < float.len()) else {
            let (sample, output, classes) = (sample.name.clone(), output.name.clone(), float.len());
            return Err(Error::caused_by(UnknownClass { sample, label, output, classes })
                .with_help(format!("count labels from 0 to {}, in the order of the network's scores", classes - 1))
                .at_key("evaluation"));
        };
        let [float, quantized] = [float, quantized].map(|scores| f64::from(top_class(scores, None) == label));
        self.classes.entry(label).or_default()[1] += 1.0;
        self.set(Metric::FloatTop1, float, 1.0);
        self.set(Metric::Top1, quantized, 1.0);
        self.set(Metric::Top1Drop, float - quantized, 1.0);
        Ok(())
    }

    fn add_tokens<'a>(&mut self, rows: impl Iterator<Item = (&'a [f32], &'a [f32])>, next: Vec<Option<usize>>) {
        let (mut divergence, mut agreed, mut count, mut surprise, mut predicted) = (0.0, 0.0, 0.0, [0.0; 2], 0.0);
        for (row, (float, quantized)) in rows.enumerate() {
            let logs = [float, quantized].map(log_softmax);
            divergence += izip!(&logs[0], &logs[1]).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            agreed += f64::from(top_class(float, None) == top_class(quantized, None));
            count += 1.0;
            if let Some(token) = next.get(row).copied().flatten().filter(|&token| token < float.len()) {
                izip!(&mut surprise, &logs).for_each(|(sum, logs)| *sum -= logs[token]);
                predicted += 1.0;
            }
        }
        self.set(Metric::Kl, divergence, count);
        self.set(Metric::Agreement, agreed, count);
        if predicted > 0.0 {
            self.set(Metric::FloatPerplexity, surprise[0], predicted);
            self.set(Metric::Perplexity, surprise[1], predicted);
        }
    }

    fn add_channels(&mut self, profile: &Profile, float: &[f32], quantized: &[f32]) {
        let channels = by_channel(profile, float, quantized);
        if self.channels.is_empty() {
            // Each channel counts by its own spread, so that large ones do not hide the others.
            let weights = profile.channels.iter().map(|channel| (channel.variance + channel.credit).max(1e-60).recip());
            let weighted = |part: fn(&Ratio) -> f64| {
                izip!(&channels, weights.clone()).map(|(sums, weight)| part(sums) * weight).sum()
            };
            self.set(Metric::Centred, weighted(|sums| sums.numerator), weighted(|sums| sums.denominator));
        }
        let typical = match () {
            () if profile.is_huge(float) => Vec::new(),
            () if profile.has_spreads() => channels,
            () => vec![Ratio::of(
                channels.iter().map(|sums| sums.numerator).sum(),
                channels.iter().map(|sums| sums.denominator).sum(),
            )],
        };
        self.channels.push(typical);
    }

    pub fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        other.ratios.into_iter().for_each(|(metric, ratio)| *self.ratios.entry(metric).or_default() += ratio);
        self.channels.resize(self.channels.len().max(other.channels.len()), Vec::new());
        for (ours, theirs) in self.channels.iter_mut().zip(other.channels) {
            ours.resize(ours.len().max(theirs.len()), Ratio::default());
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours += theirs);
        }
        izip!(&mut self.products, other.products).for_each(|(ours, theirs)| *ours += theirs);
        self.decisions.extend(other.decisions.into_iter().take(MOST_DECISIONS.saturating_sub(self.decisions.len())));
        for (class, counts) in other.classes {
            izip!(self.classes.entry(class).or_default(), counts).for_each(|(ours, theirs)| *ours += theirs);
        }
    }

    /// Makes the steps of a sequence count as one sample, since their errors go together.
    pub fn pool(&mut self) {
        self.samples = self.samples.min(1);
        let ratios = self.ratios.values_mut().chain(self.channels.iter_mut().flatten());
        ratios.for_each(|ratio| *ratio = Ratio::of(ratio.numerator, ratio.denominator));
    }

    /// Whether quantization left the output exactly as it was.
    pub fn is_exact(&self) -> bool {
        self.ratios.get(&Metric::Sqnr).is_none_or(|sums| sums.numerator == 0.0)
    }

    pub fn figures(&self) -> Vec<Figure> {
        let mut ratios = self.ratios.clone();
        let worst = self.channels.iter().flatten().max_by(|a, b| a.value().abs().total_cmp(&b.value().abs()));
        ratios.extend(worst.map(|worst| (Metric::WorstChannel, *worst)));
        let [product, float, quantized] = self.products;
        ratios.entry(Metric::Cosine).or_insert(if self.is_exact() {
            Ratio::of(1.0, 1.0)
        } else {
            Ratio::of(product, (float * quantized).sqrt())
        });
        ratios.iter().map(|(&metric, ratio)| ratio.figure(metric)).collect()
    }

    pub fn lost_channels(&self) -> usize {
        let lost = |channels: &Vec<Ratio>| {
            channels.iter().filter(|sums| decibels(1.0, sums.value()) < CHANNEL_FLOOR_DB).count()
        };
        self.channels.iter().map(lost).max().unwrap_or(0)
    }

    /// The share of decisions that noise of the measured size would flip on other samples.
    ///
    /// The closest quarter of the decisions gives the density of leads near zero. Half of the shifts go against the lead.
    pub fn near_ties(&self) -> f64 {
        let sorted = self.decisions.iter().sorted_by(|a, b| a.lead.total_cmp(&b.lead)).collect_vec();
        let close = &sorted[..sorted.len().div_ceil(4)];
        let Some(widest) = close.last().map(|decision| f64::from(decision.lead)).filter(|&lead| lead > 0.0) else {
            return 0.0;
        };
        let shifts: f64 = close.iter().map(|decision| f64::from(decision.shift)).sum();
        (shifts / 2.0 / widest / sorted.len() as f64).min(1.0)
    }
}

/// Each channel's noise over its signal about the profile's mean.
fn by_channel(profile: &Profile, float: &[f32], quantized: &[f32]) -> Vec<Ratio> {
    let width = profile.channels.len();
    let mut sums = vec![[0.0; 2]; width];
    for (float, quantized) in float.chunks_exact(width).zip(quantized.chunks_exact(width)) {
        for (&float, &quantized, channel, [noise, signal]) in izip!(float, quantized, &profile.channels, &mut sums) {
            *noise += (f64::from(float) - f64::from(quantized)).powi(2);
            *signal += (f64::from(float) - channel.mean).powi(2) + channel.credit;
        }
    }
    sums.into_iter().map(|[noise, signal]| Ratio::of(noise, signal)).collect()
}

/// For each real row of an output of tokens, the token that follows it: a real one of the input, or a step's label.
fn next_tokens(pair: &Pair<'_>) -> Vec<Option<usize>> {
    let leading = &pair.float.shape()[..pair.float.shape().len().saturating_sub(1)];
    let candidates = pair.sample.inputs.iter().filter(|input| !input.dtype().is_float() && input.shape() == leading);
    // Masks and positions have the same shape as ids, and smaller values.
    let Some(ids) = candidates.map(Tensor::to_i64).max_by_key(|ids| ids.iter().max().copied()) else {
        return Vec::new();
    };
    let (real, length) = (pair.tokens.rows(pair.float.shape()), leading.last().copied().unwrap_or(1));
    let is_real = |at: usize| real.is_none_or(|real| real[at]);
    let following = |at: usize| match at + 1 {
        next if next.is_multiple_of(length) => pair.sample.label,
        next => is_real(next).then_some(ids[next]),
    };
    let next = |at: usize| usize::try_from(following(at)?).ok();
    (0..ids.len()).filter(|&at| is_real(at)).map(next).collect()
}
