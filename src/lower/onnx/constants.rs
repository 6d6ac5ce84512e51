//! Stores each constant once. A runtime computes its other shapes as it loads the network.

use std::collections::HashSet;

use itertools::Itertools;

use crate::format::onnx::dtype_code;
use crate::ir::{Attribute, Network, Node, ValueId};
use crate::passes::duplicates::{self, Duplicate, Likeness};
use crate::target::Target;
use crate::tensor::{DType, Tensor};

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
    let casts = narrow(network, private);
    network[main].nodes.splice(..0, casts);
}

/// Stores the constants of a 16-bit source in its type again, where that loses nothing. Returns the Casts back.
fn narrow(network: &mut Network, private: &HashSet<ValueId>) -> Vec<Node> {
    let (dtype, mut casts) = (network.stored_floats, Vec::new());
    if dtype == DType::F32 {
        return casts;
    }
    let read = network.nodes().flat_map(Node::input_values).unique().filter(|value| !private.contains(value));
    for wide in read.collect_vec() {
        let is_large = |tensor: &&Tensor| tensor.dtype() == DType::F32 && tensor.bytes().len() >= 2 * LEAST_BYTES;
        let narrowed = |tensor: &Tensor| tensor.cast(dtype).filter(|narrow| narrow.to_f32() == tensor.to_f32());
        if let Some(narrow) = network[wide].constant.as_ref().filter(is_large).and_then(narrowed) {
            let narrow = network.add_constant(format!("{}_{dtype}", network[wide].name), narrow);
            network[wide].constant = None;
            casts
                .push(network.make_node("Cast", &[narrow], &[wide]).with("to", Attribute::Int(dtype_code(DType::F32))));
        }
    }
    casts
}
