//! Finds the sets of activations whose channels must share their factors.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use petgraph::unionfind::UnionFind;

use super::Context;
use crate::format::tflite;
use crate::ir::operators::Function;
use crate::ir::{GraphId, Kind, Linear, Node, ValueId, Wiring};
use crate::plan::Compute;
use crate::plan::ranges::gate_span;
use crate::target::Placement;
use crate::tensor::ChannelAxis;

/// A node and one of its input slots.
pub type Port<'a> = (&'a Node, usize);

/// Activations that are divided by factors that they share, and what has to change around them.
#[derive(Default)]
pub struct Group<'a> {
    pub members: Vec<Member>,
    /// How many factors there are to choose.
    pub variables: usize,
    /// Layers that write a member, with that member: their rows are divided.
    pub sources: Vec<(&'a Node, ValueId)>,
    /// Layers that read a member, with that member: their columns are multiplied.
    pub sinks: Vec<(&'a Node, ValueId)>,
    /// Per-channel constants that are divided by a member's factors.
    pub constants: Vec<(Port<'a>, ValueId)>,
    /// Members that nothing can divide for free, with the readers that get a divided copy.
    pub copied: BTreeMap<ValueId, Vec<Port<'a>>>,
    /// Readers that need the true values back.
    pub outsiders: Vec<Port<'a>>,
    /// Members that the network returns, and so needs back too.
    pub outputs: Vec<ValueId>,
    is_blocked: bool,
}

pub struct Member {
    pub value: ValueId,
    pub axis: ChannelAxis,
    /// The variable that is each channel's factor. A concatenation has those of its inputs, one after the other.
    pub variables: Vec<usize>,
}

impl Member {
    pub fn factors(&self, of_variable: &[f32]) -> Vec<f32> {
        self.variables.iter().map(|&variable| of_variable[variable]).collect()
    }
}

struct Finder<'a> {
    context: Context<'a>,
    wiring: &'a Wiring<'a>,
    /// Whether a float multiplication can run beside the integer kernels.
    has_floats: bool,
    groups: Vec<Group<'a>>,
    group_of: HashMap<ValueId, usize>,
    variables_of: HashMap<ValueId, Vec<usize>>,
    variables: UnionFind<usize>,
}

pub fn find<'a>(context: Context<'a>, wiring: &'a Wiring<'a>) -> Vec<Group<'a>> {
    let Context { network, plan, target, .. } = context;
    let has_floats = target.has_float_kernels() && (target.placement != Placement::Everywhere || plan.preserve_type);
    let (groups, group_of, variables_of) = Default::default();
    let mut finder =
        Finder { context, wiring, has_floats, groups, group_of, variables_of, variables: UnionFind::new(0) };
    network.entries.iter().flat_map(|&entry| &network[entry].nodes).for_each(|node| finder.visit(node));

    let bodies = network.live_graphs().into_iter().filter(|graph| !network.entries.contains(graph));
    let used_in =
        |body: GraphId| network[body].nodes.iter().flat_map(Node::input_values).chain(network[body].outputs.clone());
    let untouchable: HashSet<_> = bodies.flat_map(used_in).chain(plan.pins.keys().copied()).collect();
    let mut groups = finder.groups;
    for group in &mut groups {
        let members = || group.members.iter().map(|member| member.value);
        group.outputs =
            members().filter(|member| wiring.is_output(*member) && !group.copied.contains_key(member)).collect();
        group.is_blocked |= members().any(|member| untouchable.contains(&member));
        group.is_blocked |= !(group.outputs.is_empty() || has_floats && plan.preserve_type);
        let mut numbers = HashMap::new();
        for member in &mut group.members {
            for &variable in &finder.variables_of[&member.value] {
                let next = numbers.len();
                member.variables.push(*numbers.entry(finder.variables.find_mut(variable)).or_insert(next));
            }
        }
        group.variables = numbers.len();
    }
    let is_rounded = |group: &Group<'_>| {
        group.sinks.iter().any(|(sink, _)| plan.layers.contains_key(&sink.id))
            || group.members.iter().any(|member| plan.stored.contains_key(&member.value))
    };
    groups.retain(|group| !group.is_blocked && group.variables > 1 && is_rounded(group));
    groups
}

