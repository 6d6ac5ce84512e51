//! Samples: what the executor is fed, wherever it came from.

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

/// Samples that are read on demand, from any thread.
///
/// They come in the order of their content hashes. So no result depends on the order of files or
/// rows, and the first few are a fair draw.
pub trait Samples: Sync {
    fn count(&self) -> usize;
    fn get(&self, index: usize) -> Result<Sample>;
    /// Changes whenever some sample or label would.
    fn digest(&self) -> blake3::Hash;
}

/// Some of a set's samples, in their order.
#[derive(Clone)]
pub struct Subset<'a> {
    all: &'a dyn Samples,
    indices: Vec<usize>,
}

impl<'a> Subset<'a> {
    pub fn new(all: &'a dyn Samples, indices: impl IntoIterator<Item = usize>) -> Self {
        Self { all, indices: indices.into_iter().collect() }
    }

    pub fn whole(all: &'a dyn Samples) -> Self {
        Self::new(all, 0..all.count())
    }

    /// At most `count` of them.
    pub fn first(&self, count: usize) -> Self {
        Self::new(self.all, self.indices.iter().copied().take(count))
    }

    /// Tells a sample from those of every other set and subset.
    pub fn key(&self, index: usize) -> (blake3::Hash, usize) {
        (self.all.digest(), self.indices[index])
    }
}

impl Samples for Subset<'_> {
    fn count(&self) -> usize {
        self.indices.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.all.get(self.indices[index])
    }

    fn digest(&self) -> blake3::Hash {
        blake3::keyed_hash(self.all.digest().as_bytes(), bytemuck::cast_slice(&self.indices))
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
