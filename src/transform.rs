//! Float rewrites that are chosen from data. Each is a patch that can be stored, and applied again without the data.

pub mod scaling;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ir::{Network, NodeId, ValueId};
use scaling::Scaling;

/// A change to a float network that keeps its outputs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Transform {
    ChannelScaling(Scaling),
}

/// A network after its transforms, and how it relates to the one before them.
#[derive(Clone)]
pub struct Transformed {
    pub network: Network,
    /// For each new or changed activation, the one that it stands for, and the factors that divide its channels.
    origins: std::collections::BTreeMap<ValueId, (ValueId, Option<Vec<f32>>)>,
    /// New nodes that must not be quantized themselves.
    pub float_nodes: Vec<NodeId>,
}

impl Transformed {
    /// Fails if a transform does not fit the network.
    pub fn new(network: &Network, transforms: &[Transform]) -> Result<Self> {
        let mut transformed = Self { network: network.clone(), origins: Default::default(), float_nodes: Vec::new() };
        for transform in transforms {
            match transform {
                Transform::ChannelScaling(scaling) => scaling.apply(&mut transformed)?,
            }
        }
        Ok(transformed)
    }

    pub fn origin(&self, value: ValueId) -> (ValueId, Option<&[f32]>) {
        self.origins.get(&value).map_or((value, None), |(origin, factors)| (*origin, factors.as_deref()))
    }
}
