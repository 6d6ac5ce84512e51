//! Finds the sets of activations that must share their channels' factors.

use std::collections::{HashMap, HashSet};

use crate::format::tflite;
use crate::ir::operators::Function;
use crate::ir::{Format, GraphId, Kind, Linear, Network, Node, ValueId, Wiring};
use crate::plan::ranges::gate_span;
use crate::plan::{Compute, Plan};
use crate::target::{Placement, Target};
use crate::tensor::ChannelAxis;

/// A node and one of its input slots.
pub type Port<'a> = (&'a Node, usize);

/// Activations that are all divided by one factor per channel, and what has to change around them.
#[derive(Default)]
pub struct Group<'a> {
    pub members: Vec<(ValueId, ChannelAxis)>,
    /// Layers that write a member: their rows are divided.
    pub sources: Vec<(&'a Node, Linear)>,
    /// Layers that read a member: their columns are multiplied.
    pub sinks: Vec<(&'a Node, Linear)>,
    /// Per-channel constants that are divided.
    pub constants: Vec<Port<'a>>,
    /// Members that nothing can divide for free, with the readers that get a multiplied copy.
    pub copied: Vec<(ValueId, Vec<Port<'a>>)>,
    /// Readers that need the true values back.
    pub outsiders: Vec<Port<'a>>,
    /// Members that the network returns, and so needs back too.
    pub outputs: Vec<ValueId>,
    /// Members that are clamped from above, and the bound.
    pub ceilings: Vec<(ValueId, f32)>,
    is_blocked: bool,
}

struct Finder<'a> {
    network: &'a Network,
    wiring: &'a Wiring<'a>,
    plan: &'a Plan,
    /// Whether a float multiplication can run beside the integer kernels.
    has_floats: bool,
    groups: Vec<Group<'a>>,
    group_of: HashMap<ValueId, usize>,
    axes: HashMap<ValueId, ChannelAxis>,
}

pub fn find<'a>(network: &'a Network, wiring: &'a Wiring<'a>, plan: &'a Plan, target: &Target) -> Vec<Group<'a>> {
    let has_floats = target.placement != Placement::Everywhere;
    let (groups, group_of, axes) = Default::default();
    let mut finder = Finder { network, wiring, plan, has_floats, groups, group_of, axes };
    network.entries.iter().flat_map(|&entry| &network[entry].nodes).for_each(|node| finder.visit(node));

    let bodies = network.live_graphs().into_iter().filter(|graph| !network.entries.contains(graph));
    let used_in =
        |body: GraphId| network[body].nodes.iter().flat_map(Node::input_values).chain(network[body].outputs.clone());
    let untouchable: HashSet<_> = bodies.flat_map(used_in).chain(plan.pins.keys().copied()).collect();
    let mut groups = finder.groups;
    for group in &mut groups {
        let members = || group.members.iter().map(|&(member, _)| member);
        let is_copied = |member| group.copied.iter().any(|&(value, _)| value == member);
        group.outputs = members().filter(|&member| wiring.is_output(member) && !is_copied(member)).collect();
        group.is_blocked |= members().any(|member| untouchable.contains(&member));
        group.is_blocked |= !(group.outputs.is_empty() || has_floats && plan.preserve_type);
    }
    let is_rounded = |group: &Group<'_>| {
        group.sinks.iter().any(|(sink, _)| plan.layers.contains_key(&sink.id))
            || group.members.iter().any(|(member, _)| plan.stored.contains_key(member))
    };
    groups.retain(|group| !group.is_blocked && is_rounded(group));
    groups
}

