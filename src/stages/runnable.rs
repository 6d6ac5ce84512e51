//! What to measure when a network holds operators that we cannot execute.

use std::collections::HashSet;

use itertools::Itertools;

use crate::error::{Error, Result};
use crate::exec::{self, Program};
use crate::format::tflite;
use crate::ir::{Format, Network, Node, ValueId};
use crate::plan::Plan;

/// A network, or as much of it as can run, ready to run.
pub struct Runnable {
    pub network: Network,
    pub program: Program,
    /// Says what was cut off, if anything.
    pub note: Option<String>,
    /// `network` lacks nodes of the one that it was made from.
    pub is_cut: bool,
}

impl Runnable {
    pub fn whole(network: Network) -> Result<Self> {
        Ok(Self { program: Program::new(&network)?, network, note: None, is_cut: false })
    }

    /// Cuts the network off before such operators, unless ranges behind them are to be measured.
    pub fn new(network: &Network, plan: &Plan, measures_ranges: bool) -> Result<Self> {
        let refusal = match Self::whole(network.clone()) {
            Ok(whole)
                if network.entries.iter().all(|&entry| whole.program.outputs(entry) == network[entry].outputs) =>
            {
                return Ok(whole);
            }
            Ok(whole) => {
                let note = "Accuracy was measured before the network's last operators, which cannot be executed.";
                return Ok(Self { note: Some(note.to_owned()), ..whole });
            }
            Err(refusal) => refusal.at_key("network.path"),
        };
        let (part, behind) = cut(network);
        let missing = plan.ranged_values(network).filter(|value| behind.contains(value)).collect_vec();
        let is_answered =
            !measures_ranges || missing.is_empty() && plan.pins.keys().any(|pinned| behind.contains(pinned));
        if !is_answered {
            return Err(ways_forward(refusal, network, &missing));
        }
        let note = format!("Only the part of the network that can be executed was measured, since {refusal}.");
        Ok(Self { note: Some(note), is_cut: true, ..Self::whole(part)? })
    }
}

fn ways_forward(refusal: Error, network: &Network, missing: &[ValueId]) -> Error {
    let mut names = missing.iter().take(8).map(|&value| format!("`{}`", network[value].name));
    let tensors = if missing.is_empty() { "its output".to_owned() } else { names.join(", ") };
    refusal.with_help(format!(
        "calibration has to run the network; these need not:\n\
         - the static strategy: `strategy = \"static\"` under [refine]\n\
         - weights only: `activations = \"float\"` under [quantize]\n\
         - a range override for each quantized tensor behind the operator: {tensors}"
    ))
}

/// The network without the nodes that cannot run and those that depend on them, and the values it loses.
fn cut(network: &Network) -> (Network, HashSet<ValueId>) {
    fn within<'a>(network: &'a Network, node: &'a Node) -> Vec<&'a Node> {
        let inner = node.bodies().flat_map(|body| &network[body].nodes).flat_map(|inner| within(network, inner));
        inner.chain([node]).collect()
    }
    let unrunnable = (network.format == Format::Tflite).then(|| tflite::unrunnable(network).unwrap_or_default());
    let (mut part, mut behind) = (network.clone(), HashSet::new());
    for &entry in &network.entries {
        let mut frontier = Vec::new();
        part[entry].nodes.retain(|node| {
            let nodes = within(network, node);
            let is_known = |node: &Node| {
                unrunnable.as_ref().map_or_else(|| exec::can_execute(node), |nodes| !nodes.contains(&node.id))
            };
            let runs =
                nodes.iter().all(|node| is_known(node) && node.input_values().all(|input| !behind.contains(&input)));
            if !runs {
                behind.extend(nodes.iter().flat_map(|node| node.output_values()));
                frontier.extend(node.input_values().filter(|&v| network[v].is_f32() && network[v].constant.is_none()));
            }
            runs
        });
        let outputs = network[entry].outputs.iter().copied().chain(frontier);
        part[entry].outputs = outputs.filter(|output| !behind.contains(output)).unique().collect();
    }
    (part, behind)
}
