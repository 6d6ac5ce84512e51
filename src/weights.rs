//! Weight optimization: methods that improve a layer's codes and bias on the input that it really gets.

mod bias;
mod gptq;
mod hessian;
pub mod layerwise;
mod patches;
mod refit;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use crate::error::Result;
use crate::plan::{Layer, Weights};
use crate::settings::Methods;
use crate::tensor::Tensor;
use hessian::Hessian;

/// One way to improve a layer. The methods of a run take their turns on each layer, in the order of [`methods`].
pub trait Method: Sync {
    /// Whether it needs a draw of the layer's input patches, besides their mean.
    fn needs_patches(&self) -> bool;

    fn improve(&self, fit: &mut LayerFit<'_>) -> Result<()>;
}

/// Something as it is in the float network and in the quantized one.
#[derive(Clone, Default)]
pub struct Both<T> {
    pub float: T,
    pub quantized: T,
}

/// A layer's input as patches: the rows that its weight matrix multiplies.
pub struct LayerInput {
    pub mean: Both<Vec<f32>>,
    /// The same draw from both networks, one patch after the other.
    pub patches: Both<Vec<f32>>,
}

/// One layer while it is being improved.
pub struct LayerFit<'a> {
    pub layer: &'a Layer,
    pub input: &'a LayerInput,
    pub float_weights: &'a Tensor,
    pub float_bias: Option<Vec<f32>>,
    /// The weights to round, where they are no longer the float network's.
    pub refitted: Option<Tensor>,
    /// For each row, the least scale that its kernel allows.
    pub scale_floors: Vec<f32>,
    /// Whether the bias will take up the mean error, so that only the rest counts.
    pub is_centred: bool,
    /// The result so far.
    pub weights: &'a mut Weights,
    hessians: OnceLock<Vec<Hessian>>,
}

/// The methods that are switched on.
pub fn methods(switches: Methods) -> Vec<Box<dyn Method>> {
    let rounding =
        gptq::Rounding { compensates: switches.compensated_rounding, searches_scales: switches.weight_scale_search };
    let all: [(bool, Box<dyn Method>); 3] = [
        (switches.refit, Box::new(refit::Refit)),
        (switches.changes_weights(), Box::new(rounding)),
        (switches.bias_correction, Box::new(bias::BiasCorrection)),
    ];
    all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, method)| method).collect()
}

impl LayerFit<'_> {
    /// One for each group of a convolution.
    fn hessians(&self) -> &[Hessian] {
        self.hessians.get_or_init(|| Hessian::of_groups(&self.layer.linear, self.input, self.is_centred))
    }
}
