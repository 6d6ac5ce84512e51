//! Turns the mean over a feature map's positions into a GlobalAveragePool, which has integer kernels.

use itertools::Itertools;

use super::patch::{Patch, new_node};
use super::reshapes::position;
use super::sweep::Sweep;
use crate::ir::{Kind, Node, Value, ValueId};
use crate::tensor::DType;

/// How many values before the mean are searched for a convolution.
const LOOK_BACK: usize = 32;

pub fn merge(sweep: &Sweep, node: &Node) -> Option<Patch> {
    node.is("ReduceMean").then_some(())?;
    let network = sweep.network();
    let (input, output) = (node.input(0).filter(|&input| network[input].is_f32())?, node.output(0)?);
    let rank = network[input].rank().filter(|&rank| rank > 2)?;
    let axes = node.ints("axes").map(<[i64]>::to_vec).or_else(|| Some(network.constant_input(node, 1)?.to_i64()))?;
    let is_spatial = axes.into_iter().map(|axis| position(axis, rank)).sorted().eq((2..rank).map(Some));
    (is_spatial && is_feature_map(sweep, input)).then_some(())?;

    let (name, mut patch) = (network.label(node), sweep.patch());
    let pool = |output| Node { id: node.id, ..new_node(name, "GlobalAveragePool", &[input], output) };
    if node.int("keepdims").unwrap_or(1) != 0 {
        return Some(patch.with(pool(output)));
    }
    let pooled = patch.add_value(Value::new(format!("{name}/pooled"), DType::F32));
    Some(patch.with(pool(pooled)).with(new_node(&format!("{name}/flatten"), "Flatten", &[pooled], output)))
}

/// Whether a value comes from a convolution with its axes unmoved. The mean of a LayerNorm does not.
fn is_feature_map(sweep: &Sweep, value: ValueId) -> bool {
    let mut values = vec![value];
    for next in 0..LOOK_BACK {
        let Some(writer) = values.get(next).and_then(|&value| sweep.writer(value)) else { continue };
        match writer.kind() {
            _ if writer.is("Conv") || writer.is("ConvTranspose") => return true,
            Kind::Add | Kind::Sub | Kind::Mul | Kind::Clamp | Kind::Function(_) | Kind::BatchNorm | Kind::Join => {}
            Kind::Resample | Kind::Average if !writer.is("ReduceMean") => {}
            _ if writer.is("Div") => {}
            _ => continue,
        }
        values.extend(writer.input_values().take(LOOK_BACK));
    }
    false
}
