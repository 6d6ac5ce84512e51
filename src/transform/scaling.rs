//! Channel scaling: divides each channel of an activation by a factor that the layers around it absorb,
//! so that small channels get more codes. The float network's outputs stay as they were.
//!
//! Cross-layer equalization, SmoothQuant and scaling through gated activations are all this one rewrite.

mod apply;
mod cost;
mod groups;
mod noise;

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::calibrate::Channels;
use crate::error::Result;
use crate::ir::{Network, NodeId, ValueId, Wiring};
use crate::plan::Plan;
use crate::scheme::Range;
use crate::target::Target;
use crate::tensor::ChannelAxis;

/// What was done to a network.
#[derive(Debug, Clone, Default)]
pub struct Scaling {
    /// The scaled values, with the interval outside which their readers cannot tell that they were clipped.
    pub scaled: BTreeMap<ValueId, Range>,
    /// New multiplications that must not be quantized themselves.
    pub float_nodes: Vec<NodeId>,
}

/// Scales the channels whose measured statistics promise less error. `measure` gathers them.
pub fn scale_channels(
    network: &Network,
    plan: &Plan,
    target: &Target,
    measure: impl FnOnce(&BTreeMap<ValueId, ChannelAxis>) -> Result<BTreeMap<ValueId, Channels>>,
) -> Result<Option<(Network, Scaling)>> {
    let wiring = Wiring::new(network);
    let groups = groups::find(network, &wiring, plan, target);
    if groups.is_empty() {
        return Ok(None);
    }
    let statistics = measure(&groups.iter().flat_map(|group| group.members.iter().copied()).collect())?;
    let choose = |group| Some((group, cost::Model::new(network, &wiring, plan, group, &statistics)?.best_factors()?));
    let chosen: Vec<_> = groups.par_iter().filter_map(choose).collect();
    Ok((!chosen.is_empty()).then(|| apply::apply(network, &wiring, &chosen, &statistics)))
}
