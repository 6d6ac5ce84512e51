//! Huge constants that stand for "leave this out": attention masks, and the padding before a max pool.

use std::collections::{HashMap, HashSet};

use super::Context;
use crate::ir::{Kind, Network, Node, ValueId, Wiring};

/// A constant this large beside activations is a mask, which no scale can hold.
const MASK_MAGNITUDE: f32 = 9e3;

/// The tensors that hold a huge pad value.
#[derive(Default)]
pub(super) struct Padded {
    /// For each, the tensor before the padding. Only its values count for the range, and the pad value saturates.
    pub unpadded: HashMap<ValueId, ValueId>,
    /// Those that are read by more than a maximum, so that saturating changes the result.
    inexact: HashSet<ValueId>,
}

impl Padded {
    pub fn find(network: &Network, wiring: &Wiring<'_>) -> Self {
        let mut padded = Self::default();
        for pad in network.nodes().filter(|node| pads_with_mask(network, node)) {
            let Some(source) = pad.input(0) else { continue };
            let source = padded.unpadded.get(&source).copied().unwrap_or(source);
            let mut is_exact = network.pad_value(pad).is_some_and(|value| value < 0.0);
            let (mut pending, mut holders) = (Vec::from_iter(pad.output(0)), Vec::new());
            while let Some(value) = pending.pop() {
                holders.push(value);
                is_exact &= !wiring.is_output(value);
                for &(reader, slot) in wiring.readers(value).iter().filter(|(reader, _)| !takes_maximum(reader)) {
                    let moves =
                        matches!(reader.kind(), Kind::Mover | Kind::Reshape) || network.pad_value(reader).is_some();
                    if moves && reader.data_inputs().next() == Some((slot, value)) {
                        pending.extend(reader.output_values());
                    } else {
                        is_exact &= reader.kind() == Kind::Shape;
                    }
                }
            }
            padded.unpadded.extend(holders.iter().map(|&holder| (holder, source)));
            padded.inexact.extend(holders.into_iter().filter(|_| !is_exact));
        }
        padded
    }
}

pub(super) fn pads_with_mask(network: &Network, node: &Node) -> bool {
    network.pad_value(node).is_some_and(is_huge)
}

fn takes_maximum(node: &Node) -> bool {
    matches!(node.op.as_str(), "MaxPool" | "GlobalMaxPool" | "ReduceMax" | "MAX_POOL_2D" | "REDUCE_MAX")
}

fn is_huge(value: f32) -> bool {
    value.is_nan() || value.abs() >= MASK_MAGNITUDE
}

/// Whether a node applies a mask, or reads masked values before a softmax has brought them back to scale.
pub(super) fn meets_mask(context: &Context<'_>, node: &Node) -> bool {
    let writer = |reader: &Node| context.wiring.writer(reader.input(0)?);
    let source = writer(node).filter(|_| matches!(node.kind(), Kind::Softmax | Kind::Reshape));
    let beyond = source.filter(|source| source.kind() == Kind::Reshape).and_then(writer);
    [Some(node), source, beyond].into_iter().flatten().any(|node| applies_mask(context, node))
        || node.input_values().chain(node.output_values()).any(|value| context.padded.inexact.contains(&value))
}

pub(super) fn applies_mask(context: &Context<'_>, node: &Node) -> bool {
    let network = context.network;
    let is_mask =
        |value: ValueId| network[value].constant.as_ref().is_some_and(|it| it.to_f32().iter().copied().any(is_huge));
    let feeds_softmax = |value| context.wiring.readers(value).iter().any(|(reader, _)| reader.kind() == Kind::Softmax);
    let operands = context.operands(node);
    let computed = operands.iter().all(|&(_, value)| network[value].constant.is_none());
    operands.iter().any(|&(_, value)| is_mask(value)) && !pads_with_mask(network, node)
        || node.kind() == Kind::Add && computed && context.results(node).any(feeds_softmax)
}
