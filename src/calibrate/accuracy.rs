//! A simulated network's outputs against the float network's.

use std::collections::BTreeMap;

use itertools::izip;

use super::tensor_errors::Draw;
use super::{SampleRun, TensorError, Tokens, Watch, observe};
use crate::error::{Error, Result};
use crate::exec::Program;
use crate::ir::{Network, ValueId};
use crate::record::OutputAccuracy;
use crate::sample::Sample;
use crate::tensor::Tensor;

/// The samples on which tensors inside the network are compared too.
const WATCHED_SAMPLES: usize = 8;
/// No ratio of two float32 powers means more than this.
const MOST_DECIBELS: f64 = 150.0;
/// Axes longer than this are positions or a vocabulary rather than channels.
const MOST_CHANNELS: usize = 8192;

/// The networks to compare.
pub struct Contest<'a> {
    /// The user's network, and its program.
    pub network: &'a Network,
    pub reference: &'a Program,
    /// The float network whose inner tensors match the simulation's, where channel scaling made them differ.
    pub rescaled: Option<&'a Program>,
    pub simulation: &'a Program,
    pub watches: &'a [Watch],
}

#[derive(Default)]
pub struct Comparison {
    pub samples: usize,
    outputs: BTreeMap<ValueId, Sums>,
    /// One for each watch.
    pub tensors: Vec<TensorError>,
}

#[derive(Clone, Default)]
struct Sums {
    signal: f64,
    noise: f64,
    product: f64,
    power: f64,
    peak: f32,
    /// Rows of scores, and those with the same top class.
    ranked: [usize; 2],
    /// Labelled samples, and those that the float and the quantized network got right.
    labelled: [usize; 3],
    /// Element count, signal and noise of each channel, by axis and its size.
    channels: BTreeMap<(usize, usize), Vec<[f64; 3]>>,
}

/// A ratio of powers, kept finite.
pub fn decibels(signal: f64, noise: f64) -> f64 {
    match 10.0 * (signal / noise).log10() {
        _ if noise == 0.0 => MOST_DECIBELS,
        ratio if ratio.is_nan() => -MOST_DECIBELS,
        ratio => ratio.clamp(-MOST_DECIBELS, MOST_DECIBELS),
    }
}

pub(super) fn refuse_non_finite(
    network: &Network,
    program: &Program,
    sample: &Sample,
    outputs: &[Tensor],
) -> Result<()> {
    let is_bad = |output: &Tensor| output.dtype().is_float() && !output.to_f32().iter().all(|x| x.is_finite());
    let Some((&value, _)) = program.outputs(sample.graph).iter().zip(outputs).find(|(_, output)| is_bad(output)) else {
        return Ok(());
    };
    let (output, sample) = (&network[value].name, &sample.name);
    Err(Error::new(format!("the float network's output `{output}` holds NaN or infinity on the sample {sample}"))
        .with_help("check the sample's preprocessing, or leave the sample out"))
}

impl Contest<'_> {
    pub fn compare(&self, pass: &SampleRun<'_>) -> Result<Comparison> {
        let mut total = Comparison { tensors: vec![TensorError::default(); self.watches.len()], ..Default::default() };
        // Groups would run a little faster, but hold the draws of all their samples at once.
        pass.run(1, |first, samples| self.compare_group(first, samples), |one| total.merge(one))?;
        Ok(total)
    }

    fn compare_group(&self, first: usize, samples: &[Sample]) -> Result<Vec<Comparison>> {
        let watched =
            if self.watches.is_empty() { 0 } else { WATCHED_SAMPLES.saturating_sub(first).min(samples.len()) };
        let draws = |watched: usize| -> Vec<_> {
            let watches = |position| if position < watched { self.watches } else { &[] };
            samples
                .iter()
                .enumerate()
                .map(|(at, sample)| Draw::new(watches(at), Tokens::of(self.network, sample)))
                .collect()
        };
        let (mut floats, mut simulated) = (draws(watched), draws(watched));
        let expected = match self.rescaled {
            Some(rescaled) if watched > 0 => {
                observe(rescaled, &samples[..watched], &mut floats[..watched])?;
                observe(self.reference, samples, &mut draws(0))?
            }
            _ => observe(self.reference, samples, &mut floats)?,
        };
        let actual = observe(self.simulation, samples, &mut simulated)?;
        let mut comparisons = Vec::new();
        for (position, (sample, expected, actual)) in izip!(samples, expected, actual).enumerate() {
            refuse_non_finite(self.network, self.reference, sample, &expected)?;
            let tokens = Tokens::of(self.network, sample);
            let outputs = izip!(self.reference.outputs(sample.graph), &expected, &actual)
                .filter(|(_, expected, _)| expected.dtype().bits().is_some())
                .map(|(&output, expected, actual)| (output, Sums::of(expected, actual, sample.label, &tokens)));
            let tensors = (position < watched).then(|| floats[position].errors(&simulated[position], self.watches));
            comparisons.push(Comparison {
                samples: 1,
                outputs: outputs.collect(),
                tensors: tensors.unwrap_or_default(),
            });
        }
        Ok(comparisons)
    }
}

impl Comparison {
    fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.tensors.iter_mut().zip(other.tensors).for_each(|(ours, theirs)| *ours += theirs);
        other.outputs.into_iter().for_each(|(output, sums)| self.outputs.entry(output).or_default().merge(sums));
    }

    /// The outputs in the network's order. Integer ones count only where there is no other.
    pub fn outputs(&self, network: &Network) -> Vec<OutputAccuracy> {
        let is_float = |output: ValueId| network[output].dtype.is_none_or(|dtype| dtype.is_float());
        let any_float = self.outputs.keys().any(|&output| is_float(output));
        let mut outputs: Vec<_> = self.outputs.iter().filter(|(output, _)| is_float(**output) || !any_float).collect();
        outputs.sort_by_key(|(output, _)| {
            network.main().outputs.iter().position(|id| id == *output).unwrap_or(usize::MAX)
        });
        outputs.into_iter().map(|(&output, sums)| sums.accuracy(&network[output].name)).collect()
    }
}

