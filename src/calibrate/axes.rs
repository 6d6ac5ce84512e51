//! Where each activation keeps its channels, as the layers around it show.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Tokens;
use crate::ir::{Format, Kind, Network, Node, ValueId};
use crate::tensor::{ChannelAxis, View};

/// A value that is left out counts as one channel.
pub type Axes = BTreeMap<ValueId, ChannelAxis>;

pub fn channel_axes(network: &Network) -> Axes {
    let mut axes = Axes::new();
    for node in network.nodes() {
        let inherited = node.data_inputs().find_map(|(_, input)| axes.get(&input).copied());
        let axis = match (network.linear(node), node.kind()) {
            (Some(linear), _) => {
                node.input(linear.input_slot)
                    .into_iter()
                    .for_each(|input| _ = axes.entry(input).or_insert(linear.channels));
                Some(linear.channels)
            }
            _ if node.op.ends_with("LayerNormalization") || node.is("RMSNormalization") => Some(ChannelAxis::Last),
            (_, Kind::Function(_) | Kind::Clamp | Kind::Add | Kind::Sub | Kind::Mul | Kind::Join) => inherited,
            (_, Kind::Resample | Kind::Average) => inherited,
            _ if matches!(node.op.as_str(), "Div" | "DIV" | "Pad" | "PAD") => inherited,
            _ => inherited.and_then(|axis| transposed(network, node, axis)),
        };
        axes.extend(node.output(0).zip(axis));
    }
    // A value whose writer shows nothing has its channels where an elementwise reader has them.
    for node in network.nodes().rev().filter(|node| matches!(node.kind(), Kind::Function(_) | Kind::Clamp | Kind::Join))
    {
        if let Some(axis) = node.output(0).and_then(|output| axes.get(&output).copied()) {
            node.data_inputs().for_each(|(_, input)| _ = axes.entry(input).or_insert(axis));
        }
    }
    axes
}

/// Where a Transpose puts channels that it gets at `axis`.
fn transposed(network: &Network, node: &Node, axis: ChannelAxis) -> Option<ChannelAxis> {
    let order = match network.format {
        Format::Onnx => node.ints("perm").filter(|_| node.is("Transpose"))?.to_vec(),
        Format::Tflite => network.constant_input(node, 1).filter(|_| node.op == "TRANSPOSE")?.to_i64(),
    };
    let from = axis.position(order.len()) as i64;
    [ChannelAxis::Last, ChannelAxis::Second].into_iter().find(|to| order.get(to.position(order.len())) == Some(&from))
}

impl ChannelAxis {
    /// The axis's number among `rank` axes.
    pub fn position(self, rank: usize) -> usize {
        if self == Self::Second && rank > 1 { 1 } else { rank.saturating_sub(1) }
    }

    pub fn size(self, shape: &[usize]) -> usize {
        shape.get(self.position(shape.len())).copied().unwrap_or(1)
    }
}

/// A whole tensor without its padding, with the channels innermost, and their number.
pub fn channel_rows<'a>(view: View<'a>, axis: Option<ChannelAxis>, tokens: &Tokens) -> (Cow<'a, [f32]>, usize) {
    let (channels, run) = axis.map_or((1, 1), |axis| view.channel_layout(axis));
    if run > 1 {
        let mut rows = vec![0.0; view.data.len()];
        for (block, out) in view.data.chunks_exact(channels * run).zip(rows.chunks_exact_mut(channels * run)) {
            for (channel, values) in block.chunks_exact(run).enumerate() {
                out[channel..].iter_mut().step_by(channels).zip(values).for_each(|(out, &x)| *out = x);
            }
        }
        return (rows.into(), channels);
    }
    if tokens.rows(view.shape).is_none() {
        return (view.data.into(), channels);
    }
    let mut rows = Vec::new();
    tokens.each_real(view, |real| rows.extend_from_slice(real.data));
    (rows.into(), channels)
}
