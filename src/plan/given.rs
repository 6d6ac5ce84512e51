//! The parts of a network that its file has quantized already. They stay as they are, and lend their scales.

use std::collections::HashSet;

use super::Context;
use crate::format::tflite;
use crate::ir::{Format, Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::scheme::{Params, Scheme};
use crate::tensor::DType;

/// Whether a node converts to or from codes, computes on them, or turns a matrix of them into floats.
pub fn handles_codes(network: &Network, node: &Node) -> bool {
    let holds_codes = |value: ValueId| {
        network.format == Format::Tflite && !network[value].is_f32() && tflite::quantization(&network[value]).is_some()
    };
    let casts_codes = node.is("Cast") && network.constant_input(node, 0).is_some_and(|it| it.is_matrix_of_codes());
    node.kind() == Kind::Quantized || casts_codes || node.input_values().chain(node.output_values()).any(holds_codes)
}

/// The nodes that handle codes, those that multiply by such weights, and those that stand between conversions.
pub(super) fn find(network: &Network, wiring: &Wiring<'_>) -> HashSet<NodeId> {
    let (mut given, mut weights) = (HashSet::new(), HashSet::new());
    for node in network.nodes() {
        let reads_weights = node.input_values().any(|input| weights.contains(&input));
        let is_static = node.input_values().all(|input| network[input].constant.is_some() || weights.contains(&input));
        let converts = handles_codes(network, node);
        if is_static && (converts || reads_weights) {
            weights.extend(node.output_values());
        }
        let is_conversion = |node: &Node| node.kind() == Kind::Quantized;
        let is_enclosed = || {
            let mut readers = node.output_values().flat_map(|output| wiring.readers(output)).peekable();
            node.data_inputs().all(|(_, input)| wiring.writer(input).is_some_and(is_conversion))
                && readers.peek().is_some()
                && readers.all(|(reader, _)| is_conversion(reader))
        };
        let has_float_weights = || network.linear(node).is_some() || !network.weight_inputs(node).is_empty();
        if converts || (reads_weights || is_enclosed()) && !has_float_weights() {
            given.insert(node.id);
        }
    }
    given
}

/// The scale and offset of a conversion that has one of each, in a scheme of as many bits.
fn conversion_params(network: &Network, node: &Node, codes: ValueId, scheme: Scheme) -> Option<Params> {
    let (scales, offsets) = match node.op.as_str() {
        "QUANTIZE" | "DEQUANTIZE" => tflite::quantization(&network[codes]).map(|it| (it.scales, it.offsets))?,
        "QuantizeLinear" | "DequantizeLinear" => {
            let offsets = if node.input(2).is_some() { network.constant_input(node, 2)?.to_i64() } else { vec![0] };
            (network.constant_input(node, 1)?.to_f32().into_owned(), offsets)
        }
        _ => return None,
    };
    let (&[scale], &[offset], dtype) = (&scales[..], &offsets[..], network[codes].dtype?) else { return None };
    let own = match dtype {
        DType::U8 => Scheme::QAsymmU8,
        DType::I8 => Scheme::QAsymmS8,
        DType::U16 => Scheme::QAsymmU16,
        DType::I16 => Scheme::QSymmS16,
        _ => return None,
    };
    let ((lowest, highest), offset) = (scheme.codes(), i32::try_from(offset).ok()?.checked_sub(own.codes().0)?);
    let fits = dtype.bits() == scheme.dtype().bits() && (0..=highest - lowest).contains(&offset);
    let params = fits.then(|| Params { scheme, scale, offset: offset + lowest })?;
    (scale.is_normal() && scale > 0.0 && (params.offset == 0 || !scheme.is_symmetric())).then_some(params)
}

/// The grid that a float value comes from, or that its only reader rounds it to. Rounding to that adds no error.
pub(super) fn params(context: &Context<'_>, value: ValueId, scheme: Scheme) -> Option<Params> {
    let (network, wiring) = (context.network, context.wiring);
    let before = wiring.writer(value).and_then(|node| conversion_params(network, node, node.input(0)?, scheme));
    before.or_else(|| {
        let (node, _) = wiring.sole_reader(value).filter(|(_, slot)| *slot == 0)?;
        conversion_params(network, node, node.output(0)?, scheme)
    })
}
