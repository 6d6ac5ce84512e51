//! Finds the nodes that half precision would break.

use std::collections::BTreeMap;

use crate::ir::{Network, NodeId, ValueId};
use crate::scheme::Range;

pub fn float32_nodes(_network: &Network, _extent: &dyn Fn(ValueId) -> Option<Range>) -> BTreeMap<NodeId, String> {
    todo!()
}