impl<'a> Finder<'a> {
    /// A value's shape on the samples and the number of its channel axis, if it has sensitivities for those channels.
    fn layout(&self, value: ValueId) -> Option<(&'a [usize], usize)> {
        let (shape, axis) = (&self.context.statistics.get(value)?.shape, self.context.axes.get(&value)?);
        (self.context.sensitivities.range(value)?.channels() == axis.size(shape))
            .then(|| (&shape[..], axis.position(shape.len())))
    }

    /// Whether a value has just the channels that a layer sees in it.
    fn has_channels(&self, value: ValueId, linear: &Linear, count: usize) -> bool {
        self.layout(value).is_some_and(|(shape, axis)| {
            axis == linear.channels.position(shape.len()) && shape.get(axis) == Some(&count)
        })
    }

    /// A layer whose weights can take factors. Shared weights would have to be stored once for each reader, and
    /// those that the file held as integers would be rounded a second time.
    fn scalable(&self, node: &Node) -> Option<Linear> {
        let Context { network, plan, .. } = self.context;
        let linear = network.linear(node).filter(|linear| !linear.is_transposed())?;
        let weight = node.input(linear.weight_slot)?;
        let was_quantized = node.domain == crate::ir::TFLITE_DOMAIN && tflite::quantization(&network[weight]).is_some();
        let readers = network.with_transposes(weight).flat_map(|weight| self.wiring.readers(weight));
        let is_kept = plan.layers.get(&node.id).is_some_and(|layer| layer.keeps_weights);
        (!plan.pins.contains_key(&weight) && !is_kept && !was_quantized && readers.count() == 1).then_some(linear)
    }

    fn visit(&mut self, node: &'a Node) {
        let (plan, linear) = (self.context.plan, self.scalable(node));
        let reads_channels = |finder: &Self, slot: usize, value| {
            let fits = |linear: &Linear| finder.has_channels(value, linear, linear.group_inputs() * linear.groups());
            linear.as_ref().is_some_and(|linear| slot == linear.input_slot && fits(linear))
        };
        for (slot, value) in node.data_inputs() {
            let is_layer_input = reads_channels(self, slot, value) && plan.layers.contains_key(&node.id);
            if is_layer_input || linear.is_none() && plan.reads.contains_key(&(node.id, slot)) {
                self.copy(value);
            }
        }
        let carried = if linear.is_some() { Vec::new() } else { self.carried_slots(node).unwrap_or_default() };
        for (slot, value) in node.inputs.iter().enumerate().filter_map(|(slot, input)| Some((slot, (*input)?))) {
            let Some(&index) = self.group_of.get(&value) else { continue };
            let is_sink = reads_channels(self, slot, value);
            let is_inside = is_sink || carried.contains(&slot);
            let group = &mut self.groups[index];
            group.sinks.extend(is_sink.then_some((node, value)));
            if let Some(readers) = group.copied.get_mut(&value) {
                readers.extend(is_inside.then_some((node, slot)));
            } else if !is_inside && node.kind() != Kind::Shape {
                // An integer reader would round the true values once more, and so undo the gain. A gate
                // can bear that, since it reads only a narrow interval.
                let rounds_again =
                    plan.reads.contains_key(&(node.id, slot)) || !self.has_floats && plan.stored.contains_key(&value);
                group.is_blocked |= rounds_again && gate_span(node).is_none();
                group.outsiders.push((node, slot));
            }
        }
        let Some(output) = node.output(0).filter(|&output| self.layout(output).is_some()) else { return };
        if let Some(linear) = linear {
            if self.has_channels(output, &linear, linear.rows()) {
                self.start(output).sources.push((node, output));
            }
        } else if !carried.is_empty() {
            self.carry(node, &carried, output);
        } else if let Some(slots) = self.factor_slots(node, output).filter(|_| !self.is_better_copied(output)) {
            self.start(output).constants.extend(slots.into_iter().map(|slot| ((node, slot), output)));
        }
    }

