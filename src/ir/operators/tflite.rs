//! TFLite's rows of the operator table, and the views that read its options.

use super::Operator;
use crate::ir::{Linear, Network, Node};
use crate::scheme::Range;

pub const OPERATORS: &[Operator] = &[];

pub(super) fn clamp_bounds(_node: &Node) -> Option<Range> {
    None
}

pub(in crate::ir) fn linear(_network: &Network, _node: &Node) -> Option<Linear> {
    None
}
