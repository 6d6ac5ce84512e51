//! Rewrites an ONNX network to compute in float16.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::ir::{Network, NodeId};

pub fn convert(_network: &mut Network, _half: &BTreeSet<NodeId>, _preserve_type: bool) -> Result<()> {
    todo!()
}