impl<'a> Finder<'a> {
    fn visit(&mut self, node: &'a Node) {
        let is_plain = |linear: &Linear| {
            let is_pinned = node.input(linear.weight_slot).is_some_and(|weight| {
                // Weights that the file held as integers would be rounded a second time.
                self.plan.pins.contains_key(&weight)
                    || self.network.format == Format::Tflite && tflite::quantization(&self.network[weight]).is_some()
            });
            !linear.is_transposed() && !is_pinned
        };
        let linear = self.network.linear(node).filter(is_plain);
        self.copy_inputs(node, linear.as_ref());
        let carried = if linear.is_some() { Vec::new() } else { self.carried_slots(node) };
        for (slot, value) in node.inputs.iter().enumerate().filter_map(|(slot, input)| Some((slot, (*input)?))) {
            let Some(&index) = self.group_of.get(&value) else { continue };
            let sink =
                linear.as_ref().filter(|linear| slot == linear.input_slot && linear.channels == self.axes[&value]);
            let is_inside = sink.is_some() || carried.contains(&slot);
            let group = &mut self.groups[index];
            group.sinks.extend(sink.map(|linear| (node, linear.clone())));
            if let Some((_, readers)) = group.copied.iter_mut().find(|(copied, _)| *copied == value) {
                readers.extend(is_inside.then_some((node, slot)));
            } else if !is_inside && node.kind() != Kind::Shape {
                // An integer reader would round the true values once more, and so undo the gain. A gate
                // can bear that, since it reads only a narrow interval.
                let rounds_again = self.plan.reads.contains_key(&(node.id, slot))
                    || !self.has_floats && self.plan.stored.contains_key(&value);
                group.is_blocked |= rounds_again && gate_span(node).is_none();
                group.outsiders.push((node, slot));
            }
        }
        let Some(output) = node.output(0).filter(|&output| self.network[output].is_f32()) else { return };
        if let Some(linear) = linear {
            self.start(output, linear.channels).sources.push((node, linear));
        } else if !carried.is_empty() {
            self.carry(node, &carried, output);
        } else if let Some(slots) = self.factor_slots(node).filter(|_| !self.is_better_copied(output)) {
            self.start(output, ChannelAxis::Last).constants.extend(slots.into_iter().map(|slot| (node, slot)));
        } else if matches!(node.kind(), Kind::Function(_) | Kind::Mul | Kind::Add | Kind::Clamp) {
            let axis = node.input_values().find_map(|input| self.axes.get(&input).copied());
            self.axes.extend(axis.map(|axis| (output, axis)));
        }
    }