    fn start(&mut self, value: ValueId) -> &mut Group<'a> {
        let channels = self.layout(value).and_then(|(shape, axis)| shape.get(axis).copied()).unwrap_or(1);
        let variables = (0..channels).map(|_| self.variables.new_set()).collect();
        self.groups.push(Group::default());
        self.join(self.groups.len() - 1, value, variables)
    }

    fn join(&mut self, group: usize, value: ValueId, variables: Vec<usize>) -> &mut Group<'a> {
        self.group_of.insert(value, group);
        self.variables_of.insert(value, variables);
        self.groups[group].members.push(Member { value, axis: self.context.axes[&value], variables: Vec::new() });
        &mut self.groups[group]
    }

    /// Starts a group at a float value that a node quantizes and that belongs to none.
    fn copy(&mut self, value: ValueId) {
        // A value that the file has rounded already would be rounded again to other codes.
        let is_given = |writer: &Node| writer.kind() == Kind::Quantized;
        let is_float =
            !self.context.plan.stored.contains_key(&value) && !self.wiring.writer(value).is_some_and(is_given);
        let is_gate = self.wiring.writer(value).and_then(gate_span).is_some();
        if self.has_floats
            && is_float
            && !is_gate
            && self.layout(value).is_some()
            && !self.group_of.contains_key(&value)
        {
            self.start(value).copied.insert(value, Vec::new());
        }
    }

    /// The inputs whose factors pass through the node to its output.
    fn carried_slots(&self, node: &Node) -> Option<Vec<usize>> {
        let Context { network, plan, .. } = self.context;
        let operands = node.data_inputs().collect_vec();
        let is_member = |value| self.group_of.contains_key(&value);
        let &(slot, value) = operands.iter().find(|&&(_, value)| is_member(value))?;
        let ((shape, axis), (result, result_axis)) = (self.layout(value)?, self.layout(node.output(0)?)?);
        let is_alike = |(_, other): &(usize, ValueId)| {
            is_member(*other)
                && self.layout(*other).is_some_and(|(shape, axis)| (shape.len(), axis) == (result.len(), result_axis))
        };
        let channels = |(_, value): &(usize, ValueId)| self.variables_of[value].len();
        let keeps_channels = shape.get(axis) == result.get(result_axis);
        let keeps_axes = keeps_channels && (shape.len(), axis) == (result.len(), result_axis);
        let is_integer = plan.compute(node).scheme().is_some();
        let is_copied = |value: &ValueId| {
            self.group_of.get(value).is_some_and(|&group| self.groups[group].copied.contains_key(value))
        };
        let all = || Some(operands.iter().map(|&(slot, _)| slot).collect());
        let passes = match node.kind() {
            _ if !is_integer && operands.iter().any(|(_, value)| is_copied(value))
                || plan.compute(node) == Compute::Half =>
            {
                false
            }
            Kind::Clamp => {
                keeps_axes && network.clamp_bounds(node).is_some_and(|bounds| bounds.min == 0.0 && bounds.max > 0.0)
            }
            Kind::Function(Function::Homogeneous) => keeps_axes && slot == 0,
            Kind::Resample | Kind::Average => self.is_within_channels(node, shape, axis) && keeps_channels,
            // Only the axes of one element can come or go around the channels.
            Kind::Reshape => {
                keeps_channels
                    && shape.iter().product::<usize>() / shape[0] == shape[axis]
                    && result[result_axis + 1..].iter().all(|&size| size == 1)
            }
            Kind::Mul => is_integer && keeps_axes,
            Kind::Join if matches!(node.op.as_str(), "Concat" | "CONCATENATION") => {
                let is_along_channels = node.int("axis")?.rem_euclid(result.len() as i64) == result_axis as i64;
                return all().filter(|_| is_along_channels && operands.iter().all(is_alike));
            }
            Kind::Add | Kind::Sub if operands.iter().all(is_alike) => {
                return all().filter(|_| is_integer && keeps_channels && operands.iter().map(channels).all_equal());
            }
            Kind::Add | Kind::Sub => {
                keeps_axes
                    && operands.len() == 2
                    && operands.iter().any(|&(_, other)| self.is_per_channel(other, value))
            }
            _ => false,
        };
        passes.then(|| vec![slot])
    }

    /// Whether a pooling, resizing or averaging node leaves the channels apart. Pools expect them where their format
    /// has them; a mean says over which axes it goes.
    fn is_within_channels(&self, node: &Node, shape: &[usize], axis: usize) -> bool {
        let written = self.context.network.constant_input(node, 1).filter(|_| node.op.to_lowercase().contains("mean"));
        match node
            .ints("axes")
            .map(<[i64]>::to_vec)
            .or(written.map(|axes| axes.to_i64()))
            .filter(|_| node.kind() == Kind::Average)
        {
            Some(axes) => axes.iter().all(|reduced| reduced.rem_euclid(shape.len() as i64) != axis as i64),
            None => shape.len() > 2 && axis == if node.domain.is_empty() { 1 } else { shape.len() - 1 },
        }
    }

    /// Whether a constant, when it is broadcast against `value`, has one element for each of its channels.
    fn is_per_channel(&self, constant: ValueId, value: ValueId) -> bool {
        let constant = Some(&self.context.network[constant]).filter(|constant| constant.is_f32());
        let Some((constant, (shape, axis))) =
            constant.and_then(|constant| constant.constant.as_ref()).zip(self.layout(value))
        else {
            return false;
        };
        let own_axis = (axis + constant.shape().len()).checked_sub(shape.len());
        shape.get(axis) == Some(&constant.count())
            && own_axis.and_then(|axis| constant.shape().get(axis)) == Some(&constant.count())
    }

    /// The constants of a float node that end in a factor per channel: a layer norm, or its last Mul.
    fn factor_slots(&self, node: &Node, output: ValueId) -> Option<Vec<usize>> {
        let slots = || (0..node.inputs.len()).filter(|&slot| node.input(slot).is_some());
        let is_vector = |slot: &usize| node.input(*slot).is_some_and(|value| self.is_per_channel(value, output));
        match node.kind() {
            _ if self.context.plan.compute(node) != Compute::Float => None,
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
        let is_layer = |(reader, _): &(&Node, usize)| self.context.plan.layers.contains_key(&reader.id);
        self.has_floats && readers.iter().any(is_layer) && readers.iter().any(|(reader, _)| reader.kind() == Kind::Add)
    }

    fn carry(&mut self, node: &'a Node, slots: &[usize], output: ValueId) {
        let inputs = slots.iter().filter_map(|&slot| node.input(slot)).collect_vec();
        let mut variables = self.variables_of[&inputs[0]].clone();
        for other in &inputs[1..] {
            self.merge(self.group_of[&inputs[0]], self.group_of[other]);
            if node.kind() == Kind::Join {
                variables.extend(&self.variables_of[other]);
            } else {
                variables.iter().zip(&self.variables_of[other]).for_each(|(&a, &b)| _ = self.variables.union(a, b));
            }
        }
        let group = self.join(self.group_of[&inputs[0]], output, variables);
        if matches!(node.kind(), Kind::Add | Kind::Sub) {
            let biases = node.data_inputs().filter(|(slot, _)| !slots.contains(slot));
            group.constants.extend(biases.map(|(slot, _)| ((node, slot), output)));
        }
    }

    fn merge(&mut self, a: usize, b: usize) {
        let (kept, merged) = if self.groups[a].members.len() < self.groups[b].members.len() { (b, a) } else { (a, b) };
        if kept == merged {
            return;
        }
        let merged = std::mem::take(&mut self.groups[merged]);
        self.group_of.extend(merged.members.iter().map(|member| (member.value, kept)));
        let kept = &mut self.groups[kept];
        kept.members.extend(merged.members);
        kept.sources.extend(merged.sources);
        kept.sinks.extend(merged.sinks);
        kept.constants.extend(merged.constants);
        kept.copied.extend(merged.copied);
        kept.outsiders.extend(merged.outsiders);
        kept.is_blocked |= merged.is_blocked;
    }
}
