//! Infers what an output holds. In doubt it holds values, which are judged most strictly.

use std::collections::HashSet;

use itertools::Itertools;

use super::profile::{Profile, Traits, rows};
use crate::calibrate::{Axes, SelectionKind, Tokens};
use crate::ir::operators::Function;
use crate::ir::{Format, Kind, Network, Node, ValueId, Wiring};
use crate::settings::{Limits, OutputKind};
use crate::tensor::{ChannelAxis, Tensor};

/// Regression heads are seldom this wide, and vocabularies seldom narrower.
const MANY_CLASSES: usize = 100;
/// An axis this long, beside a shorter one, counts positions.
const MANY_POSITIONS: usize = 1024;

/// An output of the network, or an inner tensor that is judged like one.
pub struct Judged {
    pub value: ValueId,
    pub name: String,
    pub kind: OutputKind,
    pub inferred: bool,
    pub limits: Limits,
    /// Whether the samples' labels are its classes.
    pub is_labelled: bool,
    /// Whether its scores decide an integer output.
    pub decides_ids: bool,
    /// Whether it is computed from floats, so that quantization can change it.
    pub depends_on_floats: bool,
    /// One for each axis that may hold its channels; never empty.
    pub profiles: Vec<Profile>,
    /// Of its values after a sigmoid, where those count or might.
    pub after_sigmoid: Option<Profile>,
}

/// What inference draws on.
pub struct Evidence<'a> {
    pub network: &'a Network,
    pub wiring: &'a Wiring<'a>,
    pub axes: &'a Axes,
    pub value: ValueId,
    /// The float output on some samples.
    pub seen: Vec<(&'a Tensor, &'a Tokens)>,
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

