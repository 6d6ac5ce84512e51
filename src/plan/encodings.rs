//! Decides which tensors are held as codes, and ties those that must share a scale.

use std::collections::{BTreeSet, HashMap};

use super::fusions::Fusion;
use super::{Compute, Context, Decision, Encoding, EncodingId, Plan, given, masks};
use crate::error::Result;
use crate::format::tflite;
use crate::ir::operators::tflite::is_global_pool;
use crate::ir::{Kind, Node, TFLITE_DOMAIN, ValueId};
use crate::scheme::Scheme;
use crate::target::Placement;
use crate::tensor::DType;

/// Encodings under construction. Those that must share a scale are joined in a union-find forest.
struct Ties<'a> {
    context: &'a Context<'a>,
    encodings: Vec<Encoding>,
    parents: Vec<usize>,
    of_value: HashMap<(ValueId, Scheme), EncodingId>,
    /// The network's inputs and outputs that become codes.
    ends: BTreeSet<ValueId>,
}

pub(super) fn assign(context: &Context<'_>, plan: &mut Plan) -> Result<()> {
    let (inputs, outputs) = context.boundary();
    let ends = inputs.into_iter().chain(outputs).filter(|_| !plan.preserve_type).collect();
    let mut ties = Ties { context, encodings: Vec::new(), parents: Vec::new(), of_value: HashMap::new(), ends };
    if !plan.preserve_type && context.target.raw_pixels {
        ties.fix_pixel_inputs()?;
    }
    for node in context.network.nodes() {
        ties.keep_signed_codes(plan, node);
        let is_absorbed = node.input(0).is_some_and(|input| plan.absorbed.contains_key(&input));
        if let Some(scheme) = plan.compute(node).scheme().filter(|_| !is_absorbed) {
            ties.connect(plan, node, scheme);
        }
    }
    if context.target.placement == Placement::Inputs {
        ties.quantize_skips(plan);
    }
    if !context.target.has_float_kernels() {
        context.fusions.iter().for_each(|fusion| ties.give_one_scheme(plan, fusion));
    }
    ties.store_forced(plan);
    ties.finish(plan);
    Ok(())
}