fn top_class(scores: &[f32]) -> usize {
    scores.iter().enumerate().rev().max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(class, _)| class)
}

impl Sums {
    fn of(expected: &Tensor, actual: &Tensor, label: Option<i64>, tokens: &Tokens) -> Self {
        let (shape, floats, mut actuals) = (expected.shape(), expected.to_f32(), actual.to_f32());
        // A list of detections may come out longer or shorter; what is missing counts as zero.
        if actuals.len() != floats.len() {
            actuals.to_mut().resize(floats.len(), 0.0);
        }
        let mut sums = Self::default();
        let width = shape.last().copied().unwrap_or(1).max(1);
        let real = tokens.rows(shape);
        let second = shape
            .get(1)
            .copied()
            .filter(|&size| shape.len() > 2 && real.is_none() && (1..=MOST_CHANNELS).contains(&size));
        let mut by_second = vec![[0.0; 3]; second.unwrap_or(0)];
        let mut by_last = vec![[0.0; 3]; if width <= MOST_CHANNELS { width } else { 0 }];
        let rows_per_second = shape.iter().skip(2).product::<usize>() / width;
        for (row, (floats, actuals)) in floats.chunks_exact(width).zip(actuals.chunks_exact(width)).enumerate() {
            if real.is_some_and(|real| !real[row]) {
                continue;
            }
            let (mut signal, mut noise) = (0.0, 0.0);
            for (column, (&float, &actual)) in floats.iter().zip(actuals).enumerate() {
                sums.peak = sums.peak.max(float.abs());
                let (float, actual) = (f64::from(float), f64::from(actual));
                // A feature that seldom fires is not a small one, so its zeros do not count.
                let squares = [f64::from(float != 0.0), float * float, (float - actual) * (float - actual)];
                (signal, noise) = (signal + squares[1], noise + squares[2]);
                sums.product += float * actual;
                sums.power += actual * actual;
                by_last.get_mut(column).into_iter().for_each(|channel| add(channel, squares));
            }
            if let Some(size) = second {
                add(&mut by_second[row / rows_per_second % size], [width as f64, signal, noise]);
            }
            (sums.signal, sums.noise) = (sums.signal + signal, sums.noise + noise);
        }
        sums.channels.extend([((1, by_second.len()), by_second), ((usize::MAX, by_last.len()), by_last)]);

        let classes = if shape.len() == 1 { floats.len() } else { shape.iter().skip(1).product() };
        // One score for each position, as detectors write it, is no row of classes.
        let is_per_position = matches!(shape, [_, _, 1]);
        if classes > 1
            && !is_per_position
            && shape.iter().skip(1).filter(|&&size| size > 1).count() <= 1
            && expected.dtype().is_float()
        {
            for (floats, actuals) in floats.chunks_exact(classes).zip(actuals.chunks_exact(classes)) {
                let tops = [top_class(floats), top_class(actuals)];
                add(&mut sums.ranked, [1, usize::from(tops[0] == tops[1])]);
                if let Some(label) = label.filter(|_| expected.count() == classes) {
                    let [float, actual] = tops.map(|top| usize::from(top as i64 == label));
                    add(&mut sums.labelled, [1, float, actual]);
                }
            }
        }
        sums
    }

    fn merge(&mut self, other: Self) {
        self.signal += other.signal;
        self.noise += other.noise;
        self.product += other.product;
        self.power += other.power;
        self.peak = self.peak.max(other.peak);
        add(&mut self.ranked, other.ranked);
        add(&mut self.labelled, other.labelled);
        for (axis, theirs) in other.channels {
            let ours = self.channels.entry(axis).or_insert_with(|| vec![[0.0; 3]; theirs.len()]);
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| add(ours, theirs));
        }
    }

    /// Channels that are drowned because much larger ones set the scale, as a detector's boxes drown its
    /// scores. A stray few, such as features that seldom fire, do not count, nor do small probabilities.
    fn lost_channels(&self) -> usize {
        let of_axis = |channels: &Vec<[f64; 3]>| {
            let live: Vec<_> = channels.iter().filter(|[count, signal, _]| *count >= 4.0 && *signal > 0.0).collect();
            let mean = live.iter().map(|[count, signal, _]| signal / count).sum::<f64>() / live.len() as f64;
            let lost =
                live.iter().filter(|[count, signal, noise]| signal / count < mean / 100.0 && 4.0 * noise > *signal);
            Some(lost.count()).filter(|lost| lost * 7 >= live.len())
        };
        self.channels.values().filter(|_| self.peak > 1.0).filter_map(of_axis).max().unwrap_or(0)
    }

    fn accuracy(&self, name: &str) -> OutputAccuracy {
        let share = |part: usize, whole: usize| part as f64 / whole as f64;
        let ([rows, agreed], [labelled, float, actual]) = (self.ranked, self.labelled);
        let cosine = self.product / (self.signal * self.power).sqrt();
        OutputAccuracy {
            name: name.to_owned(),
            sqnr_db: decibels(self.signal, self.noise),
            cosine: if cosine.is_finite() { cosine } else { f64::from(self.noise == 0.0) },
            agreement: (rows > 0).then(|| share(agreed, rows)),
            top1: (labelled > 0).then(|| [share(float, labelled), share(actual, labelled)]),
            lost_channels: self.lost_channels(),
        }
    }
}

fn add<T: std::ops::AddAssign, const N: usize>(sums: &mut [T; N], terms: [T; N]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
