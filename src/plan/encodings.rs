//! Decides which tensors are held as codes, and ties those that must share a scale.

use std::collections::{BTreeSet, HashMap};

use super::place::writes_floats;
use super::{Compute, Decision, Encoding, EncodingId, Plan, Site};
use crate::ir::operators::tflite::is_global_pool;
use crate::ir::{Kind, Node, ValueId};
use crate::scheme::Scheme;
use crate::target::Placement;
use crate::tensor::DType;

/// Encodings under construction, as a union-find forest.
struct Ties<'a> {
    site: &'a Site<'a>,
    encodings: Vec<Encoding>,
    parents: Vec<usize>,
    of_value: HashMap<(ValueId, Scheme), EncodingId>,
}

pub(super) fn assign(site: &Site<'_>, plan: &mut Plan) {
    let mut ties = Ties { site, encodings: Vec::new(), parents: Vec::new(), of_value: HashMap::new() };
    for node in site.network.nodes() {
        ties.keep_signed_codes(plan, node);
        let is_absorbed = node.input(0).is_some_and(|input| plan.absorbed.contains_key(&input));
        if let Some(scheme) = plan.compute(node).scheme().filter(|_| !is_absorbed) {
            ties.connect(plan, node, scheme);
        }
    }
    if site.target.placement == Placement::Inputs {
        ties.quantize_skips(plan);
    }
    ties.store_forced(plan);
    ties.finish(plan);
}

impl Ties<'_> {
    fn encoding(&mut self, value: ValueId, scheme: Scheme) -> EncodingId {
        *self.of_value.entry((value, scheme)).or_insert_with(|| {
            let pin = self.site.wishes.pins.get(&value).copied();
            self.encodings.push(Encoding { scheme, members: vec![value], fixed: None, pin });
            self.parents.push(self.parents.len());
            EncodingId(self.parents.len() - 1)
        })
    }

    fn root(&mut self, EncodingId(mut id): EncodingId) -> usize {
        while self.parents[id] != id {
            self.parents[id] = self.parents[self.parents[id]];
            id = self.parents[id];
        }
        id
    }

    /// Makes two encodings one, unless either has a scale that is not ours to choose.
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
        let (target, wish) = (self.site.target, self.site.wishes.of(node));
        let stored = node.input(0).and_then(|input| plan.stored.get(&input)).map(|id| self.encodings[id.0].scheme);
        let moves = matches!(node.kind(), Kind::Mover | Kind::Reshape) || node.is("MaxPool");
        if let Some(scheme) = stored.filter(|scheme| scheme.dtype() == DType::I8 && wish.calibrated() == Some(*scheme))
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
        let site = self.site;
        let operands = site.operands(node);
        for &(slot, value) in &operands {
            plan.reads.insert((node.id, slot), self.encoding(value, scheme));
        }
        let moves = matches!(node.kind(), Kind::Mover | Kind::Reshape | Kind::Resample | Kind::Lookup);
        let same_scale = moves || site.target.same_scale.contains(&node.op) && !is_global_pool(site.network, node);
        // Padding with a constant brings in a value that the input's range need not hold.
        let brings_values =
            node.kind() == Kind::Mover && node.input_values().filter(|&v| site.network[v].is_f32()).count() > 1;
        for result in site.results(node) {
            let is_pinned = site.wishes.pins.contains_key(&result);
            let wants_codes = |reader: &Node| {
                plan.compute(reader).scheme() == Some(scheme)
                    || reader.kind() == Kind::Clamp && site.wishes.of(reader).calibrated() == Some(scheme)
            };
            let is_read_as_codes = site.wiring.readers(result).iter().any(|(reader, _)| wants_codes(reader));
            let encoding = match operands.as_slice() {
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
                    // A kernel writes floats or codes, and the runtime would run a layer that needs both in floats.
                    None if writes_floats(site, node) && !is_read_as_codes => continue,
                    None => {
                        let own = self.encoding(result, scheme);
                        self.encodings[own.0].fixed = site.target.fixed_output(node, scheme);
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
        let site = self.site;
        let (clamp, slot) = site.wiring.sole_reader(result)?;
        let clamped = clamp.output(0).filter(|clamped| !site.findings.unmeasured.contains(clamped))?;
        let computes = matches!(writer.kind(), Kind::Weighted | Kind::Add | Kind::Sub | Kind::Mul);
        let is_clamp = slot == 0 && clamp.kind() == Kind::Clamp && site.network.clamp_bounds(clamp).is_some();
        let agrees = site.wishes.of(clamp).calibrated() == Some(scheme) || !site.wishes.of(clamp).scheme_is_overridden;
        let is_pinned = site.wishes.pins.contains_key(&result);
        (computes && is_clamp && agrees && !is_pinned).then_some((clamp, clamped))
    }

    /// Lets a residual Add read the codes that a layer reads, so that the runtime can fuse it.
    fn quantize_skips(&mut self, plan: &mut Plan) {
        for node in self.site.network.nodes().filter(|node| node.kind() == Kind::Add) {
            let Some(scheme) = self.site.wishes.of(node).calibrated() else { continue };
            for (slot, value) in self.site.operands(node) {
                if let Some(&encoding) = self.of_value.get(&(value, scheme)) {
                    plan.reads.insert((node.id, slot), encoding);
                }
            }
        }
    }

    /// Stores what the user asked for by name: pinned tensors, and the network's ends without `preserve-type`.
    fn store_forced(&mut self, plan: &mut Plan) {
        let site = self.site;
        let (inputs, outputs) = site.boundary();
        let ends: BTreeSet<_> = inputs.into_iter().chain(outputs).filter(|_| !plan.preserve_type).collect();
        for &value in ends.iter().chain(site.wishes.pins.keys()) {
            let writer = site.wiring.writer(value);
            let readers = site.wiring.readers(value);
            let is_read_as_codes = readers.iter().any(|(reader, slot)| plan.reads.contains_key(&(reader.id, *slot)));
            let neighbours = || writer.into_iter().chain(readers.iter().map(|(reader, _)| *reader));
            let wished = neighbours().find_map(|node| site.wishes.of(node).calibrated());
            let scheme = if ends.contains(&value) {
                wished.or(site.wishes.default.calibrated())
            } else {
                wished.filter(|_| !is_read_as_codes && neighbours().all(|n| site.wishes.of(n).calibrated().is_some()))
            };
            let must_stay = writer.and_then(Node::operator).is_some_and(|operator| operator.f32_outputs);
            let can_round = site.network[value].constant.is_none() && !site.findings.unmeasured.contains(&value);
            if let Some(scheme) = scheme.filter(|_| can_round && !must_stay && !plan.stored.contains_key(&value)) {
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