impl Evidence<'_> {
    /// The node that computed the values, before any that only rearranged them.
    fn origin(&self) -> Option<&Node> {
        let writer = |value: ValueId| {
            // The branches of an If compute the same thing, as in a decoder with and without its cache.
            let in_branch = |&value: &ValueId| {
                let node = self.wiring.writer(value).filter(|node| node.is("If"))?;
                let position = node.outputs.iter().position(|output| *output == Some(value))?;
                self.network[node.bodies().next()?].outputs.get(position).copied()
            };
            self.wiring.writer(std::iter::successors(Some(value), in_branch).last()?)
        };
        let mut writers = std::iter::successors(writer(self.value), |node| writer(node.input(0)?));
        writers.find(|node| !matches!(node.kind(), Kind::Reshape | Kind::Mover))
    }

    /// The nodes that compute the output, back to the last layers and with them.
    fn head(&self) -> Vec<&Node> {
        let (mut pending, mut seen, mut nodes) = (vec![self.value], HashSet::new(), Vec::new());
        while let Some(value) = pending.pop() {
            let Some(writer) = self.wiring.writer(value).filter(|node| seen.insert(node.id)) else { continue };
            if writer.kind() != Kind::Weighted {
                pending.extend(writer.input_values());
            }
            nodes.push(writer);
        }
        nodes
    }

    fn traits(&self) -> Traits {
        let is_probability = |node: &Node| matches!(node.kind(), Kind::Softmax | Kind::Function(Function::Sigmoid));
        Traits {
            is_rectified: self.origin().is_some_and(|node| node.kind() == Kind::Clamp),
            has_probabilities: self.head().into_iter().any(is_probability),
        }
    }

    /// An axis that is longer than all the last layers' channels together counts positions, such as a detector's anchors.
    fn most_channels(&self) -> usize {
        let layers = self.head().into_iter().filter(|node| node.kind() == Kind::Weighted);
        let widths = layers.map(|layer| self.network.linear(layer).map_or(MANY_POSITIONS, |linear| linear.outputs()));
        widths.sum1::<usize>().unwrap_or(MANY_POSITIONS).min(MANY_POSITIONS)
    }

    fn depends_on_floats(&self) -> bool {
        let (mut pending, mut seen) = (vec![self.value], HashSet::new());
        while let Some(value) = pending.pop() {
            let writer = self.wiring.writer(value).filter(|node| node.kind() != Kind::Shape && seen.insert(node.id));
            if self.network[value].is_f32() || writer.is_some_and(|node| node.bodies().next().is_some()) {
                return true;
            }
            pending.extend(writer.into_iter().flat_map(Node::input_values));
        }
        false
    }

    fn shape(&self) -> &[usize] {
        self.seen
            .iter()
            .map(|(output, _)| output)
            .max_by_key(|output| output.count())
            .map_or(&[], |output| output.shape())
    }

    fn is_steady(&self, axis: ChannelAxis) -> bool {
        self.seen
            .iter()
            .filter(|(output, _)| output.count() > 0)
            .map(|(output, _)| axis.size(output.shape()))
            .all_equal()
    }

    /// The axis of an output that holds one row of scores for each input.
    pub fn row_axis(&self) -> Option<ChannelAxis> {
        let shape = self.shape();
        let long = (usize::from(shape.len() > 1)..shape.len()).filter(|&axis| shape[axis] > 1).exactly_one().ok()?;
        // One score for each position, as detectors write it, is no row of classes.
        let is_per_position = matches!(shape, [_, _, 1]);
        let is_there = |axis: &ChannelAxis| axis.position(shape.len()) == long && self.is_steady(*axis);
        [ChannelAxis::Last, ChannelAxis::Second].into_iter().find(is_there).filter(|_| !is_per_position)
    }

    /// The axis over which the output's own Softmax normalizes, or over which an ArgMax reads it.
    fn softmax_axis(&self) -> Option<ChannelAxis> {
        let is_softmax =
            |node: &&Node| node.kind() == Kind::Softmax || ["LogSoftmax", "LOG_SOFTMAX"].contains(&node.op.as_str());
        let own = self.wiring.writer(self.value).filter(is_softmax);
        let Some(node) = own.or_else(|| self.top_class_reader()) else {
            return self.origin().filter(is_softmax).and_then(|_| self.row_axis());
        };
        let rank = self.shape().len() as i64;
        let written = self.network.constant_input(node, 1).and_then(|axis| axis.to_i64().first().copied());
        let default = if own.is_some() { -1 } else { 0 };
        let axis = node.int("axis").or(written).unwrap_or(default).rem_euclid(rank.max(1)) as usize;
        let is_there =
            |candidate: &ChannelAxis| candidate.position(rank as usize) == axis && self.is_steady(*candidate);
        [ChannelAxis::Last, ChannelAxis::Second].into_iter().find(is_there).filter(|axis| axis.size(self.shape()) > 1)
    }

    fn top_class_reader(&self) -> Option<&Node> {
        let mut readers = self.wiring.readers(self.value).iter().map(|(reader, _)| *reader);
        readers.find(|reader| {
            SelectionKind::of(reader) == Some(SelectionKind::TopClass) && !reader.op.to_lowercase().contains("min")
        })
    }

    /// Every axis that may hold the channels. A drowned channel shows along the right one, so a doubt costs nothing.
    fn channel_axes(&self) -> Vec<Option<ChannelAxis>> {
        let shape = self.shape();
        let is_joined = self.wiring.writer(self.value).is_some_and(|writer| writer.kind() == Kind::Join);
        let candidates = match self.axes.get(&self.value).filter(|_| !is_joined) {
            Some(&known) => vec![known],
            None if shape.len() > 2 => vec![ChannelAxis::Second, ChannelAxis::Last],
            None => vec![ChannelAxis::Last],
        };
        let shortest = candidates.iter().map(|axis| axis.size(shape)).min().unwrap_or(0);
        let longest = self.most_channels().max(shortest);
        let is_plausible = |axis: &ChannelAxis| self.is_steady(*axis) && axis.size(shape) <= longest;
        let axes = candidates.iter().copied().filter(is_plausible).map(Some).collect_vec();
        // One long row whose channels no layer shows is a signal over time.
        let is_signal = !self.axes.contains_key(&self.value) && shape.len() < 3 && shortest > 4 * MANY_POSITIONS;
        if axes.is_empty() || is_signal { vec![None] } else { axes }
    }

    fn profile(&self, axis: Option<ChannelAxis>, map: fn(f32) -> f32, traits: Traits) -> Profile {
        let mapped =
            |&(output, tokens): &(&Tensor, &Tokens)| rows(output, axis, tokens).0.into_iter().map(map).collect();
        let width = axis.map_or(1, |axis| axis.size(self.shape())).max(1);
        Profile::new(&self.seen.iter().map(mapped).collect_vec(), axis, width, traits)
    }

    /// `expects_classes` says that labels or a limit on classes were given, and that no earlier output took them.
    pub fn infer(&self, expects_classes: bool) -> OutputKind {
        let shape = self.shape();
        let is_vocabulary = |node: &Node| {
            let table = node.data_inputs().next().and_then(|(_, table)| self.network[table].constant.as_ref());
            node.kind() == Kind::Lookup
                && table.is_some_and(|table| table.shape().len() == 2 && table.shape().first() == shape.last())
        };
        let is_layer = self.origin().is_some_and(|node| matches!(node.kind(), Kind::Weighted | Kind::Add));
        let name = self.network[self.value].name.to_lowercase();
        let is_named = ["logit", "class", "score", "prob"].iter().any(|word| name.contains(word));
        // Each result of a sigmoid is a decision of its own, so their order says nothing.
        let is_sigmoid = self.origin().is_some_and(|node| node.kind() == Kind::Function(Function::Sigmoid));
        let looks_like_classes = |axis: ChannelAxis| {
            (is_named && !is_sigmoid || is_layer && axis.size(shape) >= MANY_CLASSES)
                && self.profile(Some(axis), |x| x, Traits::default()).could_be_classes()
        };
        match self.row_axis() {
            _ if self.seen.iter().any(|(output, _)| !output.dtype().is_float()) => OutputKind::Ids,
            _ if is_layer
                && is_named
                && shape.len() == 3
                && shape[2] >= MANY_CLASSES
                && self.network.nodes().any(is_vocabulary) =>
            {
                OutputKind::Tokens
            }
            _ if self.softmax_axis().is_some() => OutputKind::Classes,
            Some(axis) if expects_classes || looks_like_classes(axis) => OutputKind::Classes,
            _ if self
                .origin()
                .is_some_and(|node| ["LpNormalization", "L2_NORMALIZATION"].contains(&node.op.as_str())) =>
            {
                OutputKind::Embedding
            }
            _ => OutputKind::Values,
        }
    }

    pub fn judged(&self, given: Option<OutputKind>, limits: Limits, expects_classes: bool) -> Judged {
        let (kind, traits) = (given.unwrap_or_else(|| self.infer(expects_classes)), self.traits());
        let by_format = if self.network.format == Format::Onnx && self.shape().len() > 3 {
            ChannelAxis::Second
        } else {
            ChannelAxis::Last
        };
        let axes = match kind {
            OutputKind::Classes => {
                let known = self.softmax_axis().or(self.row_axis()).or(self.axes.get(&self.value).copied());
                vec![Some(known.unwrap_or(by_format))]
            }
            OutputKind::Embedding => vec![Some(self.row_axis().unwrap_or(ChannelAxis::Last))],
            OutputKind::Tokens => vec![Some(ChannelAxis::Last)],
            OutputKind::Ids | OutputKind::Ignored => vec![None],
            OutputKind::Logits | OutputKind::Values => self.channel_axes(),
        };
        let axes = axes.into_iter().map(|axis| axis.filter(|&axis| self.is_steady(axis)));
        let profiles = axes.map(|axis| self.profile(axis, |x| x, traits)).collect_vec();
        let may_be_logits = given.is_none() && kind == OutputKind::Values && profiles[0].could_be_logits();
        let probabilities = Traits { is_rectified: false, has_probabilities: true };
        Judged {
            value: self.value,
            name: self.network[self.value].name.clone(),
            kind,
            inferred: given.is_none(),
            limits,
            is_labelled: expects_classes && kind == OutputKind::Classes && self.row_axis().is_some(),
            decides_ids: self.top_class_reader().is_some(),
            depends_on_floats: self.depends_on_floats(),
            after_sigmoid: (kind == OutputKind::Logits || may_be_logits)
                .then(|| self.profile(None, sigmoid, probabilities)),
            profiles,
        }
    }
}
