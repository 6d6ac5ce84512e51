//! Refuses a source network that has nothing left to quantize, or whose weights are not numbers.

use rayon::prelude::*;

use crate::error::{Error, ErrorKind, Result};
use crate::ir::{Kind, Network, Node, ValueId};
use crate::plan::handles_codes;
use crate::tensor::Tensor;

/// The float32 matrices that a node multiplies by.
fn weights(network: &Network, node: &Node) -> Vec<ValueId> {
    let of_layer = network.linear(node).and_then(|linear| node.input(linear.weight_slot));
    of_layer.into_iter().chain(network.weight_inputs(node).iter().map(|input| input.weight)).collect()
}

/// Whether float weights stand behind a conversion, as quantization-aware training leaves them.
pub(super) fn has_fake_quantized_weights(network: &Network) -> bool {
    network.nodes().any(|node| node.op == "QuantizeLinear" && network.constant_input(node, 0).is_some())
}

pub(super) fn refuse_quantized(network: &Network) -> Result<()> {
    let has_floats = |node: &Node| {
        let is_table = |table: &Tensor| table.dtype().is_float() && matches!(table.shape(), [_, (2..)]);
        let mut tables = node.data_inputs().filter_map(|(_, input)| network[input].constant.as_ref());
        !weights(network, node).is_empty() || node.kind() == Kind::Lookup && tables.any(is_table)
    };
    let quantized = network.nodes().find(|node| handles_codes(network, node));
    let Some(node) = quantized.filter(|_| !network.nodes().any(has_floats)) else { return Ok(()) };
    let message = format!(
        "the network is quantized already: it has the {} node `{}`, and no float weights",
        node.op,
        network.label(node)
    );
    Err(Error::new(message).with_help("start from the float network that it was made from").at_key("network.path"))
}

pub(super) fn refuse_non_finite(network: &Network) -> Result<()> {
    let is_broken = |weight: ValueId| {
        let is_bad = |part: &[[u8; 4]]| part.iter().fold(false, |bad, &it| bad | !f32::from_le_bytes(it).is_finite());
        network[weight].constant.as_ref().is_some_and(|it| it.bytes().as_chunks().0.par_chunks(1 << 16).any(is_bad))
    };
    let broken = |node| Some((node, weights(network, node).into_iter().find(|&weight| is_broken(weight))?));
    let Some((node, weight)) = network.nodes().find_map(broken) else { return Ok(()) };
    let (weight, label) = (&network[weight].name, network.label(node));
    Err(Error::new(format!("the float network's weights `{weight}` hold NaN or infinity, in {} `{label}`", node.op))
        .with_help("export it again, from a checkpoint that has not diverged")
        .of_kind(ErrorKind::Network)
        .at_key("network.path"))
}
