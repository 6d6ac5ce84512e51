//! The stages between load and export, as plain functions.

use crate::cache::Cache;
use crate::error::Result;
use crate::ir::Network;
use crate::progress::Progress;
use crate::record::Record;
use crate::sample::Samples;
use crate::settings::Settings;

/// What the stages draw on.
pub struct Context<'a> {
    pub calibration: Option<&'a dyn Samples>,
    pub evaluation: Option<&'a dyn Samples>,
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
}

pub struct Optimized;
pub struct Refined;

pub struct Artifact {
    pub network: Network,
    pub record: Record,
}

pub fn optimize(_network: Network, _settings: &Settings) -> Result<Optimized> {
    todo!()
}

impl Optimized {
    pub fn plan_record(&self) -> Record {
        todo!()
    }
}

pub fn refine(_optimized: Optimized, _context: &Context<'_>) -> Result<Refined> {
    todo!()
}

pub fn quantize(_refined: &Refined, _context: &Context<'_>) -> Result<Artifact> {
    todo!()
}
