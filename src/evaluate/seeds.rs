//! Random gradients at an output that weigh an error as the output's kind does.
//!
//! For a small error `e`, the mean of `(seed . e)^2` is the share of the allowed noise that `e` takes up.

use itertools::{Itertools, izip};

use super::criteria;
use super::kind::{Judged, sigmoid};
use super::metric::Metric;
use super::profile::Profile;
use super::sums::{log_softmax, spread};
use crate::calibrate::Tokens;
use crate::settings::OutputKind;
use crate::tensor::{ChannelAxis, Tensor};

/// Scores that decide ids are held to this, which flips about one decision in fifty even where classes lie close.
const IDS_NOISE: f64 = 1e-3;

impl Judged {
    /// The noise that the tightest of its aims and limits allows.
    fn allowed_noise(&self) -> f64 {
        let limits = criteria::of_limits(&self.limits)
            .filter(|limit| (limit.metric == Metric::Kl) == (self.kind == OutputKind::Tokens));
        let allowed = criteria::aims(self.kind).chain(limits).filter_map(|criterion| criterion.allowed_noise());
        allowed.fold(if self.decides_ids { IDS_NOISE } else { 1.0 }, f64::min).max(1e-12)
    }

    /// In the output's own element order. `None` for an output without a gradient.
    pub fn seed(&self, output: &Tensor, tokens: &Tokens, random: &mut fastrand::Rng) -> Option<Vec<f32>> {
        if matches!(self.kind, OutputKind::Ids | OutputKind::Ignored) || output.count() == 0 {
            return None;
        }
        let (values, shape, profile) = (output.to_f32(), output.shape(), &self.profiles[0]);
        let (width, run) = profile.axis.map_or((1, 1), |axis| {
            (axis.size(shape), shape[(axis.position(shape.len()) + 1).min(shape.len())..].iter().product())
        });
        let real = tokens.rows(shape).filter(|_| profile.axis == Some(ChannelAxis::Last));
        let rows = (0..values.len() / width).filter(|&row| real.is_none_or(|real| real[row])).collect_vec();
        let budget = rows.len() as f64 * self.allowed_noise();
        let mut seed = vec![0.0; values.len()];
        for row in rows {
            let positions = (0..width).map(|channel| (row / run * width + channel) * run + row % run);
            let row = positions.clone().map(|at| values[at]).map(|x| if x.is_finite() { x } else { 0.0 }).collect_vec();
            for (at, gradient) in positions.zip(self.seed_row(profile, &row, random)) {
                seed[at] = Some((gradient / budget.sqrt()) as f32).filter(|x| x.is_finite()).unwrap_or(0.0);
            }
        }
        Some(seed)
    }

    fn seed_row(&self, profile: &Profile, row: &[f32], random: &mut fastrand::Rng) -> Vec<f64> {
        let mut sign = || if random.bool() { 1.0 } else { -1.0 };
        let (signs, width) = (row.iter().map(|_| sign()).collect_vec(), row.len() as f64);
        let mut seed = match self.kind {
            OutputKind::Classes => {
                let mean = signs.iter().sum::<f64>() / width;
                let offsets = spread(profile.channels.iter().map(|channel| channel.mean));
                let signal = offsets + profile.channels.iter().map(|channel| channel.variance).sum::<f64>();
                signs.iter().map(|sign| (sign - mean) / signal.sqrt()).collect()
            }
            // To second order, divergence is half the variance of the error under the float distribution.
            OutputKind::Tokens => {
                let shares = log_softmax(row).into_iter().map(f64::exp).collect_vec();
                let mean: f64 = izip!(&shares, &signs).map(|(share, sign)| share.sqrt() * sign).sum();
                izip!(shares, signs).map(|(share, sign)| (share.sqrt() * sign - share * mean) / 2f64.sqrt()).collect()
            }
            OutputKind::Embedding => {
                let length = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
                signs.iter().map(|sign| sign / length).collect()
            }
            OutputKind::Values => {
                let deviations =
                    profile.channels.iter().map(|channel| (width * (channel.variance + channel.credit)).sqrt());
                izip!(signs, deviations).map(|(sign, deviation)| sign / deviation).collect()
            }
            _ => vec![0.0; row.len()],
        };
        if let Some(channel) = self.after_sigmoid.as_ref().map(|profile| profile.channels[0]) {
            let deviation = (width * (channel.variance + channel.credit)).sqrt();
            for (gradient, probability) in seed.iter_mut().zip(row.iter().map(|&x| f64::from(sigmoid(x)))) {
                *gradient += sign() * probability * (1.0 - probability) / deviation;
            }
        }
        seed
    }
}
