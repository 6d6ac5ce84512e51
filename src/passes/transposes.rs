//! Merges two Transposes into one, or into none where they undo each other.

use itertools::Itertools;

use super::patch::Patch;
use super::sweep::Sweep;
use crate::ir::{Attribute, Node};

pub fn merge(sweep: &Sweep, node: &Node) -> Option<Patch> {
    node.is("Transpose").then_some(())?;
    let first = sweep.bypassable_writer(node).filter(|first| first.is("Transpose"))?;
    let source = first.input(0)?;
    let Some(rank) = node.ints("perm").or(first.ints("perm")).map(<[i64]>::len) else {
        // Both reverse the axes.
        return sweep.bypass(node, source);
    };
    let before = permutation(first, rank)?;
    let merged: Vec<_> = permutation(node, rank)?.into_iter().map(|axis| before[axis] as i64).collect();
    if merged.is_sorted() {
        return sweep.bypass(node, source);
    }
    // A Transpose that has other readers would stay, and nothing would be won.
    sweep.private_writer(node.input(0)?)?;
    let mut node = node.clone().with("perm", Attribute::Ints(merged));
    node.set_input(0, source);
    Some(sweep.patch().with(node))
}

/// A Transpose's order of axes, if it is valid for that rank.
pub fn permutation(node: &Node, rank: usize) -> Option<Vec<usize>> {
    let Some(given) = node.ints("perm") else { return Some((0..rank).rev().collect()) };
    let axes: Vec<usize> = given.iter().map(|&axis| axis.try_into().ok()).collect::<Option<_>>()?;
    axes.iter().copied().sorted().eq(0..rank).then_some(axes)
}
