//! The `compare` command.

use std::path::Path;

use super::arguments::{Options, Pipelines};
use super::terminal::{self, print, print_json};
use super::{Status, pipelines, signals};
use crate::cache::Cache;
use crate::config::Pipeline;
use crate::error::{InFile, Result};
use crate::pipeline::{self, Mode};
use crate::report::comparison::{Candidate, Comparison};
use crate::report::snapshot::{self, Snapshot};

pub fn compare(arguments: &Pipelines, markdown: bool, options: &Options) -> Result<Status> {
    signals::end_on_interrupt();
    let (cache, mut candidates) = (pipelines::open_cache(options), Vec::new());
    for file in &arguments.files {
        match candidate(file, &arguments.sets.sets, &cache) {
            Ok(candidate) => candidates.push(candidate),
            Err(error) => terminal::complain(&error),
        }
    }
    let status = if candidates.len() == arguments.files.len() { Status::Done } else { Status::Failed };
    let (is_empty, comparison) = (candidates.is_empty(), Comparison::of(candidates));
    match (options.json, markdown) {
        (true, _) => print_json(&comparison),
        _ if is_empty => Ok(()),
        (_, true) => print(&comparison.markdown(arguments.detail.limit())),
        _ => print(&comparison.text(arguments.detail.limit())),
    }?;
    Ok(status)
}

fn candidate(file: &Path, sets: &[String], cache: &Cache) -> Result<Candidate> {
    let name = file.display().to_string();
    if snapshot::is_snapshot(file) {
        return Ok(Candidate::new(&name, &Snapshot::parse(&std::fs::read(file).in_file(file)?, &name)?, None));
    }
    let pipeline = Pipeline::load(file, sets)?;
    if let Some(snapshot) = pipeline::recorded_snapshot(&pipeline) {
        return Ok(Candidate::new(&name, &snapshot, None));
    }
    let record = pipelines::interpret(&pipeline, Mode::Measure, cache)?.record.expect("samples give a record");
    Ok(Candidate::new(&name, &Snapshot::of(&record)?, record.shortfall.map(|shortfall| shortfall.message)))
}
