//! The pipeline file: its layers, its checks and its schema.

use std::path::{Path, PathBuf};

use crate::data::Source;
use crate::error::{Error, Result};
use crate::ir::Network;
use crate::settings::Settings;

/// A pipeline file with its layers merged and its paths resolved.
#[derive(Debug, Clone)]
pub struct Pipeline {
    pub file: PathBuf,
    pub network: PathBuf,
    pub calibration: Vec<Source>,
    pub evaluation: Vec<Source>,
    pub settings: Settings,
    pub export: Export,
}

/// Where results go.
#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    pub path: PathBuf,
    pub snapshot: PathBuf,
    pub report: Option<PathBuf>,
}

impl Pipeline {
    pub fn load(_file: &Path, _sets: &[String]) -> Result<Self> {
        todo!()
    }

    /// The pipeline file and those that it extends.
    pub fn files(&self) -> &[PathBuf] {
        todo!()
    }

    /// Points an error that blames a key at the place where that key is written.
    pub fn locate(&self, _error: Error) -> Error {
        todo!()
    }
}

pub fn schema() -> String {
    todo!()
}

pub fn starter(_network: &Network, _network_path: &Path) -> String {
    todo!()
}
