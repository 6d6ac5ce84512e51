//! The `run`, `build` and `check` commands: each pipeline in turn, whatever became of the one before.

use std::path::{Path, PathBuf};

use miette::Diagnostic;
use serde_json::{Value, json};

use super::arguments::{Options, Pipelines};
use super::terminal::{self, Bar, print, print_json};
use super::{Status, signals, summary};
use crate::cache::Cache;
use crate::config::Pipeline;
use crate::error::{Error, Result};
use crate::pipeline::{self, Caller, Mode, Outcome, Verdict};
use crate::report::words::counted;

pub fn interpret_all(arguments: &Pipelines, mode: Mode, options: &Options) -> Result<Status> {
    signals::end_on_interrupt();
    let cache = if matches!(mode, Mode::Run | Mode::Check) { open_cache(options) } else { Cache::disabled() };
    let (mut statuses, mut documents, mut done) = (Vec::new(), Vec::new(), Vec::new());
    for file in &arguments.files {
        let result = Pipeline::load(file, &arguments.sets.sets).and_then(|pipeline| {
            if matches!(mode, Mode::Run | Mode::Build) {
                pipeline::refuse_shared_outputs(&pipeline, &done)?;
            }
            Ok((interpret(&pipeline, mode, &cache)?, pipeline))
        });
        let (outcome, pipeline) = match result {
            Ok(interpreted) => interpreted,
            Err(error) => {
                if arguments.files.len() > 1 && !options.json {
                    print(&summary::failure(file))?;
                }
                terminal::complain(&error);
                statuses.push(Status::Failed);
                documents.push(json!({ "pipeline": text(file), "status": "failed", "error": error_json(&error) }));
                continue;
            }
        };
        if options.json {
            documents.push(outcome_json(file, &pipeline, &outcome));
        } else {
            print(&summary::outcome(file, &pipeline, &outcome, arguments.detail.limit(), summary::Reader::Command))?;
        }
        if let Some(error) = outcome.verdict.fault() {
            terminal::complain(error);
        }
        statuses.push(if outcome.verdict.is_done() { Status::Done } else { Status::Finding });
        done.push(pipeline);
    }
    if options.json {
        print_json(&documents)?;
    } else if statuses.len() > 1 {
        let passed = statuses.iter().filter(|&&status| status == Status::Done).count();
        print(&format!("{passed} of {} passed\n", counted(statuses.len(), "pipeline")))?;
    }
    Ok(statuses.into_iter().max().unwrap_or(Status::Done))
}

pub fn interpret(pipeline: &Pipeline, mode: Mode, cache: &Cache) -> Result<Outcome> {
    signals::blame_bus_errors_on(&pipeline.network);
    let bar = Bar::new(&pipeline.file);
    pipeline::interpret(pipeline, mode, &Caller { before_writing: signals::before_writing, ..Caller::new(cache, &bar) })
}

pub fn open_cache(options: &Options) -> Cache {
    if options.no_cache { Cache::disabled() } else { cache_in(options.cache_dir.clone(), options.cache_limit_mib) }
}

/// Without a `folder`, it is the user's own.
pub fn cache_in(folder: Option<PathBuf>, limit_mib: u64) -> Cache {
    let folder = folder.or_else(|| Some(dirs::cache_dir()?.join("quantline")));
    folder.map_or_else(Cache::disabled, |folder| Cache::open(&folder, limit_mib.saturating_mul(1 << 20)))
}

fn text(path: &Path) -> Value {
    path.to_string_lossy().into()
}

fn error_json(error: &Error) -> Value {
    json!({ "message": error.to_string(), "help": error.help().map(|help| help.to_string()) })
}

pub fn outcome_json(file: &Path, pipeline: &Pipeline, outcome: &Outcome) -> Value {
    let export = &pipeline.export;
    let (status, diff) = match &outcome.verdict {
        Verdict::Written { .. } => ("written", None),
        Verdict::Built { .. } => ("built", None),
        Verdict::Measured => ("quantized", None),
        Verdict::Matches => ("matches", None),
        Verdict::Differs(diff, _) => ("differs", Some(diff)),
        Verdict::Unrecorded(_) => ("unrecorded", None),
        Verdict::Inconsistent(_) => ("inconsistent", None),
        Verdict::Refused(_) => ("refused", None),
    };
    let record = outcome.record.as_ref();
    let files = record.and_then(|record| record.files.as_ref());
    let floats = record.iter().flat_map(|record| &record.nodes).filter(|node| node.stays_float);
    json!({
        "pipeline": text(file),
        "status": status,
        "error": outcome.verdict.fault().map(error_json),
        "diff": diff,
        "network": text(&export.path),
        "recipe": text(&export.recipe),
        "snapshot": text(&export.snapshot),
        "report": export.report.as_deref().map(text),
        "inputs": files.map(|files| &files.inputs),
        "bytes": files.map(|files| json!({ "before": files.float_bytes, "after": files.bytes })),
        "integer_share": record.map(|record| record.integer_share),
        "speed": record.map(|record| &record.speeds),
        "padding_mask": record.map(|record| &record.padding_mask),
        "accuracy": record.map(|record| &record.accuracy),
        "metric": record.map(|record| &record.scores),
        "float_nodes": floats.map(|node| json!({ "name": node.name, "op": node.op, "reason": node.reason })).collect::<Value>(),
        "raised": record.map(|record| &record.raised),
        "advice": record.map(|record| &record.advice),
        "work": record.map(|record| json!({ "float": record.work[0], "quantized": record.work[1] })),
        "notes": record.map(|record| &record.notes),
        "cached": outcome.cached,
        "seconds": outcome.times.iter().map(|(stage, time)| (*stage, time.as_secs_f64())).collect::<Value>(),
    })
}
