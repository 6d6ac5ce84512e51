//! Merges neighbouring nodes that only change a shape.

use itertools::Itertools;

use super::patch::{Patch, new_node};
use super::sweep::Sweep;
use crate::ir::{Network, Node};
use crate::tensor::Tensor;

pub fn merge(sweep: &Sweep, node: &Node) -> Option<Patch> {
    is_reshape(node).then_some(())?;
    let first = sweep.bypassable_writer(node).filter(|first| is_reshape(first))?;
    sweep.private_writer(node.input(0)?)?;
    let (network, source) = (sweep.network(), first.input(0)?);
    if node.is("Reshape") && !copies_sizes(network, node) {
        let mut node = node.clone();
        node.set_input(0, source);
        return Some(sweep.patch().with(node));
    }
    let target = known_target(sweep, first, node).or_else(|| inherited_target(network, first, node))?;
    let mut patch = sweep.patch();
    let target = patch.add_constant(format!("{}/shape", network.label(node)), Tensor::vector(target));
    Some(patch.with(Node { id: node.id, ..new_node(&node.name, "Reshape", &[source, target], node.output(0)?) }))
}

pub fn is_reshape(node: &Node) -> bool {
    ["Reshape", "Flatten", "Squeeze", "Unsqueeze"].iter().any(|op| node.is(op))
}

/// Whether a Reshape's target may hold a 0 that stands for the input's size on that axis.
fn copies_sizes(network: &Network, node: &Node) -> bool {
    node.int("allowzero").unwrap_or(0) == 0
        && network.constant_input(node, 1).is_none_or(|target| target.to_i64().contains(&0))
}

/// The shape after both nodes, where that before them is known.
fn known_target(sweep: &Sweep, first: &Node, second: &Node) -> Option<Vec<i64>> {
    let between = result_shape(sweep.network(), first, &sweep.known_shape(first.input(0)?)?)?;
    let shape = result_shape(sweep.network(), second, &between)?;
    shape.into_iter().map(|size| i64::try_from(size).ok().filter(|&size| size > 0)).collect()
}

/// The second Reshape's target, with each 0 replaced by what the first one has on that axis.
fn inherited_target(network: &Network, first: &Node, second: &Node) -> Option<Vec<i64>> {
    (first.is("Reshape") && second.is("Reshape") && first.int("allowzero").unwrap_or(0) == 0).then_some(())?;
    let earlier = network.constant_input(first, 1)?.to_i64();
    let inherit =
        |(axis, size)| if size == 0 { earlier.get(axis).copied().filter(|&size| size >= 0) } else { Some(size) };
    network.constant_input(second, 1)?.to_i64().into_iter().enumerate().map(inherit).collect()
}

/// The shape that a reshaping node gives an input of `shape`. `None` if its arguments are not constant or not valid.
pub fn result_shape(network: &Network, node: &Node, shape: &[usize]) -> Option<Vec<usize>> {
    let argument = match node.input(1) {
        Some(_) => Some(network.constant_input(node, 1)?.to_i64()),
        None => node.ints("axes").map(<[i64]>::to_vec),
    };
    let positions =
        |axes: Vec<i64>, rank| axes.into_iter().map(|axis| position(axis, rank)).collect::<Option<Vec<_>>>();
    let result = match (node.op.as_str(), argument) {
        ("Reshape", Some(target)) => reshaped(shape, &target, node.int("allowzero").unwrap_or(0) != 0)?,
        ("Flatten", _) => {
            let (outer, inner) = shape.split_at_checked(position(node.int("axis").unwrap_or(1), shape.len())?)?;
            vec![count(outer)?, count(inner)?]
        }
        ("Squeeze", None) => shape.iter().copied().filter(|&size| size != 1).collect(),
        ("Squeeze", Some(axes)) if !axes.is_empty() => {
            let axes = positions(axes, shape.len())?;
            (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect()
        }
        ("Unsqueeze", Some(axes)) => {
            let rank = shape.len() + axes.len();
            let (axes, mut sizes) = (positions(axes, rank)?, shape.iter().copied());
            (0..rank).map(|axis| if axes.contains(&axis) { Some(1) } else { sizes.next() }).collect::<Option<_>>()?
        }
        _ => return None,
    };
    (count(&result)? == count(shape)?).then_some(result)
}

fn reshaped(shape: &[usize], target: &[i64], allow_zero: bool) -> Option<Vec<usize>> {
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allow_zero => shape.get(axis).copied(),
        -1 => Some(1),
        _ => size.try_into().ok(),
    };
    let mut result: Vec<_> = target.iter().enumerate().map(size).collect::<Option<_>>()?;
    if let Some(open) = target.iter().positions(|&size| size == -1).at_most_one().ok()? {
        result[open] = count(shape)?.checked_div(count(&result)?)?;
    }
    Some(result)
}

/// An axis that may count from the end, as a position from the start.
pub fn position(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok()
}

/// The elements of a shape, unless their number overflows.
pub fn count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}
