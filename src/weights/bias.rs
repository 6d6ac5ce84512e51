//! Bias correction: what to add to each channel so that its mean is the float network's.

use rayon::prelude::*;

use super::{Both, LayerFit, Method};
use crate::error::Result;
use crate::ir::Linear;
use crate::plan::weights::{Matrix, lane_sum};

/// How much of the error from earlier layers is made up for. A few samples give only an estimate of it.
const INHERITED_SHARE: f32 = 0.7;

/// One channel's mean product, without its bias.
#[derive(Clone, Copy)]
struct Means {
    /// In the float network.
    float: f32,
    /// Of the float weights on the quantized network's input.
    inherited: f32,
    quantized: f32,
}

pub struct BiasCorrection;

impl Method for BiasCorrection {
    fn needs_patches(&self) -> bool {
        false
    }

    fn improve(&self, fit: &mut LayerFit<'_>) -> Result<()> {
        if fit.is_centred {
            let linear = &fit.layer.linear;
            let (floats, restored) =
                (Matrix::stored(linear, fit.float_weights), fit.weights.restored(linear, &fit.layer.grid()));
            let mut corrected = shifts(linear, &floats, &restored, &fit.input.mean, fit.refitted.is_some());
            corrected.iter_mut().zip(fit.float_bias.iter().flatten()).for_each(|(shift, bias)| *shift += bias);
            fit.weights.bias = Some(corrected);
        }
        Ok(())
    }
}

/// `restored` has the weights that the codes stand for.
fn shifts(
    linear: &Linear,
    floats: &Matrix<'_>,
    restored: &[f32],
    mean_patch: &Both<Vec<f32>>,
    refitted: bool,
) -> Vec<f32> {
    let (columns, rows_per_group) = (linear.columns(), linear.rows() / linear.groups());
    let of_row = |(row, floats): (usize, &[f32])| {
        let mean = |patch: &[f32], weights: &[f32]| {
            lane_sum(weights, &patch[row / rows_per_group * columns..][..columns], |w, x| w * x)
        };
        let quantized = mean(&mean_patch.quantized, &restored[row * columns..][..columns]);
        // Refitted weights have already made up for part of what they inherit.
        Means {
            float: mean(&mean_patch.float, floats),
            inherited: if refitted { quantized } else { mean(&mean_patch.quantized, floats) },
            quantized,
        }
    };
    let of_strip =
        |(first, strip): (usize, Vec<f32>)| (first..).zip(strip.chunks_exact(columns)).map(of_row).collect::<Vec<_>>();
    let means: Vec<_> = floats.strips().flat_map_iter(of_strip).collect();
    from_means(&means, if refitted { 1.0 } else { INHERITED_SHARE })
}

/// The part of the inherited error that is a common gain is left alone. A channel that seldom fires has a
/// negative mean, so a shift that undid a gain there would add to it where the channel does fire, and the
/// next layer would inherit more.
fn from_means(means: &[Means], inherited_share: f32) -> Vec<f32> {
    let sum = |term: fn(&Means) -> f32| {
        means.iter().map(|means| f64::from(means.float) * f64::from(term(means))).sum::<f64>()
    };
    let gain = (sum(|means| means.inherited) / sum(|means| means.float).max(f64::MIN_POSITIVE)) as f32;
    let shift =
        |means: &Means| means.inherited - means.quantized + inherited_share * (gain * means.float - means.inherited);
    means.iter().map(shift).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shifts_of(float: [f32; 2], inherited: [f32; 2], quantized: [f32; 2]) -> Vec<f32> {
        let of_channel = |at: usize| Means { float: float[at], inherited: inherited[at], quantized: quantized[at] };
        from_means(&[0, 1].map(of_channel), 1.0)
    }

    #[test]
    fn rounding_and_offsets_are_corrected_and_a_gain_is_not() {
        assert_eq!(shifts_of([-4.0, -4.0], [-4.0, -4.0], [-4.5, -4.25]), [0.5, 0.25]);
        assert_eq!(shifts_of([-4.0, -4.0], [-3.5, -4.5], [-3.5, -4.5]), [-0.5, 0.5]);
        assert_eq!(shifts_of([-4.0, -2.0], [-5.0, -2.5], [-5.0, -2.5]), [0.0, 0.0]);
        assert_eq!(shifts_of([0.0, 0.0], [1.0, 0.0], [1.0, 0.0]), [-1.0, 0.0]);
    }
}
