//! The interpreter: takes a pipeline through load, optimize, refine, quantize and export.

mod compute;
mod export;
mod guard;
mod load;

use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::config::Pipeline;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::Record;
use crate::report::Account;
use crate::report::diff::Diff;
use crate::stages;
pub use guard::refuse_shared_outputs;

/// What to do with a result.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// Write it.
    Run,
    /// Compare it with the snapshot.
    Check,
}

pub struct Outcome {
    pub account: Account,
    pub verdict: Verdict,
    /// Whether the whole result came from the cache.
    pub cached: bool,
    pub times: Vec<(&'static str, Duration)>,
}

pub enum Verdict {
    /// The result misses a limit, so nothing was written or compared.
    Refused(Error),
    Written {
        network_changed: bool,
        snapshot_changed: bool,
    },
    Matches,
    Differs(Diff),
    /// The snapshot is missing or damaged.
    Unrecorded(Error),
}

/// What would be quantized, without reading any sample.
pub fn plan(pipeline: &Pipeline) -> Result<Record> {
    let planned = || Ok(stages::optimize(load::network(pipeline)?.0, &pipeline.settings)?.plan_record());
    planned().map_err(|error| pipeline.locate(error))
}

/// Calls `before_writing` when the work is done and only the outputs remain to be written.
pub fn interpret(
    pipeline: &Pipeline,
    mode: Mode,
    cache: &Cache,
    progress: &dyn Progress,
    before_writing: fn(),
) -> Result<Outcome> {
    let outcome = || {
        let mut clock = Clock { progress, times: Vec::new() };
        let (network, inputs) = clock.time("load", || load::load(pipeline))?;
        let computed = compute::compute(pipeline, network, &inputs, mode, cache, &mut clock)?;
        let size = [inputs.float_size, computed.size];
        let account = Account { inputs: inputs.hashes, format: inputs.format, size, record: computed.record };
        let verdict = match (&account.record.shortfall, computed.files) {
            (Some(shortfall), _) => Verdict::Refused(Error::new(&shortfall.message).with_help(&shortfall.help)),
            (None, Some(files)) => {
                before_writing();
                clock.time("export", || export::write(pipeline, &account, &files, &inputs.files))?
            }
            (None, None) => clock.time("export", || export::compare(pipeline, &account))?,
        };
        Ok(Outcome { account, verdict, cached: computed.cached, times: clock.times })
    };
    outcome().map_err(|error| pipeline.locate(error))
}

/// Announces stages and adds up the time of each.
struct Clock<'a> {
    progress: &'a dyn Progress,
    times: Vec<(&'static str, Duration)>,
}

impl Clock<'_> {
    fn time<T>(&mut self, stage: &'static str, work: impl FnOnce() -> T) -> T {
        self.progress.begin(stage, 0);
        let start = Instant::now();
        let result = work();
        match self.times.last_mut() {
            Some((last, time)) if *last == stage => *time += start.elapsed(),
            _ => self.times.push((stage, start.elapsed())),
        }
        result
    }
}
