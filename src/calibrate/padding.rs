//! Tells real tokens from padding, which must stay out of statistics.
//!
//! An input is a padding mask only if it leads to a softmax without passing a layer, and a sample shows that the
//! positions that it flags get no attention there. Its name says nothing.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;

use super::{Runnable, observe};
use crate::error::Result;
use crate::exec::Observer;
use crate::ir::{GraphId, Kind, Network, ValueId};
use crate::sample::{Sample, Samples};
use crate::tensor::{Tensor, View};

/// The samples in which padding is looked for.
const SEARCHED_SAMPLES: usize = 32;
/// A masked position gets less attention than this.
const NO_ATTENTION: f32 = 1e-12;

/// The input that marks padding, if there is one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Hash)]
pub struct Padding(Option<Mask>);

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
struct Mask {
    graph: GraphId,
    position: usize,
    /// The flag of a real token. Most masks have ones there, and some zeros.
    real: bool,
}

/// For each token of a padded sample, whether it is real. Empty where there is no padding.
#[derive(Default)]
pub struct Tokens(Vec<bool>);

/// Whether some attention was seen to fall on positions that are flagged false and true.
struct Attention<'a> {
    softmaxes: &'a BTreeSet<ValueId>,
    flags: &'a [bool],
    length: usize,
    attended: [bool; 2],
}

impl Padding {
    pub fn find(float: &Runnable, samples: &dyn Samples) -> Result<Self> {
        let network = &float.network;
        let inputs =
            network.entries.iter().flat_map(|&graph| (0..network[graph].inputs.len()).map(move |at| (graph, at)));
        for (graph, position) in inputs {
            let input = network[graph].inputs[position];
            let (softmaxes, is_fused) = masked_attention(network, input);
            if network[input].rank().is_some_and(|rank| rank != 2) || softmaxes.is_empty() && !is_fused {
                continue;
            }
            for index in 0..samples.count().min(SEARCHED_SAMPLES) {
                let sample = samples.get(index)?;
                let Some(flags) = sample.inputs.get(position).filter(|_| sample.graph == graph).and_then(flags) else {
                    continue;
                };
                let length = sample.inputs[position].shape()[1];
                let mut seen =
                    [Attention { softmaxes: &softmaxes, flags: &flags, length, attended: [false, is_fused] }];
                observe(&float.program, &[sample], &mut seen)?;
                if let [unflagged, flagged] = seen[0].attended
                    && unflagged != flagged
                {
                    return Ok(Self(Some(Mask { graph, position, real: flagged })));
                }
                break;
            }
        }
        Ok(Self(None))
    }

    pub fn input(self, network: &Network) -> Option<ValueId> {
        self.0.map(|mask| network[mask.graph].inputs[mask.position])
    }

    pub fn tokens(self, sample: &Sample) -> Tokens {
        let real =
            |mask: Mask| Some(flags(&sample.inputs[mask.position])?.iter().map(|&flag| flag == mask.real).collect());
        Tokens(self.0.filter(|mask| mask.graph == sample.graph).and_then(real).unwrap_or_default())
    }
}

/// A matrix of zeros and ones that has both.
fn flags(mask: &Tensor) -> Option<Vec<bool>> {
    let values = Some(mask).filter(|mask| mask.shape().len() == 2)?.to_f32();
    let flags = values.iter().map(|&x| (x == 0.0 || x == 1.0).then_some(x == 1.0)).collect::<Option<Vec<_>>>()?;
    (!flags.iter().all_equal()).then_some(flags)
}

/// The outputs of the softmaxes that an input reaches without passing a layer, and whether it is the mask of a fused
/// attention operator, in which ones mark real tokens.
fn masked_attention(network: &Network, input: ValueId) -> (BTreeSet<ValueId>, bool) {
    let (mut reached, mut softmaxes, mut is_fused) = (HashSet::from([input]), BTreeSet::new(), false);
    for node in network.nodes() {
        let slots =
            node.inputs.iter().positions(|input| input.is_some_and(|input| reached.contains(&input))).collect_vec();
        match node.kind() {
            _ if slots.is_empty() => {}
            Kind::Softmax => softmaxes.extend(node.output(0)),
            Kind::Weighted | Kind::Shape => {}
            // The first three slots hold queries, keys and values, or one input and its weights.
            _ if node.op.ends_with("Attention") => is_fused |= slots[0] > 2,
            _ => reached.extend(node.output_values()),
        }
    }
    (softmaxes, is_fused)
}

impl Observer for Attention<'_> {
    fn wants(&self, value: ValueId) -> bool {
        self.softmaxes.contains(&value)
    }

    fn observe(&mut self, _: ValueId, part: View<'_>) {
        let per_sequence = part.shape.iter().product::<usize>() / (self.flags.len() / self.length);
        if part.shape.last() != Some(&self.length) || part.channels_last || per_sequence == 0 {
            return;
        }
        for (at, _) in (part.offset..).zip(part.data).filter(|(_, weight)| **weight > NO_ATTENTION) {
            let flag = self.flags.get(at / per_sequence * self.length + at % self.length);
            flag.into_iter().for_each(|&flag| self.attended[usize::from(flag)] = true);
        }
    }
}

impl Tokens {
    /// A flag for each innermost row, if a tensor of this shape has a row per token.
    pub fn rows(&self, shape: &[usize]) -> Option<&[bool]> {
        let per_token =
            matches!(shape.len(), 2 | 3) && shape[..shape.len() - 1].iter().product::<usize>() == self.0.len();
        (per_token && !shape.contains(&0)).then_some(&self.0)
    }

    /// Visits the runs of a part that are not padding.
    pub fn each_real(&self, part: View<'_>, mut visit: impl FnMut(View<'_>)) {
        let Some(real) = self.rows(part.shape).filter(|_| !part.channels_last) else { return visit(part) };
        let width = part.shape[part.shape.len() - 1];
        let mut start = 0;
        for run in real[part.offset / width..][..part.data.len() / width].chunk_by(|a, b| a == b) {
            let end = start + run.len() * width;
            if run[0] {
                visit(View { offset: part.offset + start, data: &part.data[start..end], ..part });
            }
            start = end;
        }
    }
}