impl Ties<'_> {
    fn encoding(&mut self, value: ValueId, scheme: Scheme) -> EncodingId {
        let unpadded = self.context.padded.unpadded.get(&value);
        let value = *unpadded.filter(|_| !self.context.requests.pins.contains_key(&value)).unwrap_or(&value);
        *self.of_value.entry((value, scheme)).or_insert_with(|| {
            let pin = self.context.requests.pins.get(&value).copied();
            let fixed = given::params(self.context, value, scheme).filter(|_| pin.is_none());
            self.encodings.push(Encoding { scheme, members: vec![value], fixed, pin });
            self.parents.push(self.parents.len());
            EncodingId(self.parents.len() - 1)
        })
    }

    /// MediaPipe Tasks feeds an unsigned image input its raw pixels, whatever scale the input declares.
    fn fix_pixel_inputs(&mut self) -> Result<()> {
        let context = self.context;
        for input in context.boundary().0.into_iter().filter(|input| !context.requests.pins.contains_key(input)) {
            if self.scheme_of_end(input) == Some(Scheme::QAsymmU8)
                && let Some(range) = tflite::metadata::pixel_range(context.network, input)?
            {
                let id = self.encoding(input, Scheme::QAsymmU8);
                self.encodings[id.0].fixed = Some(Scheme::QAsymmU8.params(range)?);
            }
        }
        Ok(())
    }

    /// The scheme of a network input or output that is held as codes: its nearest node's, or else the pipeline's.
    fn scheme_of_end(&self, end: ValueId) -> Option<Scheme> {
        let requests = self.context.requests;
        self.neighbours(end).find_map(|node| requests.of(node).calibrated()).or(requests.default.calibrated())
    }

    fn neighbours(&self, value: ValueId) -> impl Iterator<Item = &Node> {
        let wiring = self.context.wiring;
        wiring.writer(value).into_iter().chain(wiring.readers(value).iter().map(|(reader, _)| *reader))
    }

    fn root(&mut self, EncodingId(mut id): EncodingId) -> usize {
        while self.parents[id] != id {
            self.parents[id] = self.parents[self.parents[id]];
            id = self.parents[id];
        }
        id
    }

    /// Merges two encodings, unless a kernel or an override fixes the scale of either.
    fn merge(&mut self, a: EncodingId, b: EncodingId) {
        let (mut kept, mut merged) = (self.root(a), self.root(b));
        let is_free = |id: usize| self.encodings[id].fixed.is_none() && self.encodings[id].pin.is_none();
        if kept != merged && is_free(kept) && is_free(merged) {
            if self.encodings[kept].members.len() < self.encodings[merged].members.len() {
                std::mem::swap(&mut kept, &mut merged);
            }
            let members = std::mem::take(&mut self.encodings[merged].members);
            self.encodings[kept].members.extend(members);
            self.parents[merged] = kept;
        }
    }

    /// Lets a float node that only moves signed codes move them as they are, which loses nothing. ONNX Runtime
    /// would do the same by itself, and at opset 21 then refuses the nodes that it added.
    fn keep_signed_codes(&self, plan: &mut Plan, node: &Node) {
        let (target, request) = (self.context.target, self.context.requests.of(node));
        let stored = node.input(0).and_then(|input| match plan.stored.get(&input) {
            Some(id) => Some(self.encodings[id.0].scheme),
            None => self.context.wiring.writer(input).and_then(|_| self.forced_scheme(plan, input)),
        });
        let moves = matches!(node.kind(), Kind::Mover | Kind::Reshape) || node.is("MaxPool");
        if let Some(scheme) =
            stored.filter(|scheme| scheme.dtype() == DType::I8 && request.calibrated() == Some(*scheme))
            && moves
            && target.signed_branches_unfused
            && target.has_kernel(node, scheme)
            && plan.compute(node) == Compute::Float
        {
            let reason = "it moves the codes that it is given".to_owned();
            plan.nodes.insert(node.id, Decision { compute: Compute::Integer(scheme), reason });
        }
    }

    /// Gives an integer node's operands and results their encodings.
    fn connect(&mut self, plan: &mut Plan, node: &Node, scheme: Scheme) {
        let context = self.context;
        let mut operands = context.operands(node);
        let pads_with_mask = masks::pads_with_mask(context.network, node);
        if pads_with_mask {
            // The pad value is written in the input's encoding, where it saturates.
            let input = operands[0].1;
            operands.iter_mut().for_each(|(_, value)| *value = input);
        }
        let is_wide_product = node.kind() == Kind::Weighted && operands.len() == 2 && scheme.is_16_bit_integer();
        for &(slot, value) in &operands {
            let narrowed = context.target.second_factor.filter(|_| is_wide_product && slot == 1);
            plan.reads.insert((node.id, slot), self.encoding(value, narrowed.unwrap_or(scheme)));
        }
        let moves = matches!(node.kind(), Kind::Mover | Kind::Reshape | Kind::Resample | Kind::Lookup);
        let mut same_scale = moves || context.target.same_scale.contains(&node.op);
        // An average of many values is far smaller than they are, so their scale would be too coarse for it.
        if same_scale && is_global_pool(context.network, node) {
            plan.means.insert(node.id);
            same_scale = false;
        }
        // Padding with a constant brings in a value that the input's range need not hold.
        let brings_values =
            node.kind() == Kind::Mover && node.input_values().filter(|&v| context.network[v].is_f32()).count() > 1;
        for result in context.results(node) {
            if context.target.placement == Placement::Inputs && context.target.writes_floats(node) {
                continue;
            }
            let is_pinned = context.requests.pins.contains_key(&result);
            let is_free_clamp = |reader: &Node| {
                reader.kind() == Kind::Clamp && context.requests.of(reader).calibrated() == Some(scheme)
            };
            let wants_codes = |reader: &Node| plan.compute(reader).scheme() == Some(scheme) || is_free_clamp(reader);
            let is_read_as_codes = context.wiring.readers(result).iter().any(|(reader, _)| wants_codes(reader));
            let encoding = match operands.as_slice() {
                [(_, input), ..] if pads_with_mask && !is_pinned => self.encoding(*input, scheme),
                [(_, only)] if same_scale && !is_pinned && !brings_values => self.encoding(*only, scheme),
                _ if same_scale => {
                    let shared = self.encoding(result, scheme);
                    for &(slot, value) in &operands {
                        let own = self.encoding(value, scheme);
                        self.merge(shared, own);
                        plan.reads.insert((node.id, slot), shared);
                    }
                    shared
                }
                _ => match self.absorbable_clamp(node, result, scheme) {
                    Some((clamp, clamped)) => {
                        let shared = self.encoding(clamped, scheme);
                        let reason = "applied by the kernel before it".to_owned();
                        plan.nodes.insert(clamp.id, Decision { compute: Compute::Integer(scheme), reason });
                        plan.reads.insert((clamp.id, 0), shared);
                        plan.stored.insert(clamped, shared);
                        plan.absorbed.insert(result, clamped);
                        shared
                    }
                    // A kernel writes either floats or codes. The runtime would run a layer that needs both in floats.
                    None if context.target.writes_floats(node) && !is_read_as_codes => continue,
                    None => {
                        let own = self.encoding(result, scheme);
                        let fixed = &mut self.encodings[own.0].fixed;
                        *fixed = context.target.fixed_output(node, scheme).or(*fixed);
                        own
                    }
                },
            };
            self.of_value.insert((result, scheme), encoding);
            plan.stored.insert(result, encoding);
        }
    }

    /// The clamp, and its output, that alone reads a result and can be left to the writer's kernel.
    fn absorbable_clamp<'a>(&self, writer: &Node, result: ValueId, scheme: Scheme) -> Option<(&'a Node, ValueId)>
    where
        Self: 'a,
    {
        let context = self.context;
        let (clamp, slot) = context.wiring.sole_reader(result)?;
        let clamped = clamp.output(0).filter(|clamped| !context.constraints.unmeasured.contains(clamped))?;
        let computes = matches!(writer.kind(), Kind::Weighted | Kind::Add | Kind::Sub | Kind::Mul);
        let is_clamp = slot == 0 && clamp.kind() == Kind::Clamp && context.network.clamp_bounds(clamp).is_some();
        let agrees =
            context.requests.of(clamp).calibrated() == Some(scheme) || !context.requests.of(clamp).scheme_is_overridden;
        let is_pinned = context.requests.pins.contains_key(&result);
        // In TFLite it remains an integer operator of its own, unless the writer has an option for it.
        let can_run = clamp.domain != TFLITE_DOMAIN
            || context.target.has_kernel(clamp, scheme)
            || tflite::fuse(writer, clamp).is_some();
        (computes && is_clamp && agrees && can_run && !is_pinned).then_some((clamp, clamped))
    }

    /// Rounds the skip input of each residual Add, without which the runtime cannot merge the Add into a convolution.
    fn quantize_skips(&mut self, plan: &mut Plan) {
        let context = self.context;
        let is_convolution = |node: &Node| context.network.linear(node).is_some_and(|linear| linear.window.is_some());
        for node in context.network.nodes().filter(|node| node.kind() == Kind::Add && !context.tail.contains(&node.id))
        {
            let Some(scheme) = context.requests.of(node).calibrated() else { continue };
            let operands = context.operands(node);
            let from_convolution = |&&(_, value): &&(usize, ValueId)| {
                let writer = context.wiring.writer(value).filter(|_| context.wiring.sole_reader(value).is_some());
                writer.is_some_and(|writer| is_convolution(writer) && plan.compute(writer).scheme().is_some())
            };
            let merged = operands.iter().find(from_convolution).copied();
            for &(slot, value) in operands.iter().filter(|&&operand| Some(operand) != merged) {
                let is_measured =
                    context.network[value].constant.is_none() && !context.constraints.unmeasured.contains(&value);
                if merged.is_some() && is_measured || self.of_value.contains_key(&(value, scheme)) {
                    plan.reads.insert((node.id, slot), self.encoding(value, scheme));
                }
            }
        }
    }

    /// A pattern that becomes one integer kernel must read and write the same type, so both ends get the wider one.
    fn give_one_scheme(&mut self, plan: &mut Plan, fusion: &Fusion<'_>) {
        let wiring = self.context.wiring;
        let is_inside = |reader: &Node| fusion.nodes.iter().any(|node| node.id == reader.id);
        let mut results = fusion.nodes.iter().flat_map(|node| node.output_values());
        let output = results.find(|&result| !wiring.readers(result).iter().any(|(reader, _)| is_inside(reader)));
        let (Some(output), Some(&input)) = (output, plan.stored.get(&fusion.input)) else { return };
        let reads = wiring.readers(output).iter().filter_map(|(reader, slot)| plan.reads.get(&(reader.id, *slot)));
        let schemes: BTreeSet<_> = reads.chain([&input]).map(|id| self.encodings[id.0].scheme).collect();
        let is_float = fusion.nodes.iter().all(|node| plan.compute(node) == Compute::Float);
        if let Some(&wide) = schemes.iter().find(|scheme| scheme.is_16_bit_integer())
            && schemes.len() > 1
            && is_float
        {
            for (reader, slot) in wiring.readers(fusion.input).iter().filter(|(reader, _)| is_inside(reader)) {
                plan.reads.insert((reader.id, *slot), self.encoding(fusion.input, wide));
            }
            plan.stored.insert(output, self.encoding(output, wide));
        }
    }

    /// The scheme of a value that the user asked for by name: a pinned tensor, or an end without `preserve-type`.
    fn forced_scheme(&self, plan: &Plan, value: ValueId) -> Option<Scheme> {
        let context = self.context;
        let scheme = if self.ends.contains(&value) {
            self.scheme_of_end(value)
        } else {
            context.requests.pins.get(&value)?;
            let readers = context.wiring.readers(value);
            let is_read_as_codes = readers.iter().any(|(reader, slot)| plan.reads.contains_key(&(reader.id, *slot)));
            let requested: Option<Vec<_>> =
                self.neighbours(value).map(|node| context.requests.of(node).calibrated()).collect();
            requested.and_then(|schemes| schemes.first().copied()).filter(|_| !is_read_as_codes)
        };
        let writer = context.wiring.writer(value);
        let must_stay = writer.and_then(Node::operator).is_some_and(|operator| operator.f32_outputs);
        let can_round = context.network[value].constant.is_none() && !context.constraints.unmeasured.contains(&value);
        scheme.filter(|_| can_round && !must_stay)
    }

    fn store_forced(&mut self, plan: &mut Plan) {
        for &value in self.ends.clone().iter().chain(self.context.requests.pins.keys()) {
            if let Some(scheme) = self.forced_scheme(plan, value).filter(|_| !plan.stored.contains_key(&value)) {
                plan.stored.insert(value, self.encoding(value, scheme));
            }
        }
    }

    /// Keeps the encodings that are in use, numbered afresh.
    fn finish(mut self, plan: &mut Plan) {
        let mut numbers = HashMap::new();
        for id in plan.stored.values_mut().chain(plan.reads.values_mut()) {
            let root = self.root(*id);
            *id = *numbers.entry(root).or_insert_with(|| {
                plan.encodings.push(self.encodings[root].clone());
                EncodingId(plan.encodings.len() - 1)
            });
        }
    }
}
