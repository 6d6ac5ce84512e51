//! How much an error in each tensor and channel matters to the network's outputs.
//!
//! A backward pass from random seeds gives gradients `g`, and an error `e` then costs `(g . e)^2`. Costs from separate
//! tensors add, and are in units of the noise that the outputs may have: at 1 the network is just at its aim.

mod gradients;
mod layers;
mod ranges;
mod sources;

use rayon::prelude::*;

use crate::calibrate::Statistics;
use crate::ir::{Network, ValueId, Wiring};
use crate::plan::ranges as bounds;
use crate::scheme::Range;
pub use gradients::{Effects, GradientSums, Gradients};
pub use layers::LayerModel;
pub use ranges::RangeModel;
pub use sources::{ErrorSources, Quantized};

/// What the gradients and the channels' peaks say of each activation of one float network.
pub struct Sensitivities {
    gradients: Gradients,
    ranges: Vec<Option<RangeModel>>,
}

impl Sensitivities {
    pub fn new(network: &Network, statistics: &Statistics, gradients: Gradients) -> Self {
        let wiring = Wiring::new(network);
        let model = |value: ValueId| {
            let (peaks, effects) = (statistics.peaks(value)?, gradients.of(value)?);
            let relevant = bounds::relevant_in_sum(network, &wiring, value, |other| statistics.extent(other))
                .unwrap_or_else(|| bounds::relevant(network, &wiring, value));
            let attainable = bounds::attainable(network, &wiring, value);
            RangeModel::new(
                peaks,
                effects,
                Range::of(relevant.min.max(attainable.min), relevant.max.min(attainable.max)),
            )
        };
        let ranges = (0..network.values.len()).into_par_iter().map(ValueId).map(model).collect();
        Self { gradients, ranges }
    }

    /// `None` for a tensor that no gradient reached, such as one inside control flow.
    pub fn range(&self, value: ValueId) -> Option<&RangeModel> {
        self.ranges.get(value.0)?.as_ref()
    }

    pub fn effects(&self, value: ValueId) -> Option<&[Effects]> {
        self.gradients.of(value)
    }
}
