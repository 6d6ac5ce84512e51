//! Checks the settings, and resolves them and their overrides into a request for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use itertools::Itertools;

use super::{Constraints, RangeOverride};
use crate::error::{Error, Result, nearest};
use crate::format::tflite;
use crate::ir::{Format, Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::scheme::{Range, Scheme};
use crate::settings::{Activations, Granularity, InputId, Override, Settings};
use crate::target::Target;

/// What the user asks of one node, before the target's limits apply.
#[derive(Debug, Clone)]
pub struct Request {
    pub scheme: Scheme,
    pub activations: Activations,
    pub bits: u8,
    pub granularity: Granularity,
    pub block_size: usize,
    /// Why it differs from the `[quantize]` table, if it does.
    pub reason: Option<String>,
    pub scheme_is_overridden: bool,
    pub bits_are_overridden: bool,
}

pub struct Requests {
    pub default: Request,
    special: BTreeMap<NodeId, Request>,
    pub pins: BTreeMap<ValueId, RangeOverride>,
    pub overridden: BTreeSet<NodeId>,
    pub overridden_bits: BTreeSet<NodeId>,
}

impl Requests {
    pub fn resolve(
        network: &Network,
        wiring: &Wiring<'_>,
        settings: &Settings,
        target: &Target,
        constraints: &Constraints,
    ) -> Result<Self> {
        let (special, pins, overridden, overridden_bits) = Default::default();
        let mut requests = Self { default: Request::of(settings, target), special, pins, overridden, overridden_bits };
        for (index, rule) in settings.overrides.iter().enumerate() {
            let key = format!("override.{index}");
            let (nodes, values) = select(network, wiring, rule, &key)?;
            if let Some([min, max]) = rule.range {
                let floats = values.into_iter().filter(|&value| network[value].is_f32()).collect_vec();
                if floats.is_empty() {
                    let error = Error::new("this override gives a range, but matches no float32 tensor");
                    return Err(error.with_help("remove it, or select another tensor").at_key(format!("{key}.range")));
                }
                requests.pins.extend(
                    floats.into_iter().map(|value| (value, RangeOverride { range: Range::of(min, max), index })),
                );
            }
            for node in nodes.into_iter().filter(|_| changes_nodes(rule)) {
                requests.overridden.extend((rule.scheme.is_some() || rule.activations.is_some()).then_some(node));
                requests.overridden_bits.extend(rule.weight_bits.map(|_| node));
                let request = requests.entry(node);
                request.apply(rule);
                request.reason = Some(format!("override.{index}"));
                request.check(target, &key)?;
            }
        }
        for &value in requests.pins.keys() {
            requests.overridden.extend(touching(wiring, value));
        }
        for (node, adjustment) in &constraints.adjusted {
            let is_free = !requests.overridden.contains(node);
            let bits = adjustment.weight_bits.filter(|_| !requests.overridden_bits.contains(node));
            if is_free || bits.is_some() {
                let request = requests.entry(*node);
                let (scheme, activations) =
                    if is_free { (adjustment.scheme, adjustment.activations) } else { (None, None) };
                request.apply(&Override { scheme, activations, weight_bits: bits, ..Override::default() });
                request.reason = Some(adjustment.reason.clone());
                // A target that cannot compute in floats on integer weights gets a float node instead.
                if activations == Some(Activations::Float) && !target.runs_weights_only() {
                    request.scheme = Scheme::Float32;
                }
                request.check(target, "quantize")?;
            }
        }
        Ok(requests)
    }

    pub fn of(&self, node: &Node) -> &Request {
        self.special.get(&node.id).unwrap_or(&self.default)
    }

    fn entry(&mut self, node: NodeId) -> &mut Request {
        self.special.entry(node).or_insert_with(|| self.default.clone())
    }
}

impl Request {
    fn of(settings: &Settings, target: &Target) -> Self {
        let quantize = &settings.quantize;
        Self {
            scheme: quantize.scheme.unwrap_or(target.schemes[0]),
            activations: quantize.activations,
            bits: quantize.weight_bits,
            granularity: quantize.granularity,
            block_size: quantize.block_size,
            reason: None,
            scheme_is_overridden: false,
            bits_are_overridden: false,
        }
    }

    /// The scheme of its activations, if they are quantized with a range known beforehand.
    pub fn calibrated(&self) -> Option<Scheme> {
        (self.scheme.is_quantized() && self.activations == Activations::Calibrated).then_some(self.scheme)
    }

    fn apply(&mut self, rule: &Override) {
        self.scheme = rule.scheme.unwrap_or(self.scheme);
        self.activations = rule.activations.unwrap_or(self.activations);
        self.bits = rule.weight_bits.unwrap_or(self.bits);
        self.granularity = rule.granularity.unwrap_or(self.granularity);
        self.block_size = rule.block_size.unwrap_or(self.block_size);
        self.scheme_is_overridden |= rule.scheme.is_some();
        self.bits_are_overridden |= rule.weight_bits.is_some();
    }

    /// Refuses what the target cannot run, with an error at the key in `table`.
    fn check(&self, target: &Target, table: &str) -> Result<()> {
        fn one_of<T: PartialEq + Display>(
            value: T,
            known: &[T],
            target: &Target,
            table: &str,
            key: &str,
        ) -> Result<()> {
            if known.contains(&value) {
                return Ok(());
            }
            Err(Error::new(format!("the target `{}` cannot run {key} {value}", target.name))
                .with_help(format!("it runs {}", known.iter().join(", ")))
                .at_key(format!("{table}.{key}")))
        }
        if self.scheme != Scheme::Float32 || target.integer_only {
            one_of(self.scheme, &target.schemes, target, table, "scheme")?;
        }
        if !self.scheme.is_quantized() {
            return Ok(());
        }
        one_of(self.activations, &target.activations, target, table, "activations")?;
        let bits = target.weight_bits.iter().copied().filter(|bits| [4, 8].contains(bits)).collect_vec();
        one_of(self.bits, &bits, target, table, "weight-bits")?;
        one_of(self.granularity, &target.granularities, target, table, "granularity")?;
        if self.granularity == Granularity::Block && !target.block_sizes.is_empty() {
            one_of(self.block_size, &target.block_sizes, target, table, "block-size")?;
        }
        if self.block_size == 0 {
            let error = Error::new("a block holds at least one weight").with_help("write `block-size = 32`");
            return Err(error.at_key(format!("{table}.block-size")));
        }
        if self.bits == 4 && target.four_bit_needs_float && self.activations != Activations::Float {
            return Err(Error::new(format!("the target `{}` runs 4-bit weights only on floats", target.name))
                .with_help("add `activations = \"float\"`")
                .at_key(format!("{table}.weight-bits")));
        }
        Ok(())
    }
}

/// Checks every setting that can be judged without looking at the network.
pub fn validate(settings: &Settings, target: &Target) -> Result<()> {
    let refuse = |key: &str, message: &str, help: &str| Err(Error::new(message).with_help(help).at_key(key));
    Request::of(settings, target).check(target, "quantize")?;
    if !(settings.refine.percentile > 50.0 && settings.refine.percentile <= 100.0) {
        return refuse("refine.percentile", "the percentile must be above 50 and at most 100", "write, say, 99.99");
    }
    for (index, rule) in settings.overrides.iter().enumerate() {
        let key = format!("override.{index}");
        let selectors = [rule.input.is_some(), rule.tensors.is_some(), rule.nodes.is_some(), rule.op.is_some()];
        if selectors.iter().filter(|&&given| given).count() != 1 {
            let help = "give exactly one of `input`, `tensors`, `nodes` and `op`";
            return refuse(&key, "an override needs one selector", help);
        }
        if rule.range.is_none() && !changes_nodes(rule) {
            return refuse(&key, "this override changes nothing", "add `range = [min, max]` or `scheme = \"Float32\"`");
        }
        if let Some([min, max]) = rule.range {
            Range::new(min, max).map_err(|error| {
                error.with_help("write two finite numbers, [min, max]").at_key(format!("{key}.range"))
            })?;
        }
    }
    Ok(())
}

fn changes_nodes(rule: &Override) -> bool {
    let weights = rule.weight_bits.is_some() || rule.granularity.is_some() || rule.block_size.is_some();
    rule.scheme.is_some() || rule.activations.is_some() || weights
}

/// An input by name, in any entry, or by its position in the main one.
fn find_input(network: &Network, id: &InputId) -> Result<ValueId> {
    let inputs = &network.main().inputs;
    let in_signature =
        |input: ValueId| (network.format == Format::Tflite).then(|| tflite::signature_name(&network[input]))?;
    let (found, written) = match id {
        InputId::Binding(position) => (inputs.get(*position).copied(), format!("with binding id {position}")),
        InputId::Name(name) => {
            let mut all = network.entries.iter().flat_map(|&entry| &network[entry].inputs).copied();
            (
                all.find(|&input| network[input].name == *name || in_signature(input).as_ref() == Some(name)),
                format!("`{name}`"),
            )
        }
    };
    found.ok_or_else(|| {
        let mut known = inputs.iter().enumerate().map(|(id, &input)| format!("`{}` (id {id})", network[input].name));
        Error::new(format!("the network has no input {written}")).with_help(format!("it has {}", known.join(", ")))
    })
}

/// The nodes that write and read a tensor. It has a scheme only if they all do.
fn touching<'a>(wiring: &'a Wiring<'_>, value: ValueId) -> impl Iterator<Item = NodeId> + 'a {
    let writer = wiring.writer(value);
    let before_clamp = writer.filter(|node| node.kind() == Kind::Clamp).and_then(|clamp| clamp.input(0));
    let writers = writer.into_iter().chain(before_clamp.and_then(|input| wiring.writer(input)));
    writers.chain(wiring.readers(value).iter().map(|(reader, _)| *reader)).map(|node| node.id)
}

/// The nodes that an override reaches, and the tensors that its range is for.
fn select(network: &Network, wiring: &Wiring<'_>, rule: &Override, key: &str) -> Result<(Vec<NodeId>, Vec<ValueId>)> {
    let by_values = |values: Vec<ValueId>| (values.iter().flat_map(|&value| touching(wiring, value)).collect(), values);
    let by_nodes = |nodes: Vec<&Node>| {
        (nodes.iter().map(|node| node.id).collect(), nodes.iter().flat_map(|node| node.output_values()).collect())
    };
    let key = |selector| format!("{key}.{selector}");
    if let Some(input) = &rule.input {
        return Ok(by_values(vec![find_input(network, input).map_err(|error| error.at_key(key("input")))?]));
    }
    if let Some(pattern) = &rule.tensors {
        let in_use = |&value: &ValueId| wiring.is_output(value) || !wiring.readers(value).is_empty();
        let named = (0..network.values.len()).map(ValueId).filter(in_use).map(|id| (network[id].name.as_str(), id));
        return Ok(by_values(matching(pattern, named, "tensor").map_err(|error| error.at_key(key("tensors")))?));
    }
    if let Some(pattern) = &rule.nodes {
        let named = network.nodes().map(|node| (network.label(node), node));
        return Ok(by_nodes(matching(pattern, named, "node").map_err(|error| error.at_key(key("nodes")))?));
    }
    let written = rule.op.as_deref().unwrap_or_default();
    let op = network.nodes().find(|node| node.op.eq_ignore_ascii_case(written)).map_or(written, |node| &node.op);
    let named = network.nodes().map(|node| (node.op.as_str(), node));
    Ok(by_nodes(matching(op, named, "operator").map_err(|error| error.at_key(key("op")))?))
}

/// The items with just that name or, failing those, with a name that fits its wildcards.
pub fn matching<'a, T: Copy>(pattern: &str, named: impl Iterator<Item = (&'a str, T)>, what: &str) -> Result<Vec<T>> {
    let named = named.collect_vec();
    let having = |fits: &dyn Fn(&str) -> bool| named.iter().filter(|(name, _)| fits(name)).map(|x| x.1).collect_vec();
    let mut found = having(&|name| name == pattern);
    if found.is_empty() {
        let wildcards = glob::Pattern::escape(pattern).replace("[*]", "*").replace("[?]", "?");
        let wildcards: String = wildcards.chars().dedup_by(|a, b| *a == '*' && *b == '*').collect();
        let glob = glob::Pattern::new(&wildcards).map_err(Error::new)?;
        found = having(&|name| glob.matches(name));
    }
    if found.is_empty() {
        let near = nearest(pattern, named.iter().map(|(name, _)| *name), 3);
        return Err(Error::new(format!("no {what} matches `{pattern}`")).with_help(format!(
            "the nearest are {near}; `quantline plan` shows the names that are left after the optimize stage"
        )));
    }
    Ok(found)
}
