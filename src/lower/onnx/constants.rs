//! Stores each constant once. A runtime computes its other shapes as it loads the network.

use std::collections::HashSet;

use crate::ir::{Network, ValueId};
use crate::passes::duplicates::{self, Duplicate, Likeness};
use crate::target::Target;
use crate::tensor::Tensor;

/// The node that stands for a smaller constant would take about as much room.
const LEAST_BYTES: usize = 256;

/// The constants in `private` stay with their one reader.
pub fn store_once(network: &mut Network, private: &HashSet<ValueId>, target: &Target) {
    let found =
        duplicates::find(network, |value, tensor| tensor.bytes().len() >= LEAST_BYTES && !private.contains(&value));
    duplicates::merge_equal(network, &found);
    let mut prologue = Vec::new();
    for Duplicate { copy, original, likeness } in found {
        let is_movable = |tensor: &mut Tensor| {
            let moves_codes = target.row_tables && tensor.dtype().bits() == Some(8);
            likeness != Likeness::Equal && (tensor.dtype().is_float() || moves_codes)
        };
        let Some(tensor) = network[copy].constant.take_if(is_movable) else { continue };
        prologue.push(if likeness == Likeness::Transposed {
            network.make_node("Transpose", &[original], &[copy])
        } else {
            let shape = Tensor::vector(tensor.shape().iter().map(|&size| size as i64).collect());
            let shape = network.add_constant(format!("{}_shape", network[copy].name), shape);
            network.make_node("Reshape", &[original, shape], &[copy])
        });
    }
    let main = network.entries[0];
    network[main].nodes.splice(..0, prologue);
}
