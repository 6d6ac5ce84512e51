//! A network's state: the outputs that are fed back as inputs, by a `[[state]]` table or as a decoder's cache.

use itertools::Itertools;

use super::entry::{Entry, agrees};
use super::role::Role;
use crate::error::{Error, Result, nearest};
use crate::format::tflite::signature_name;
use crate::ir::{Dim, Format, GraphId, Network, ValueId, Wiring};
use crate::sample::Sample;
use crate::settings::State;
use crate::tensor::Tensor;

/// An input and the output that feeds it, by their positions in an entry.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub struct Feedback {
    pub graph: GraphId,
    pub input: usize,
    pub output: usize,
}

#[derive(Debug, Clone, Default, Hash)]
pub struct States {
    pub pairs: Vec<Feedback>,
    /// Whether they are a decoder's keys and values, which no table names.
    pub is_cache: bool,
}

/// What follows `prefix` in the name of a cached tensor, as exporters write it.
fn cache_name<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let rest = name.strip_prefix(prefix)?;
    Some(rest.strip_prefix("_key_values").unwrap_or(rest))
}

fn takes_tokens(network: &Network) -> bool {
    network.main().inputs.iter().any(|&input| Role::of(&network[input].name) == Some(Role::Ids))
}

/// Whether an output holds keys or values for a later step, of this network or of another.
pub fn is_cache_output(network: &Network, output: ValueId) -> bool {
    cache_name(&network[output].name, "present").is_some() && network[output].rank() > Some(2) && takes_tokens(network)
}

impl States {
    pub fn find(network: &Network, tables: &[State]) -> Result<Self> {
        let (graph, main) = (network.entries[0], network.main());
        let cached = |(input, &past): (usize, &ValueId)| {
            let name = cache_name(&network[past].name, "past")?;
            let is_present = |&output: &ValueId| cache_name(&network[output].name, "present") == Some(name);
            Some(Feedback { graph, input, output: main.outputs.iter().position(is_present)? })
        };
        let caches = main.inputs.iter().enumerate().filter_map(cached).filter(|_| takes_tokens(network)).collect_vec();
        let mut pairs: Vec<Feedback> = Vec::new();
        for (index, table) in tables.iter().enumerate() {
            let pair = named(network, table, &format!("state.{index}"))?;
            if pairs.iter().any(|earlier| (earlier.graph, earlier.input) == (pair.graph, pair.input)) {
                let error = Error::new("an earlier [[state]] table feeds this input already");
                return Err(error.with_help("remove one of the two").at_key(format!("state.{index}.input")));
            }
            pairs.push(pair);
        }
        let pairs = pairs.into_iter().chain(caches).unique_by(|pair| (pair.graph, pair.input)).collect_vec();
        Ok(Self { is_cache: tables.is_empty() && !pairs.is_empty(), pairs })
    }

    /// Whether samples come as sequences, and leave the state out.
    pub fn are_named(&self) -> bool {
        !self.pairs.is_empty() && !self.is_cache
    }

    pub fn of(&self, graph: GraphId) -> impl Iterator<Item = &Feedback> {
        self.pairs.iter().filter(move |pair| pair.graph == graph)
    }

    pub fn outputs<'a>(&'a self, network: &'a Network) -> impl Iterator<Item = ValueId> {
        self.pairs.iter().filter_map(|pair| network[pair.graph].outputs.get(pair.output).copied())
    }

    /// Removes the inputs that tables name from the entries. Returns each one's entry, position and first value, in order.
    pub(super) fn take_out(&self, entries: &mut [Entry]) -> Result<Vec<(GraphId, usize, Tensor)>> {
        let mut initial = Vec::new();
        for entry in entries.iter_mut().filter(|_| self.are_named()) {
            for position in self.of(entry.graph).map(|pair| pair.input).sorted().rev() {
                initial.push((entry.graph, position, entry.inputs.remove(position).initial_state()?));
            }
        }
        initial.reverse();
        Ok(initial)
    }

    /// Puts into `next` the state that a step leaves, given its inputs and outputs.
    pub fn carry(&self, graph: GraphId, (inputs, outputs): &(Vec<Tensor>, Vec<Tensor>), next: &mut [Tensor]) {
        for pair in self.of(graph) {
            // Past its first step, a decoder returns empty tensors for the keys and values of its encoder.
            let new = Some(&outputs[pair.output]).filter(|output| output.count() > 0);
            next[pair.input] = new.unwrap_or(&inputs[pair.input]).clone();
        }
    }
}

/// Puts the first values that [`States::take_out`] gave among a sample's inputs.
pub(super) fn start(initial: &[(GraphId, usize, Tensor)], sample: &mut Sample) {
    for (_, position, zeros) in initial.iter().filter(|(graph, ..)| *graph == sample.graph) {
        sample.inputs.insert(*position, zeros.clone());
    }
}

fn named(network: &Network, table: &State, key: &str) -> Result<Feedback> {
    let (Some(input), Some(output)) = (&table.input, &table.output) else {
        return Err(Error::new("a [[state]] table needs an `input` and an `output`")
            .with_help("name the output that is fed back, and the input that takes it")
            .at_key(key));
    };
    let entries = Entry::all(network);
    let (entry, input) = super::entry::first_fit(&entries, |entry| entry.position(&input.as_str().into()))
        .map_err(|error| error.at_key(format!("{key}.input")))?;
    let (graph, outputs) = (entry.graph, &network[entry.graph].outputs);
    let is_named = |&value: &ValueId| {
        let in_signature = (network.format == Format::Tflite).then(|| signature_name(&network[value])).flatten();
        [&network[value].name, network[value].name.trim_end_matches(":0")].contains(&output.as_str())
            || in_signature.as_ref() == Some(output)
    };
    let fault =
        |message: String, help: String| Err(Error::new(message).with_help(help).at_key(format!("{key}.output")));
    let Some(position) = outputs.iter().position(is_named) else {
        let known = nearest(output, outputs.iter().map(|&value| network[value].name.as_str()), 6);
        return fault(format!("the network has no output `{output}`"), format!("its outputs include {known}"));
    };
    let (takes, gives) = (&entry.inputs[input], &network[outputs[position]]);
    let shape: Option<Vec<_>> = gives.shape.as_ref().and_then(|dims| dims.iter().map(Dim::fixed).collect());
    let misfits = takes.shape.as_ref().zip(shape).is_some_and(|(dims, shape)| !agrees(dims, &shape));
    if misfits || gives.dtype.is_some_and(|dtype| dtype != takes.dtype) {
        let message =
            format!("the output `{output}` does not fit input `{}`, which takes {}", takes.name, takes.described());
        return fault(message, "name the output of that type and shape; `quantline inspect` lists them".to_owned());
    }
    Ok(Feedback { graph, input, output: position })
}

/// The size of each head of the attention operator that reads a cache. Exporters often leave that axis open.
pub(super) fn head_size(network: &Network, wiring: &Wiring<'_>, cache: ValueId) -> Option<usize> {
    let (attention, _) = wiring.readers(cache).first()?;
    let heads = usize::try_from(attention.int("num_heads").or(attention.int("q_num_heads"))?).ok()?;
    let projection = wiring.readers(attention.output(0)?).iter().find_map(|(reader, _)| network.linear(reader))?;
    projection.columns().checked_div(heads)
}
