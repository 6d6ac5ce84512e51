//! Finds constants that repeat another: as it is, in another shape, or transposed.

use std::collections::HashMap;

use itertools::Itertools;
use rayon::prelude::*;

use super::Rewrite;
use crate::format::tflite;
use crate::ir::{Format, Network, Node, ValueId};
use crate::tensor::{DType, Tensor};

/// Equal matrices of fewer elements save too little to give up methods that change each layer's weights.
const LEAST_SHARED: usize = 1024;
const TILE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Likeness {
    Equal,
    Reshaped,
    Transposed,
}

pub struct Duplicate {
    pub copy: ValueId,
    pub original: ValueId,
    pub likeness: Likeness,
}

/// What reshaping and transposing both keep, and is cheap to read.
fn signature(tensor: &Tensor) -> (DType, usize, &[u8], &[u8]) {
    let bytes = tensor.bytes();
    let width = tensor.dtype().bits().unwrap_or(8).div_ceil(8).min(bytes.len());
    (tensor.dtype(), tensor.count(), &bytes[..width], &bytes[bytes.len() - width..])
}

/// Whether two weight matrices may be duplicates, so that changing only one could add to the file.
pub(super) fn may_be_shared(a: &Tensor, b: &Tensor) -> bool {
    a.count() >= LEAST_SHARED && a.count() == b.count() && signature(a) == signature(b)
}

fn is_transpose(a: &Tensor, b: &Tensor) -> bool {
    fn compare<const WIDTH: usize>(a: &[u8], b: &[u8], rows: usize, columns: usize) -> bool {
        let (a, b) = (a.as_chunks::<WIDTH>().0, b.as_chunks::<WIDTH>().0);
        (0..rows).into_par_iter().step_by(TILE).all(|first| {
            let tile = first..rows.min(first + TILE);
            (0..columns).all(|column| tile.clone().all(|row| a[row * columns + column] == b[column * rows + row]))
        })
    }
    let &[rows, columns] = a.shape() else { return false };
    let compare = match a.dtype().bits() {
        Some(8) => compare::<1>,
        Some(16) => compare::<2>,
        Some(32) => compare::<4>,
        _ => return false,
    };
    b.shape() == [columns, rows] && compare(a.bytes(), b.bytes(), rows, columns)
}

/// Among the constants that nodes read and `counts` accepts. The original is the one that is read first.
pub fn find(network: &Network, counts: impl Fn(ValueId, &Tensor) -> bool) -> Vec<Duplicate> {
    let (mut distinct, mut duplicates) = (HashMap::<_, Vec<(ValueId, &Tensor)>>::new(), Vec::new());
    for copy in network.nodes().flat_map(Node::input_values).unique() {
        let Some(tensor) = network[copy].constant.as_ref().filter(|tensor| counts(copy, tensor)) else { continue };
        let known = distinct.entry(signature(tensor)).or_default();
        let like = |likeness, holds: fn(&Tensor, &Tensor) -> bool| {
            let &(original, _) = known.iter().find(|(_, other)| holds(other, tensor))?;
            Some(Duplicate { copy, original, likeness })
        };
        let found = like(Likeness::Equal, Tensor::eq)
            .or_else(|| like(Likeness::Transposed, is_transpose))
            .or_else(|| like(Likeness::Reshaped, |a, b| a.bytes() == b.bytes()));
        if found.as_ref().is_none_or(|found| found.likeness != Likeness::Equal) {
            known.push((copy, tensor));
        }
        duplicates.extend(found);
    }
    duplicates
}

/// Lets the readers of each equal copy read its original.
pub fn merge_equal(network: &mut Network, duplicates: &[Duplicate]) {
    let equal = duplicates.iter().filter(|duplicate| duplicate.likeness == Likeness::Equal);
    let originals: HashMap<_, _> = equal.map(|duplicate| (duplicate.copy, duplicate.original)).collect();
    let nodes = network.graphs.iter_mut().flat_map(|graph| &mut graph.nodes);
    for input in nodes.flat_map(|node| node.inputs.iter_mut().flatten()) {
        *input = originals.get(input).copied().unwrap_or(*input);
    }
}

/// Makes one of equal weight matrices, and notes those that are another's transpose.
pub(super) fn share_weights(network: &mut Network, keep: &dyn Fn(&str) -> bool) -> Rewrite {
    let is_matrix = |value: ValueId, tensor: &Tensor| {
        let is_state = || network.format == Format::Tflite && tflite::is_state(&network[value]);
        let is_large = tensor.shape().len() > 1 && tensor.count() >= LEAST_SHARED;
        tensor.dtype() == DType::F32 && is_large && !keep(&network[value].name) && !is_state()
    };
    let mut duplicates = find(network, is_matrix);
    duplicates.retain(|duplicate| duplicate.likeness != Likeness::Reshaped);
    merge_equal(network, &duplicates);
    let transposed = duplicates.iter().filter(|duplicate| duplicate.likeness == Likeness::Transposed);
    network.transposes = transposed.map(|duplicate| (duplicate.copy, duplicate.original)).collect();
    let nodes = duplicates.iter().map(|duplicate| network[duplicate.copy].name.clone()).collect();
    Rewrite { pass: "share-weights".to_owned(), nodes }
}

#[cfg(test)]
mod tests {
    use crate::passes::sketch::{assert_close, run, sketch};
    use crate::passes::{FoldedConstants, optimize};
    use crate::settings::Optimize;

    #[test]
    fn folding_and_scaling_leave_a_tied_table_tied() {
        let source = sketch(
            17,
            "input x 2,40; t = random 70,40; k = float 3; input i 2 int64; e = Gather t i; h = Add e x; \
             a = Transpose t; b = Transpose t; p = MatMul h a; y = Mul p k; z = MatMul x b; return y z",
        );
        let mut network = source.clone();
        optimize(&mut network, &Optimize::default(), &|_| false, &FoldedConstants::default()).unwrap();
        let weights: Vec<_> = network.nodes().filter(|node| node.is("MatMul")).filter_map(|n| n.input(1)).collect();
        assert_eq!(weights[0], weights[1]);
        assert_eq!(network[network.original(weights[0])].name, "t");
        assert_close(&run(&network), &run(&source), "tied");
    }
}
