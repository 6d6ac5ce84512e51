//! Removes nodes that no output depends on.

use super::patch::Patch;
use super::sweep::{Sweep, is_pure};
use crate::ir::Node;

/// Removes an unused node. The sweep then removes whatever only this node read.
pub fn remove(sweep: &Sweep, node: &Node) -> Option<Patch> {
    (is_pure(node) && node.output_values().all(|output| sweep.uses(output) == 0)).then(|| sweep.patch())
}
