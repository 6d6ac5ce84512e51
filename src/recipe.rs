//! The recipe: everything that was learned from the samples. With the float network and the settings, it gives the
//! quantized network, by arithmetic whose every bit is the same on any CPU.

mod file;
mod layers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Result, bail};
use crate::ir::{Network, NodeId, ValueId};
use crate::plan::{Adjustment, Constraints, Plan, Quantization};
use crate::scheme::{Range, Scheme};
use crate::settings::Settings;
use crate::target::Target;
use crate::transform::{Transform, Transformed};
pub use file::{RecipeFile, refuse_newer};
use layers::LayerChanges;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub transforms: Vec<Transform>,
    /// The plan, as what it needs besides the settings. Planning again from these gives a sound plan whatever they hold.
    pub constraints: Constraints,
    pub parameters: Parameters,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Parameters {
    /// Of each activation whose range decides a scale.
    pub ranges: BTreeMap<(ValueId, Scheme), Range>,
    /// The layers that differ from nearest rounding.
    layers: BTreeMap<NodeId, LayerChanges>,
}

/// What a recipe is applied to.
#[derive(Clone, Copy)]
pub struct Basis<'a> {
    /// After the optimize stage.
    pub network: &'a Network,
    pub settings: &'a Settings,
    pub target: &'a Target,
}

/// A transformed network with its plan.
#[derive(Clone)]
pub struct Planned {
    pub transformed: Transformed,
    pub plan: Plan,
}

impl Recipe {
    pub fn plan(&self, basis: Basis<'_>) -> Result<Planned> {
        let (transformed, mut constraints) =
            (Transformed::new(basis.network, &self.transforms)?, self.constraints.clone());
        if let Some(bits) =
            constraints.adjusted.values().filter_map(|own| own.weight_bits).find(|bits| ![4, 8].contains(bits))
        {
            bail!("it asks for weights of {bits} bits");
        }
        let in_floats = |&node| (node, Adjustment::to_scheme(Scheme::Float32, "channel scaling added it"));
        constraints.adjusted.extend(transformed.float_nodes.iter().map(in_floats));
        Ok(Planned { plan: Plan::new(&transformed.network, basis.settings, basis.target, &constraints)?, transformed })
    }

    pub fn solve(&self, planned: &Planned, target: &Target) -> Result<Quantization> {
        let (network, ranges) = (&planned.transformed.network, &self.parameters.ranges);
        for key in planned.ranged() {
            let Some(range) = ranges.get(&key) else { bail!("it has no range for `{}`", network[key.0].name) };
            Range::new(range.min, range.max)?;
        }
        let range_of = |value, scheme| ranges.get(&(value, scheme)).copied().unwrap_or(Range::of(0.0, 0.0));
        let mut quantization = Quantization::nearest(network, &planned.plan, target, &range_of)?;
        layers::apply(&self.parameters.layers, network, &planned.plan, &mut quantization)?;
        Ok(quantization)
    }

    /// Takes in what weight optimization made of the result of [`Self::solve`].
    pub fn record_layers(&mut self, planned: &Planned, improved: &Quantization) -> Result<()> {
        self.parameters.layers = layers::changes(&planned.transformed.network, &planned.plan, improved)?;
        Ok(())
    }
}

impl Planned {
    /// The activations that need a range, each with its scheme.
    pub fn ranged(&self) -> impl Iterator<Item = (ValueId, Scheme)> {
        let free = self.plan.encodings.iter().filter(|encoding| encoding.fixed.is_none() && encoding.pin.is_none());
        let members = free.flat_map(|encoding| encoding.members.iter().map(|&member| (member, encoding.scheme)));
        members.filter(|(member, _)| self.transformed.network[*member].constant.is_none())
    }
}
