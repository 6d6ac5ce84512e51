//! The interpreter: takes a pipeline through load, optimize, refine, quantize and export.

mod compute;
mod export;
mod guard;
mod load;
mod rebuild;
mod recorded;

use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::config::Pipeline;
use crate::data::Source;
use crate::error::{Error, Result};
use crate::output::NetworkFiles;
use crate::progress::{self, Progress};
use crate::record::Record;
use crate::report::diff::Diff;
use crate::stages::{self, Scorer};
pub use guard::refuse_shared_outputs;
pub use recorded::recorded_snapshot;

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
    /// Only return it.
    Measure,
}

/// What a run gets from the program that starts it.
pub struct Caller<'a> {
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
    /// Called when the work is done and only the outputs remain to be written.
    pub before_writing: fn(),
    /// Samples that take the place of the pipeline's calibration and evaluation tables.
    pub samples: [Option<Source>; 2],
    pub metric: Option<Scorer<'a>>,
}

impl<'a> Caller<'a> {
    pub fn new(cache: &'a Cache, progress: &'a dyn Progress) -> Self {
        Self { cache, progress, before_writing: || (), samples: [None, None], metric: None }
    }
}

pub struct Outcome {
    /// `None` where a recipe gave no network.
    pub record: Option<Record>,
    pub files: Option<NetworkFiles>,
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
    Measured,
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
            Self::Written { .. } | Self::Built { .. } | Self::Measured | Self::Matches => None,
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self, Self::Written { .. } | Self::Built { .. } | Self::Measured | Self::Matches)
    }
}

/// What would be quantized, without reading any sample.
pub fn plan(pipeline: &Pipeline) -> Result<Record> {
    let planned = || stages::optimize(load::network(pipeline)?.0, &pipeline.settings)?.plan_record();
    planned().map_err(|error| pipeline.locate(error))
}

pub fn interpret(pipeline: &Pipeline, mode: Mode, caller: &Caller<'_>) -> Result<Outcome> {
    let mut clock = Clock { progress: caller.progress, times: Vec::new() };
    let outcome = match mode {
        Mode::Run | Mode::Check | Mode::Measure => from_samples(pipeline, mode, caller, &mut clock),
        Mode::Build | Mode::Verify => from_recipe(pipeline, mode, &mut clock, caller.before_writing),
    };
    outcome.map(|outcome| Outcome { times: clock.times, ..outcome }).map_err(|error| pipeline.locate(error))
}

fn from_samples(pipeline: &Pipeline, mode: Mode, caller: &Caller<'_>, clock: &mut Clock) -> Result<Outcome> {
    let (loaded, sets) = clock.time("load", || load::load(pipeline, mode, &caller.samples))?;
    // An input that changes under a run can make it fail in any way.
    let cause = |error| loaded.watched.refuse_changed().err().unwrap_or(error);
    let mut computed = compute::compute(pipeline, &loaded, &sets, caller, clock).map_err(cause)?;
    progress::go_on(caller.progress)?;
    let verdict = match &computed.record.shortfall {
        Some(shortfall) => Verdict::Refused(Error::new(&shortfall.message).with_help(&shortfall.help)),
        None if mode == Mode::Measure => Verdict::Measured,
        None if mode == Mode::Run => {
            (caller.before_writing)();
            clock.time("export", || export::write(pipeline, &loaded, &mut computed))?
        }
        None => clock.time("export", || export::compare(pipeline, &loaded, &computed))?,
    };
    let (record, files) = (Some(computed.record), Some(computed.files));
    Ok(Outcome { record, files, verdict, cached: computed.cached, times: Vec::new() })
}

fn from_recipe(pipeline: &Pipeline, mode: Mode, clock: &mut Clock, before_writing: fn()) -> Result<Outcome> {
    let (loaded, _) = clock.time("load", || load::load(pipeline, mode, &[None, None]))?;
    let outcome = |rebuilt: Option<rebuild::Rebuilt>, verdict| {
        let (record, files) = rebuilt.map(|rebuilt| (rebuilt.record, rebuilt.files)).unzip();
        Ok(Outcome { record, files, verdict, cached: false, times: Vec::new() })
    };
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
    outcome(Some(rebuilt), verdict)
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
