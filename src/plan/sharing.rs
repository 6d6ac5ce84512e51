//! Gives layers that read the same weights one form, so that their codes are equal and are stored once.

use itertools::Itertools;

use super::WeightForm;
use crate::ir::{Linear, Network, ValueId};
use crate::settings::Granularity;

/// The weights behind a layer, and the axis of those along which its rows run. Layers with the same key can share.
pub(super) fn key(network: &Network, weight: ValueId, linear: &Linear) -> (ValueId, usize) {
    let original = network.original(weight);
    (original, if original == weight { linear.axes[0] } else { 1 - linear.axes[0] })
}

/// The form that serves each of the layers: the most bits, and the coarsest scales.
pub(super) fn common_form(forms: &[WeightForm]) -> WeightForm {
    let has = |granularity| forms.iter().any(|form| form.granularity == granularity);
    let bits = forms.iter().map(|form| form.bits).fold(0, u8::max);
    let granularity = match () {
        () if has(Granularity::Tensor) => Granularity::Tensor,
        () if has(Granularity::Channel) || !forms.iter().map(|form| form.block_size).all_equal() => {
            Granularity::Channel
        }
        () => Granularity::Block,
    };
    WeightForm {
        bits,
        granularity,
        zero_points: granularity == Granularity::Block && forms[0].zero_points,
        saturates: forms.iter().any(|form| form.saturates),
        ..forms[0]
    }
}
