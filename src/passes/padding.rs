//! Folds a Pad of zeros into the Conv that reads it.

use super::patch::Patch;
use super::reshapes::position;
use super::sweep::Sweep;
use crate::ir::operators::onnx::window;
use crate::ir::{Attribute, Network, Node, Padding};

pub fn fold(sweep: &Sweep, node: &Node) -> Option<Patch> {
    node.is("Conv").then_some(())?;
    let network = sweep.network();
    let pad = sweep.bypassable_writer(node).filter(|pad| pad.is("Pad"))?;
    let rank = network[node.input(1)?].rank().filter(|&rank| rank > 2)?;
    let Padding::Explicit(own) = window(node, &vec![1; rank - 2])?.padding else { return None };
    let zeros = zeros(network, pad, rank).filter(|zeros| zeros[..2] == [(0, 0); 2])?;
    let sums = || own.iter().zip(&zeros[2..]).map(|(own, more)| (own.0 as i64 + more.0, own.1 as i64 + more.1));
    let pads = sums().map(|(before, _)| before).chain(sums().map(|(_, after)| after)).collect();
    let mut conv = node.clone().with("pads", Attribute::Ints(pads));
    conv.remove_attribute("auto_pad");
    conv.set_input(0, pad.input(0)?);
    Some(sweep.patch().with(conv))
}

/// The zeros that a Pad puts before and after each axis, if it does nothing else.
fn zeros(network: &Network, pad: &Node, rank: usize) -> Option<Vec<(i64, i64)>> {
    let fills_with_zero = pad.input(2).is_none() || network.constant_input(pad, 2)?.to_f32().iter().all(|&x| x == 0.0);
    (fills_with_zero && pad.text("mode").unwrap_or("constant") == "constant").then_some(())?;
    let amounts = network.constant_input(pad, 1)?.to_i64();
    let axes =
        if pad.input(3).is_some() { network.constant_input(pad, 3)?.to_i64() } else { (0..rank as i64).collect() };
    (amounts.len() == 2 * axes.len() && amounts.iter().all(|&amount| u32::try_from(amount).is_ok())).then_some(())?;
    let mut zeros = vec![(0, 0); rank];
    for (index, &axis) in axes.iter().enumerate() {
        *zeros.get_mut(position(axis, rank)?)? = (amounts[index], amounts[axes.len() + index]);
    }
    Some(zeros)
}
