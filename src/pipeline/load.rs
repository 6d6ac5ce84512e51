//! The load stage: opens everything that a pipeline reads, and identifies it by content.

use std::fs;
use std::path::PathBuf;

use super::{Mode, export, guard, rebuild};
use crate::cache::disk;
use crate::config::Pipeline;
use crate::data::{Dataset, Source, States};
use crate::error::{InFile, Result};
use crate::format;
use crate::ir::Network;
use crate::output::NetworkFiles;
use crate::record::{Files, Input, InputRole};
use crate::sample::Samples;

pub struct Loaded {
    pub network: Network,
    pub float_bytes: u64,
    pub hashes: Vec<Input>,
    /// Every file that the run reads.
    pub files: Vec<PathBuf>,
    /// The files that are read again after they were hashed.
    pub watched: guard::Watched,
}

#[derive(Default)]
pub struct Sets {
    pub calibration: Option<Dataset>,
    pub evaluation: Option<Dataset>,
}

/// The network and its files.
pub fn network(pipeline: &Pipeline) -> Result<(Network, Vec<PathBuf>)> {
    format::load_with_files(&pipeline.network).map_err(|error| error.at_key("network.path"))
}

/// Also refuses, before any costly work, a pipeline whose results could not be written.
pub fn load(pipeline: &Pipeline, mode: Mode, given: &[Option<Source>; 2]) -> Result<(Loaded, Sets)> {
    let reads_samples = !matches!(mode, Mode::Build | Mode::Verify);
    let mut watched = guard::Watched::default();
    watched.add(std::slice::from_ref(&pipeline.network));
    let (network, network_files) = network(pipeline)?;
    let states = States::find(&network, &pipeline.settings.states)?;
    let open = |written: &[Source], given: &Option<Source>, key| {
        let sources = given.as_ref().map_or(written, std::slice::from_ref);
        (reads_samples && !sources.is_empty()).then(|| Dataset::open(sources, key, &network, &states)).transpose()
    };
    let (calibration, evaluation) =
        (open(&pipeline.calibration, &given[0], "calibration")?, open(&pipeline.evaluation, &given[1], "evaluation")?);
    let target_file = pipeline.settings.quantize.target.iter().find(|target| crate::target::is_file(target));

    let data_files = calibration.iter().chain(&evaluation).flat_map(Dataset::files);
    let mut files: Vec<_> = network_files.iter().chain(data_files).chain(target_file).cloned().collect();
    watched.add(&files);
    files.extend_from_slice(pipeline.files());
    if mode != Mode::Measure {
        guard::refuse_overwriting(pipeline, &files)?;
    }
    let float_bytes =
        network_files.iter().map(|path| Ok(fs::metadata(path).in_file(path)?.len())).sum::<Result<_>>()?;
    if matches!(mode, Mode::Run | Mode::Check) {
        // Only a snapshot or recipe that is unreadable or of a newer format stops a run.
        _ = (export::earlier_snapshot(pipeline)?, rebuild::earlier_recipe(pipeline, float_bytes)?);
    }

    let input = |role, hash: blake3::Hash, samples| Input { role, hash: hash.to_string(), samples };
    let mut hashes = vec![input(InputRole::Network, disk::hash_files(&network_files)?, None)];
    for (role, data) in [(InputRole::Calibration, &calibration), (InputRole::Evaluation, &evaluation)] {
        hashes.extend(data.as_ref().map(|data| input(role, data.digest(), Some(data.count()))));
    }
    if let Some(path) = target_file {
        let text = fs::read_to_string(path).in_file(path).map_err(|error| error.at_key("quantize.target"))?;
        // A checkout may give the file other line ends.
        hashes.push(input(InputRole::Target, blake3::hash(text.replace("\r\n", "\n").as_bytes()), None));
    }
    Ok((Loaded { network, float_bytes, hashes, files, watched }, Sets { calibration, evaluation }))
}

impl Loaded {
    /// What was read, and what was made of it.
    pub fn files_with(&self, made: &NetworkFiles) -> Files {
        let (inputs, format, float_bytes) = (self.hashes.clone(), self.network.format, self.float_bytes);
        Files { inputs, format, float_bytes, bytes: made.size(), hash: made.hash.clone() }
    }
}
