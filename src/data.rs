//! Sample sources: images, arrays, tensor files and text, fitted to a network's inputs.

use std::path::PathBuf;

use crate::error::Result;
use crate::ir::Network;
use crate::sample::{Sample, Samples};
use crate::settings::InputId;
use crate::tensor::Tensor;

/// One `[[calibration]]` or `[[evaluation]]` table.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct Source {}

/// The samples of some sources, read on demand.
pub struct Dataset {}

impl Dataset {
    pub fn open(_sources: &[Source], _key: &str, _network: &Network) -> Result<Self> {
        todo!()
    }

    /// Every file that it reads.
    pub fn files(&self) -> &[PathBuf] {
        todo!()
    }
}

impl Samples for Dataset {
    fn count(&self) -> usize {
        todo!()
    }

    fn get(&self, _index: usize) -> Result<Sample> {
        todo!()
    }

    fn digest(&self) -> blake3::Hash {
        todo!()
    }
}

pub fn conform(_network: &Network, _name: String, _inputs: Vec<(InputId, Tensor)>) -> Result<Sample> {
    todo!()
}

pub fn content_hash(_sample: &Sample) -> blake3::Hash {
    todo!()
}
