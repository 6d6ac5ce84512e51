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
