//! How a layer's scales, codes and bias differ from those of nearest rounding.

use std::collections::BTreeMap;

use flate2::Compression;
use itertools::izip;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::file::{deflate, inflate};
use crate::error::{Result, bail};
use crate::ir::{Network, NodeId};
use crate::plan::weights::{Matrix, WeightParams};
use crate::plan::{Layer, Plan, Quantization, Weights};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerChanges {
    bias: Option<Vec<f32>>,
    rounding: Option<Rounding>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Rounding {
    steps: Vec<WeightParams>,
    /// By matrix row and column, each code minus the nearest at those steps, modulo 256. Most are 0, and the rest 1 or -1,
    /// so they are kept deflated.
    differences: Vec<u8>,
}

/// The codes at `steps`, each moved by its difference if there are any.
fn round(network: &Network, layer: &Layer, steps: &[WeightParams], differences: &[u8]) -> Result<Weights> {
    let (grid, matrix) = (layer.grid(), Matrix::stored(&layer.linear, layer.float_weights(network)));
    let (lowest, highest) = grid.codes();
    Weights::by_strips(&layer.linear, &grid, &matrix, |first, strip| {
        let steps = &steps[first * grid.spans.len()..][..strip.len() / grid.columns * grid.spans.len()];
        for (row, steps) in strip.chunks_exact_mut(grid.columns).zip(steps.chunks_exact(grid.spans.len())) {
            izip!(&grid.spans, steps).for_each(|(span, &step)| grid.round(&mut row[span.clone()], step));
        }
        for (code, difference) in strip.iter_mut().zip(differences.get(first * grid.columns..).unwrap_or_default()) {
            *code = f32::from((*code as i8).wrapping_add(*difference as i8)).clamp(lowest, highest);
        }
        steps.to_vec()
    })
}

pub fn changes(network: &Network, plan: &Plan, improved: &Quantization) -> Result<BTreeMap<NodeId, LayerChanges>> {
    let of_layer = |(node, layer): (&NodeId, &Layer)| {
        let after = &improved.weights[node];
        let bias = after.bias.clone().filter(|_| after.bias != layer.float_bias(network));
        let mut changes = LayerChanges { bias, rounding: None };
        if after.is_optimized {
            let [own, base] = [after, &round(network, layer, &after.steps, &[])?]
                .map(|weights| layer.linear.to_matrix(&weights.codes));
            let differences: Vec<_> =
                izip!(own.bytes(), base.bytes()).map(|(own, base)| own.wrapping_sub(*base)).collect();
            let differences = deflate(&differences, Compression::new(2));
            changes.rounding = Some(Rounding { steps: after.steps.clone(), differences });
        }
        Ok((changes != LayerChanges::default()).then_some((*node, changes)))
    };
    plan.layers.par_iter().map(of_layer).filter_map(Result::transpose).collect()
}

pub fn apply(
    all: &BTreeMap<NodeId, LayerChanges>,
    network: &Network,
    plan: &Plan,
    quantization: &mut Quantization,
) -> Result<()> {
    quantization.weights.par_iter_mut().try_for_each(|(node, weights)| {
        let (Some(changes), layer) = (all.get(node), &plan.layers[node]) else { return Ok(()) };
        let is_step = |step: &WeightParams| step.scale.is_normal() && step.scale > 0.0 && step.zero.abs() <= 128.0;
        let count = weights.codes.count();
        let inflated = |rounding: &Rounding| inflate(&rounding.differences, count as u64).unwrap_or_default();
        let differences = changes.rounding.as_ref().map(inflated).unwrap_or_default();
        let rounding_fits = |rounding: &Rounding| {
            (rounding.steps.len(), differences.len()) == (weights.steps.len(), count)
                && rounding.steps.iter().all(is_step)
        };
        let bias_fits = |bias: &Vec<f32>| layer.bias_site.is_some() && bias.len() == layer.linear.outputs();
        if !(changes.rounding.iter().all(rounding_fits) && changes.bias.iter().all(bias_fits)) {
            bail!("its codes or bias for `{}` do not fit those weights", network[layer.weight].name);
        }
        if let Some(Rounding { steps, .. }) = &changes.rounding {
            *weights = Weights { bias: weights.bias.take(), ..round(network, layer, steps, &differences)? };
        }
        weights.bias = changes.bias.clone().or(weights.bias.take());
        Ok(())
    })
}
