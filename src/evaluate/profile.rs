//! What the float network's outputs are like: where their channels lie, and each channel's mean and spread.

use itertools::{Itertools, izip};

use crate::calibrate::{Tokens, channel_rows};
use crate::tensor::{ChannelAxis, Tensor, View};

/// A sample with this many times the median sample's power is judged apart from the others.
const HUGE_POWER: f64 = 25.0;
/// With fewer values, a single channel's spread is mostly chance.
const LEAST_ROWS: f64 = 16.0;
/// A probability that never gets this far decides nothing, so its tiny variations are no signal to keep.
const DORMANT_PROBABILITY: f32 = 0.25;
const DORMANT_VARIANCE: f64 = 1e-3;

/// What the graph says of an output.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// It comes straight from a clamp such as Relu.
    pub is_rectified: bool,
    /// Some of its channels come from a sigmoid or a softmax.
    pub has_probabilities: bool,
}

/// One output, with its channels along one axis.
#[derive(Clone)]
pub struct Profile {
    /// `None` for one channel.
    pub axis: Option<ChannelAxis>,
    pub channels: Vec<Channel>,
    /// The values of each channel that were seen.
    rows: f64,
    /// The median sample's mean square about the channels' means.
    typical_power: f64,
    pub min: f32,
    pub max: f32,
}

#[derive(Clone, Copy)]
pub struct Channel {
    pub mean: f64,
    pub variance: f64,
    /// What a channel that hardly varies is credited with, so that any noise at all does not condemn it.
    pub credit: f64,
}

/// An output's values without padding, with the channels innermost.
pub fn rows(output: &Tensor, axis: Option<ChannelAxis>, tokens: &Tokens) -> (Vec<f32>, usize) {
    let data = output.to_f32();
    if data.is_empty() {
        return (Vec::new(), 1);
    }
    let (rows, channels) =
        channel_rows(View { shape: output.shape(), channels_last: false, offset: 0, data: &data }, axis, tokens);
    (rows.into_owned(), channels)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let sorted = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    sorted.get(sorted.len() / 2).copied()
}

impl Profile {
    /// `samples` has each sample's rows, all with the same number of channels.
    pub fn new(samples: &[Vec<f32>], axis: Option<ChannelAxis>, width: usize, traits: Traits) -> Self {
        let samples = samples.iter().map(Vec::as_slice).filter(|rows| !rows.is_empty()).collect_vec();
        let finite = samples.iter().flat_map(|rows| rows.iter().copied()).filter(|x| x.is_finite());
        let (min, max) = finite.fold((0f32, 0f32), |(min, max), x| (min.min(x), max.max(x)));
        // Medians find the huge samples, which would otherwise set the means.
        let means = samples.iter().map(|rows| Moments::of(&[rows], width).means()).collect_vec();
        let centre = |channel: usize| median(means.iter().map(|means| means[channel])).unwrap_or_default();
        let channels =
            (0..width).map(|channel| Channel { mean: centre(channel), variance: 0.0, credit: 0.0 }).collect();
        let mut profile = Self { axis, channels, rows: 0.0, typical_power: 0.0, min, max };
        profile.typical_power = median(samples.iter().map(|rows| profile.power(rows))).unwrap_or_default();
        let moments = Moments::of(&samples.iter().copied().filter(|rows| !profile.is_huge(rows)).collect_vec(), width);
        profile.rows = moments.rows;
        for (channel, mean, squares) in izip!(&mut profile.channels, moments.means(), &moments.squares) {
            // One value has no spread about its own mean.
            channel.mean = if moments.rows > 1.0 { mean } else { 0.0 };
            channel.variance = (squares / moments.rows.max(1.0) - channel.mean * channel.mean).max(0.0);
        }
        profile.credit_dormant(&moments, traits);
        profile
    }

    fn credit_dormant(&mut self, moments: &Moments, traits: Traits) {
        let is_constant = |channel: &Channel| channel.variance <= 1e-12 * channel.mean * channel.mean;
        let live = median(self.channels.iter().filter(|channel| !is_constant(channel)).map(|channel| channel.variance));
        let is_scarce = !self.has_spreads();
        for (channel, &zeros, &(min, max)) in izip!(&mut self.channels, &moments.zeros, &moments.extents) {
            let least = match () {
                () if is_constant(channel) || is_scarce => live.unwrap_or(channel.mean * channel.mean),
                () if traits.has_probabilities && min >= 0.0 && max < DORMANT_PROBABILITY => DORMANT_VARIANCE,
                () if traits.is_rectified && 2.0 * zeros > moments.rows => live.unwrap_or_default(),
                () => 0.0,
            };
            channel.credit = (least - channel.variance).max(0.0);
        }
    }

    /// Whether enough values were seen to judge each channel by its own spread.
    pub fn has_spreads(&self) -> bool {
        self.rows >= LEAST_ROWS
    }

    /// The mean square about the channels' means.
    fn power(&self, rows: &[f32]) -> f64 {
        let deviations = rows.iter().zip(self.channels.iter().cycle()).map(|(&x, channel)| f64::from(x) - channel.mean);
        deviations.filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>() / rows.len().max(1) as f64
    }

    /// Among probabilities, the few large ones are the ones that count.
    pub fn is_huge(&self, rows: &[f32]) -> bool {
        let are_probabilities = self.min >= 0.0 && self.max <= 1.0;
        !are_probabilities && self.typical_power > 0.0 && self.power(rows) > HUGE_POWER * self.typical_power
    }

    /// Scores of classes vary alike, and no offsets outweigh that. Regression values mostly have units of their own.
    pub fn could_be_classes(&self) -> bool {
        let variances = self.channels.iter().map(|channel| channel.variance);
        let (least, most) = variances.clone().minmax().into_option().unwrap_or_default();
        let centre = self.channels.iter().map(|channel| channel.mean).sum::<f64>() / self.channels.len() as f64;
        let offsets: f64 = self.channels.iter().map(|channel| (channel.mean - centre).powi(2)).sum();
        !self.has_spreads() || most < 400.0 * least && offsets < 4.0 * variances.sum::<f64>()
    }

    /// Scores for a sigmoid often lie far below zero, while all that counts happens near it.
    pub fn could_be_logits(&self) -> bool {
        self.max > 0.0 && self.min < -(3.0 * self.max).max(12.0)
    }
}

/// Sums over rows, for each channel.
struct Moments {
    rows: f64,
    sums: Vec<f64>,
    squares: Vec<f64>,
    zeros: Vec<f64>,
    extents: Vec<(f32, f32)>,
}

impl Moments {
    fn of(samples: &[&[f32]], width: usize) -> Self {
        let zeros = vec![0.0; width];
        let mut all =
            Self { rows: 0.0, sums: zeros.clone(), squares: zeros.clone(), zeros, extents: vec![(0.0, 0.0); width] };
        for row in samples.iter().flat_map(|rows| rows.chunks_exact(width)) {
            all.rows += 1.0;
            for (&x, sum, squares, zeros, extent) in
                izip!(row, &mut all.sums, &mut all.squares, &mut all.zeros, &mut all.extents)
            {
                let x = if x.is_finite() { x } else { 0.0 };
                *sum += f64::from(x);
                *squares += f64::from(x).powi(2);
                *zeros += f64::from(x == 0.0);
                *extent = (extent.0.min(x), extent.1.max(x));
            }
        }
        all
    }

    fn means(&self) -> Vec<f64> {
        self.sums.iter().map(|sum| sum / self.rows.max(1.0)).collect()
    }
}
