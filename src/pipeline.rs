//! The interpreter: takes a pipeline through load, optimize, refine, quantize and export.

mod compute;
mod export;
mod guard;
mod load;
mod rebuild;

use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::config::Pipeline;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::Record;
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
    /// Make the network from the recipe, without samples, and write it.
    Build,
    /// Make it so, and compare it with the snapshot and with any exported network.
    Verify,
}

pub struct Outcome {
    /// `None` where a recipe gave no network.
    pub record: Option<Record>,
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
        recipe_changed: bool,
        snapshot_changed: bool,
    },
    Built {
        network_changed: bool,
    },
    Matches,
    /// With the fault of a recipe that is missing or damaged besides.
    Differs(Diff, Option<Error>),
    /// The snapshot or the recipe is missing or damaged.
    Unrecorded(Error),
    /// The pipeline, the recipe, the snapshot and the exported network do not all belong together.
    Inconsistent(Error),
}

impl Verdict {
    pub fn fault(&self) -> Option<&Error> {
        match self {
            Self::Refused(fault) | Self::Unrecorded(fault) | Self::Inconsistent(fault) => Some(fault),
            Self::Differs(_, fault) => fault.as_ref(),
            Self::Written { .. } | Self::Built { .. } | Self::Matches => None,
        }
    }
}

/// What would be quantized, without reading any sample.
pub fn plan(pipeline: &Pipeline) -> Result<Record> {
    let planned = || stages::optimize(load::network(pipeline)?.0, &pipeline.settings)?.plan_record();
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
    let mut clock = Clock { progress, times: Vec::new() };
    let outcome = match mode {
        Mode::Run | Mode::Check => from_samples(pipeline, mode, cache, &mut clock, before_writing),
        Mode::Build | Mode::Verify => from_recipe(pipeline, mode, &mut clock, before_writing),
    };
    outcome.map(|outcome| Outcome { times: clock.times, ..outcome }).map_err(|error| pipeline.locate(error))
}

fn from_samples(
    pipeline: &Pipeline,
    mode: Mode,
    cache: &Cache,
    clock: &mut Clock,
    before_writing: fn(),
) -> Result<Outcome> {
    let (loaded, sets) = clock.time("load", || load::load(pipeline, true))?;
    let computed = compute::compute(pipeline, &loaded, &sets, cache, clock)?;
    let verdict = match &computed.record.shortfall {
        Some(shortfall) => Verdict::Refused(Error::new(&shortfall.message).with_help(&shortfall.help)),
        None if mode == Mode::Run => {
            before_writing();
            clock.time("export", || export::write(pipeline, &loaded, &computed))?
        }
        None => clock.time("export", || export::compare(pipeline, &loaded, &computed))?,
    };
    Ok(Outcome { record: Some(computed.record), verdict, cached: computed.cached, times: Vec::new() })
}

fn from_recipe(pipeline: &Pipeline, mode: Mode, clock: &mut Clock, before_writing: fn()) -> Result<Outcome> {
    let (loaded, _) = clock.time("load", || load::load(pipeline, false))?;
    let outcome = |record, verdict| Ok(Outcome { record, verdict, cached: false, times: Vec::new() });
    // What keeps `build` from working is a finding for a check.
    let recipe = match clock.time("load", || rebuild::earlier_recipe(pipeline, loaded.float_bytes))? {
        Err(fault) if mode == Mode::Verify => return outcome(None, Verdict::Unrecorded(fault)),
        recipe => recipe?,
    };
    let rebuild = || {
        let rebuilt = rebuild::rebuild(pipeline, &loaded, &recipe)?;
        rebuild::refuse_other_keys(pipeline, &recipe.sources, &rebuild::source_keys(pipeline)).map(|()| rebuilt)
    };
    let rebuilt = match clock.time("quantize", rebuild) {
        Err(fault) if mode == Mode::Verify && fault.unplaced_key().is_none() => {
            return outcome(None, Verdict::Inconsistent(fault));
        }
        rebuilt => rebuilt?,
    };
    loaded.watched.refuse_changed()?;
    let verdict = if mode == Mode::Build {
        before_writing();
        clock.time("export", || export::write_network(pipeline, &loaded, &rebuilt.files))?
    } else {
        export::verify(pipeline, &recipe, &rebuilt)?
    };
    outcome(Some(rebuilt.record), verdict)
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
