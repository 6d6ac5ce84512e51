//! Removes ONNX nodes whose output is their input.

use super::conversions::cast_type;
use super::patch::Patch;
use super::reshapes::{is_reshape, result_shape};
use super::sweep::Sweep;
use crate::ir::Node;

pub fn remove(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let source = node.input(0).filter(|_| node.domain.is_empty())?;
    let network = sweep.network();
    let changes_nothing = match node.op.as_str() {
        "Identity" => true,
        "Cast" => return remove_cast(sweep, node),
        "Dropout" => {
            let training = node.input(2).is_some() && network.constant_input(node, 2)?.to_i64() != [0];
            !training && node.output(1).is_none_or(|mask| sweep.uses(mask) == 0)
        }
        "Transpose" => node.ints("perm")?.iter().copied().zip(0..).all(|(axis, position)| axis == position),
        _ if is_reshape(node) => {
            let shape = sweep.known_shape(source)?;
            result_shape(network, node, &shape)? == shape
        }
        _ => false,
    };
    changes_nothing.then(|| sweep.bypass(node, source))?
}

fn remove_cast(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let source = node.input(0)?;
    (cast_type(node)? == sweep.network()[source].dtype?).then(|| sweep.bypass(node, source))?
}
