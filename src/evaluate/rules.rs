//! Checks the `[accuracy]` and `[[output]]` tables, and finds what they say of each output.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::data::{States, is_cache_output};
use crate::error::{Error, Result};
use crate::ir::{Network, ValueId};
use crate::plan::matching;
use crate::settings::{Limits, OutputKind, Settings};

/// What the pipeline says of one output.
#[derive(Clone, Default)]
pub struct Rule {
    pub kind: Option<OutputKind>,
    pub limits: Limits,
    /// The key of each limit that an `[[output]]` table sets, with that table's position.
    pub own_limits: BTreeMap<&'static str, usize>,
}

/// A rule for each of the network's outputs.
pub fn rules(network: &Network, settings: &Settings, states: &States) -> Result<BTreeMap<ValueId, Rule>> {
    validate(&settings.accuracy, "accuracy")?;
    let outputs = network.entries.iter().flat_map(|&entry| network[entry].outputs.clone()).collect_vec();
    let general = Rule { limits: settings.accuracy.clone(), ..Rule::default() };
    let mut rules: BTreeMap<_, _> = outputs.iter().map(|&output| (output, general.clone())).collect();
    let output_count = rules.len();
    // A state shows in the later steps' outputs. Attention maps are for debugging, and the layers behind them are judged.
    let is_attention_map =
        |output: ValueId| network[output].name.contains("attentions") && network[output].rank() == Some(4);
    let is_internal = |&output: &ValueId| is_cache_output(network, output) || is_attention_map(output);
    let internal = states.outputs(network).chain(outputs.iter().copied().filter(is_internal)).unique().collect_vec();
    for output in internal.iter().filter(|_| internal.len() < output_count) {
        rules.entry(*output).or_default().kind = Some(OutputKind::Ignored);
    }
    for (index, table) in settings.outputs.iter().enumerate() {
        let (key, own) = (format!("output.{index}"), table.limits(&Limits::default()));
        let Some(name) = &table.name else {
            return Err(Error::new("an [[output]] table needs a `name`")
                .with_help("write `name = \"*\"` for all")
                .at_key(key));
        };
        validate(&own, &key)?;
        let named = outputs.iter().map(|&output| (network[output].name.as_str(), output));
        for output in matching(name, named, "output").map_err(|error| error.at_key(format!("{key}.name")))? {
            let rule = rules.entry(output).or_default();
            (rule.kind, rule.limits) = (table.kind.or(rule.kind), table.limits(&rule.limits));
            rule.own_limits
                .extend(super::criteria::of_limits(&own).filter_map(|limit| Some((limit.demand.key()?, index))));
        }
    }
    Ok(rules)
}

fn validate(limits: &Limits, table: &str) -> Result<()> {
    let refuse = |key: &str, message: &str, help: &str| {
        Err(Error::new(message).with_help(help).at_key(format!("{table}.{key}")))
    };
    for (key, share) in [("min-agreement", limits.min_agreement), ("max-top1-drop", limits.max_top1_drop)] {
        if share.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return refuse(
                key,
                &format!("`{key}` is a share from 0 to 1"),
                "write 0.98 for 98%, or 0.005 for half a point",
            );
        }
    }
    if limits.min_sqnr_db.is_some_and(|db| db.is_nan() || db == f64::INFINITY) {
        return refuse("min-sqnr-db", "no network can meet this limit", "write decibels, or -inf");
    }
    if limits.max_kl.is_some_and(|nats| nats.is_nan() || nats <= 0.0) {
        return refuse("max-kl", "no network can meet this limit", "write nats per token, such as 0.05");
    }
    Ok(())
}
