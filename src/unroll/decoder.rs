//! What a decoder of tokens is fed at each step.

use itertools::{Itertools, izip};

use crate::data::{Entry, Role, States};
use crate::ir::Network;
use crate::sample::Sample;
use crate::tensor::Tensor;

pub struct Decoder {
    /// For each input, its role if it changes from step to step.
    roles: Vec<Option<Role>>,
    /// The position of the output that has a row for each token.
    logits: usize,
}

impl Decoder {
    /// `None` unless the entry takes any number of tokens, and returns a row for each.
    pub fn of(network: &Network, entry: &Entry, states: &States) -> Option<Self> {
        let roles = entry.inputs.iter().map(|input| Role::in_decoder(&input.short_name)).collect_vec();
        let is_per_token =
            |role: &Option<Role>| matches!(role, Some(Role::Ids | Role::Mask | Role::Types | Role::Positions));
        let are_open = izip!(&entry.inputs, &roles).filter(|(_, role)| is_per_token(role)).all(|(input, _)| {
            input.rank().is_none_or(|rank| (1..=2).contains(&rank) && input.size(rank - 1).is_none())
        });
        let mut outputs = network[entry.graph].outputs.iter().enumerate();
        let (logits, &value) = outputs.find(|(at, _)| states.of(entry.graph).all(|pair| pair.output != *at))?;
        let has_rows = network[value].rank().is_none_or(|rank| rank == 3);
        (roles.contains(&Some(Role::Ids)) && are_open && has_rows).then_some(Self { roles, logits })
    }

    fn input<'a>(&self, sample: &'a Sample, role: Role) -> Option<&'a Tensor> {
        sample.inputs.get(self.roles.iter().position(|own| own.as_ref() == Some(&role))?)
    }

    /// The tokens that are not padding, if the sample is one unlabelled text with nothing in its cache.
    pub fn tokens(&self, sample: &Sample, states: &States) -> Option<Vec<i64>> {
        let ids = self.input(sample, Role::Ids).filter(|ids| ids.shape().last() == Some(&ids.count()))?.to_i64();
        let mask = self.input(sample, Role::Mask).map_or_else(|| vec![1; ids.len()], Tensor::to_i64);
        let is_fresh = states.of(sample.graph).all(|pair| sample.inputs[pair.input].count() == 0);
        let tokens = izip!(&ids, &mask).filter(|(_, kept)| **kept != 0).map(|(id, _)| *id).collect_vec();
        (is_fresh && sample.label.is_none() && mask.len() == ids.len() && !tokens.is_empty()).then_some(tokens)
    }

    /// The sample for the tokens after the first `cached`. Its cache and other inputs are those of `first`.
    pub fn step(&self, first: &Sample, tokens: &[i64], cached: usize) -> Sample {
        let feed = |(role, given): (&Option<Role>, &Tensor)| {
            let values = match role {
                Some(Role::Ids) => tokens[cached..].to_vec(),
                Some(Role::Mask) => vec![1; tokens.len()],
                Some(Role::Types) => vec![0; tokens.len() - cached],
                Some(Role::Positions) => (cached as i64..tokens.len() as i64).collect(),
                Some(Role::UsesCache) => vec![i64::from(cached > 0)],
                _ => return given.clone(),
            };
            let mut shape = vec![1; given.shape().len()];
            shape.last_mut().into_iter().for_each(|last| *last = values.len());
            Tensor::from_vec(shape, values).cast(given.dtype()).expect("samples hold numbers")
        };
        let name = if cached == 0 { first.name.clone() } else { format!("{}, token {cached}", first.name) };
        Sample {
            name,
            graph: first.graph,
            inputs: self.roles.iter().zip(&first.inputs).map(feed).collect(),
            label: None,
        }
    }

    /// The token that a step's outputs predict after its last.
    pub fn likeliest(&self, outputs: &[Tensor]) -> i64 {
        let logits = &outputs[self.logits];
        let (scores, width) = (logits.to_f32(), logits.shape().last().copied().unwrap_or(1).max(1));
        let last = scores.rchunks(width).next().unwrap_or_default();
        last.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap_or(0) as i64
    }
}