    fn start(&mut self, value: ValueId, axis: ChannelAxis) -> &mut Group<'a> {
        self.group_of.insert(value, self.groups.len());
        self.axes.insert(value, axis);
        self.groups.push_mut(Group { members: vec![(value, axis)], ..Group::default() })
    }

    /// Starts a group at each float input that a node quantizes and that belongs to none.
    fn copy_inputs(&mut self, node: &'a Node, linear: Option<&Linear>) {
        for (slot, value) in node.data_inputs() {
            let layer = linear.filter(|linear| linear.input_slot == slot && self.plan.layers.contains_key(&node.id));
            let is_quantized = layer.is_some() || self.plan.reads.contains_key(&(node.id, slot));
            let is_float = !self.plan.stored.contains_key(&value) && self.network[value].constant.is_none();
            let is_gate = self.wiring.writer(value).and_then(gate_span).is_some();
            let axis = layer.map(|linear| linear.channels).or_else(|| self.axes.get(&value).copied());
            if let Some(axis) = axis.filter(|_| self.has_floats && is_quantized && is_float && !is_gate)
                && !self.group_of.contains_key(&value)
            {
                self.start(value, axis).copied.push((value, Vec::new()));
            }
        }
    }

    /// The inputs whose factors pass through the node to its output.
    fn carried_slots(&self, node: &Node) -> Vec<usize> {
        let operands: Vec<_> = node.data_inputs().collect();
        let is_member = |value| self.group_of.contains_key(&value);
        let Some(&(slot, value)) = operands.iter().find(|&&(_, value)| is_member(value)) else { return Vec::new() };
        let is_integer = self.plan.compute(node).scheme().is_some();
        let is_copied = self.groups[self.group_of[&value]].copied.iter().any(|&(copied, _)| copied == value);
        let passes = match node.kind() {
            _ if is_copied && !is_integer || self.plan.compute(node) == Compute::Half => false,
            Kind::Clamp => self.network.clamp_bounds(node).is_some_and(|bounds| bounds.min == 0.0 && bounds.max > 0.0),
            Kind::Function(Function::Homogeneous) => slot == 0,
            Kind::Resample | Kind::Average => self.axes[&value] == self.spatial_convention(),
            Kind::Reshape => self.wiring.writer(value).is_some_and(|writer| writer.kind() == Kind::Average),
            Kind::Mul => is_integer,
            Kind::Add | Kind::Sub => {
                let is_bias = |&(_, other): &(usize, ValueId)| self.is_per_channel(other, self.axes[&value]);
                let is_alike =
                    |&(_, other): &(usize, ValueId)| is_member(other) && self.axes[&other] == self.axes[&value];
                if is_integer && operands.iter().all(is_alike) {
                    return operands.iter().map(|&(slot, _)| slot).collect();
                }
                operands.len() == 2 && operands.iter().any(is_bias)
            }
            _ => false,
        };
        if passes { vec![slot] } else { Vec::new() }
    }

    /// Where the format's pooling operators expect channels.
    fn spatial_convention(&self) -> ChannelAxis {
        if self.network.format == Format::Onnx { ChannelAxis::Second } else { ChannelAxis::Last }
    }

    fn is_per_channel(&self, value: ValueId, axis: ChannelAxis) -> bool {
        let Some(constant) = self.network[value].constant.as_ref().filter(|_| self.network[value].is_f32()) else {
            return false;
        };
        let is_last = constant.shape().last() == Some(&constant.count());
        constant.count() > 1 && constant.shape().contains(&constant.count()) && is_last == (axis == ChannelAxis::Last)
    }

    /// The constants of a float node that end in a factor per channel: a layer norm, or its last Mul.
    fn factor_slots(&self, node: &Node) -> Option<Vec<usize>> {
        let slots = || (0..node.inputs.len()).filter(|&slot| node.input(slot).is_some());
        let is_vector =
            |slot: &usize| node.input(*slot).is_some_and(|value| self.is_per_channel(value, ChannelAxis::Last));
        match node.kind() {
            _ if self.plan.compute(node) != Compute::Float => None,
            Kind::Mul => slots().find(is_vector).map(|slot| vec![slot]),
            _ if node.is("LayerNormalization") && slots().skip(1).all(|slot| is_vector(&slot)) => {
                Some(slots().skip(1).collect())
            }
            _ => None,
        }
    }

    /// A residual needs a layer norm's true values, so scaling costs one Mul either way. A scaled copy can
    /// leave its outlier channels out.
    fn is_better_copied(&self, output: ValueId) -> bool {
        let shift = self.wiring.sole_reader(output).filter(|(add, _)| add.kind() == Kind::Add);
        let readers = self.wiring.readers(shift.and_then(|(add, _)| add.output(0)).unwrap_or(output));
        let is_layer = |(reader, _): &(&Node, usize)| self.plan.layers.contains_key(&reader.id);
        self.has_floats && readers.iter().any(is_layer) && readers.iter().any(|(reader, _)| reader.kind() == Kind::Add)
    }

    fn carry(&mut self, node: &'a Node, slots: &[usize], output: ValueId) {
        let inputs: Vec<_> = slots.iter().filter_map(|&slot| node.input(slot)).collect();
        for &other in &inputs[1..] {
            self.merge(self.group_of[&inputs[0]], self.group_of[&other]);
        }
        let index = self.group_of[&inputs[0]];
        let flattens = node.kind() == Kind::Reshape && self.network[output].rank().is_none_or(|rank| rank == 2);
        let axis = if flattens { ChannelAxis::Last } else { self.axes[&inputs[0]] };
        self.group_of.insert(output, index);
        self.axes.insert(output, axis);
        let group = &mut self.groups[index];
        group.members.push((output, axis));
        if matches!(node.kind(), Kind::Add | Kind::Sub) {
            group
                .constants
                .extend(node.data_inputs().filter(|(slot, _)| !slots.contains(slot)).map(|(slot, _)| (node, slot)));
        }
        let ceiling = self.network.clamp_bounds(node).map(|bounds| bounds.max).filter(|&max| max < f32::MAX);
        group.ceilings.extend(ceiling.map(|ceiling| (output, ceiling)));
    }

    fn merge(&mut self, a: usize, b: usize) {
        let (kept, merged) = if self.groups[a].members.len() < self.groups[b].members.len() { (b, a) } else { (a, b) };
        if kept == merged {
            return;
        }
        let merged = std::mem::take(&mut self.groups[merged]);
        self.group_of.extend(merged.members.iter().map(|&(member, _)| (member, kept)));
        let kept = &mut self.groups[kept];
        kept.members.extend(merged.members);
        kept.sources.extend(merged.sources);
        kept.sinks.extend(merged.sinks);
        kept.constants.extend(merged.constants);
        kept.copied.extend(merged.copied);
        kept.outsiders.extend(merged.outsiders);
        kept.ceilings.extend(merged.ceilings);
        kept.is_blocked |= merged.is_blocked;
    }
}
