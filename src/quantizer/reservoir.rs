//! Samples held in memory, in the order of their content hashes.

use crate::error::Result;
use crate::sample::{Sample, Samples};

#[derive(Default)]
pub struct Reservoir {
    samples: Vec<(blake3::Hash, Sample)>,
    bytes: usize,
}

fn size(sample: &Sample) -> usize {
    sample.inputs.iter().map(|input| input.bytes().len()).sum()
}

impl Reservoir {
    pub fn add(&mut self, hash: blake3::Hash, sample: Sample) {
        let position = self.samples.partition_point(|(known, _)| known.as_bytes() <= hash.as_bytes());
        self.bytes += size(&sample);
        self.samples.insert(position, (hash, sample));
    }

    /// Drops the highest hashes, so that what is left is a fair draw whatever order samples came in.
    pub fn trim(&mut self, budget: usize) {
        while self.bytes > budget && self.samples.len() > 1 {
            self.bytes -= self.samples.pop().map_or(0, |(_, sample)| size(&sample));
        }
    }

    pub fn remove_all(&mut self, others: &Self) {
        self.samples.retain(|(_, sample)| others.samples.iter().all(|(_, other)| other.name != sample.name));
        self.bytes = self.samples.iter().map(|(_, sample)| size(sample)).sum();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Samples for Reservoir {
    fn count(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self.samples[index].1.clone())
    }

    fn digest(&self) -> blake3::Hash {
        blake3::hash(&self.samples.iter().flat_map(|(hash, _)| *hash.as_bytes()).collect::<Vec<_>>())
    }
}
