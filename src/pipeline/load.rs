//! The load stage: opens everything that a pipeline reads, and identifies it by content.

use std::fs;
use std::path::PathBuf;

use super::{export, guard};
use crate::cache::disk;
use crate::config::Pipeline;
use crate::data::{Dataset, Source};
use crate::error::{InFile, Result};
use crate::format;
use crate::ir::{Format, Network};
use crate::report::Input;
use crate::sample::Samples;

pub struct Inputs {
    pub calibration: Option<Dataset>,
    pub evaluation: Option<Dataset>,
    pub format: Format,
    pub float_size: u64,
    pub hashes: Vec<Input>,
    /// Every file that the run reads.
    pub files: Vec<PathBuf>,
    /// The files that are read again after they were hashed.
    pub watched: guard::Watched,
}

/// The network and its files.
pub fn network(pipeline: &Pipeline) -> Result<(Network, Vec<PathBuf>)> {
    format::load_with_files(&pipeline.network).map_err(|error| error.at_key("network.path"))
}

/// Also refuses, before any costly work, a pipeline whose results could not be written.
pub fn load(pipeline: &Pipeline) -> Result<(Network, Inputs)> {
    let (network, network_files) = network(pipeline)?;
    let open =
        |sources: &[Source], key| (!sources.is_empty()).then(|| Dataset::open(sources, key, &network)).transpose();
    let calibration = open(&pipeline.calibration, "calibration")?;
    let evaluation = open(&pipeline.evaluation, "evaluation")?;
    let target_file = pipeline.settings.quantize.target.iter().find(|target| crate::target::is_file(target));

    let data_files = calibration.iter().chain(&evaluation).flat_map(Dataset::files);
    let mut files: Vec<_> = network_files.iter().chain(data_files).chain(target_file).cloned().collect();
    let watched = guard::Watched::from_now(&files);
    files.extend_from_slice(pipeline.files());
    guard::refuse_overwriting(pipeline, &files)?;
    // Only a snapshot that is unreadable or of a newer format stops a run.
    let _ = export::earlier_snapshot(pipeline)?;

    let input = |role, hash: blake3::Hash, samples| Input { role, hash: hash.to_string(), samples };
    let mut hashes = vec![input("network", disk::hash_files(&network_files)?, None)];
    for (role, data) in [("calibration", &calibration), ("evaluation", &evaluation)] {
        hashes.extend(data.as_ref().map(|data| input(role, data.digest(), Some(data.count()))));
    }
    if let Some(path) = target_file {
        let text = fs::read_to_string(path).in_file(path).map_err(|error| error.at_key("quantize.target"))?;
        // A checkout may give the file other line ends.
        hashes.push(input("target", blake3::hash(text.replace("\r\n", "\n").as_bytes()), None));
    }
    let float_size = network_files.iter().map(|path| Ok(fs::metadata(path).in_file(path)?.len())).sum::<Result<_>>()?;
    let format = network.format;
    Ok((network, Inputs { calibration, evaluation, format, float_size, hashes, files, watched }))
}
