//! Samples: what the executor is fed, wherever it came from.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;

use crate::error::Result;
use crate::ir::GraphId;
use crate::tensor::Tensor;

/// The inputs of one inference.
#[derive(Debug, Clone)]
pub struct Sample {
    /// Names the sample in messages: its file, and its row where the file holds several.
    pub name: String,
    /// The entry that it feeds.
    pub graph: GraphId,
    /// In the order of that graph's inputs, of their types, and finite.
    pub inputs: Vec<Tensor>,
    pub label: Option<i64>,
}

/// How a sample relates to its neighbours.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    /// It starts a sequence, which for a network without a state is all of it.
    First,
    /// It takes the state that the sample before it leaves.
    Next,
    /// It starts a sequence that greedy decoding continues, by at most so many tokens.
    Prompt(usize),
}

/// Samples that are read on demand, from any thread.
///
/// Sequences come in the order of their content hashes. So no result depends on the order of files or
/// rows, and the first few are a fair draw.
pub trait Samples: Sync {
    fn count(&self) -> usize;
    fn get(&self, index: usize) -> Result<Sample>;
    /// Changes whenever some sample or label would.
    fn digest(&self) -> blake3::Hash;

    fn place(&self, _index: usize) -> Place {
        Place::First
    }

    /// Where only a few steps of all sequences are used, they are those of the lowest ranks.
    fn rank(&self, index: usize) -> u64 {
        index as u64
    }
}

/// Some of a set's samples.
#[derive(Clone)]
pub struct Subset<'a> {
    all: Set<'a>,
    indices: Vec<usize>,
}

#[derive(Clone)]
enum Set<'a> {
    Borrowed(&'a dyn Samples),
    Owned(Arc<dyn Samples + Send>),
}

impl<'a> Subset<'a> {
    pub fn whole(all: &'a dyn Samples) -> Self {
        Self { indices: (0..all.count()).collect(), all: Set::Borrowed(all) }
    }

    pub fn owning(all: impl Samples + Send + 'static) -> Self {
        Self { indices: (0..all.count()).collect(), all: Set::Owned(Arc::new(all)) }
    }

    fn all(&self) -> &dyn Samples {
        match &self.all {
            Set::Borrowed(all) => *all,
            Set::Owned(all) => &**all,
        }
    }

    pub fn select(&self, positions: impl IntoIterator<Item = usize>) -> Self {
        Self { all: self.all.clone(), indices: positions.into_iter().map(|at| self.indices[at]).collect() }
    }

    /// At most `count` of them.
    pub fn first(&self, count: usize) -> Self {
        self.select(0..count.min(self.count()))
    }

    /// The same samples without regard to their sequences, so that the first few stand for all.
    pub fn drawn(&self) -> Self {
        self.select((0..self.count()).sorted_by_cached_key(|&at| self.rank(at)))
    }

    /// The positions of each sequence's steps.
    pub fn sequences(&self) -> Vec<Range<usize>> {
        let starts = (0..self.count()).filter(|&at| self.place(at) != Place::Next);
        starts.chain([self.count()]).tuple_windows().map(|(start, end)| start..end).collect()
    }

    /// Tells a sample from those of every other set and subset.
    pub fn key(&self, index: usize) -> (blake3::Hash, usize) {
        (self.all().digest(), self.indices[index])
    }
}

impl Samples for Subset<'_> {
    fn count(&self) -> usize {
        self.indices.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.all().get(self.indices[index])
    }

    fn digest(&self) -> blake3::Hash {
        blake3::keyed_hash(self.all().digest().as_bytes(), bytemuck::cast_slice(&self.indices))
    }

    fn place(&self, index: usize) -> Place {
        match self.all().place(self.indices[index]) {
            Place::Next if index == 0 || self.indices[index - 1] + 1 != self.indices[index] => Place::First,
            place => place,
        }
    }

    fn rank(&self, index: usize) -> u64 {
        self.all().rank(self.indices[index])
    }
}

#[cfg(any(test, fuzzing))]
impl Samples for Vec<Sample> {
    fn count(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self[index].clone())
    }

    fn digest(&self) -> blake3::Hash {
        blake3::hash(
            &self.iter().flat_map(|sample| &sample.inputs).flat_map(|x| x.bytes().to_vec()).collect::<Vec<_>>(),
        )
    }
}
