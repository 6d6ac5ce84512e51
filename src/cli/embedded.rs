//! The command's work for a program that brings its own samples and metric. The Python package is built on it.

use std::path::{Path, PathBuf};

pub use bytes::Bytes;

use super::arguments::CACHE_LIMIT_MIB;
use super::{pipelines, summary, terminal};
use crate::cache::{self, Cache};
use crate::config::Pipeline;
use crate::data::{Column, Dataset, Entry, Given, Source, States};
use crate::error::{Error, ErrorKind, Result};
use crate::ir::Network;
use crate::output::{Identity, Transaction};
pub use crate::pipeline::Mode;
use crate::pipeline::{self, Caller, Outcome, Verdict};
use crate::progress::Progress;
use crate::report::html;
pub use crate::report::words::printable;
use crate::tensor::{DType, Tensor};
use crate::{exec, format};

const SETS: [&str; 2] = ["calibration", "evaluation"];
/// No input has this name.
const LABELS: &str = "(labels)";

/// A name, NumPy's name for the type, a shape, and the elements in row-major order.
pub type Array<Elements> = (String, String, Vec<usize>, Elements);

/// Scores the outputs of every evaluation sample. `None` ends the run.
pub type Metric<'a> = &'a (dyn Fn(Vec<Vec<Array<Bytes>>>) -> Option<f64> + Sync);

/// A pipeline, and the samples that have been given for it.
pub struct Job {
    pipeline: Pipeline,
    network: Network,
    states: States,
    samples: [Option<Source>; 2],
}

/// A job's result.
pub struct Finished {
    pipeline: Pipeline,
    outcome: Outcome,
}

/// Names the file that holds this code, whose content is part of the cache's keys. Call it once, first.
pub fn loaded_from(library: PathBuf) {
    _ = cache::LIBRARY.set(library);
    exec::hide_caught_panics();
}

/// An error as the command prints it, without colours.
pub fn diagnostic(error: &Error) -> String {
    plain(&terminal::diagnostic(error))
}

fn plain(styled: &str) -> String {
    anstream::adapter::strip_str(styled).to_string().trim_end().to_owned()
}

impl Job {
    /// `file` is a network, or else a pipeline file. `settings` are TOML.
    pub fn new(file: &Path, is_network: bool, settings: &str) -> Result<Self> {
        let pipeline =
            if is_network { Pipeline::of_network(file, settings) } else { Pipeline::load_with(file, settings) };
        let pipeline = pipeline.map_err(|error| error.of_kind(ErrorKind::Settings))?;
        let network = format::load(&pipeline.network).map_err(|error| pipeline.locate(error.at_key("network.path")))?;
        let states = States::find(&network, &pipeline.settings.states).map_err(|error| pipeline.locate(error))?;
        Ok(Self { pipeline, network, states, samples: [None, None] })
    }

    /// For each entry, the names of each input that samples must feed.
    pub fn inputs(&self) -> Vec<Vec<[String; 2]>> {
        let of_entry = |entry: Entry| {
            let is_state =
                |position| self.states.are_named() && self.states.of(entry.graph).any(|pair| pair.input == position);
            let fed = entry.inputs.iter().enumerate().filter(|(position, _)| !is_state(*position));
            fed.map(|(_, input)| [input.name.clone(), input.short_name.clone()]).collect()
        };
        Entry::all(&self.network).into_iter().map(of_entry).collect()
    }

    /// Whether each item of samples is a sequence.
    pub fn takes_sequences(&self) -> bool {
        self.states.are_named()
    }

    /// Whether a limit needs labels.
    pub fn needs_labels(&self) -> bool {
        let settings = &self.pipeline.settings;
        settings
            .outputs
            .iter()
            .map(|output| output.max_top1_drop)
            .chain([settings.accuracy.max_top1_drop])
            .any(|drop| drop.is_some())
    }

    /// Adds what one `.npz` file would hold. The first item of a set is checked at once, since the rest may take long.
    pub fn add(&mut self, is_evaluation: bool, arrays: &[Array<&[u8]>], labels: Option<Array<&[u8]>>) -> Result<()> {
        let (key, slot) = (SETS[usize::from(is_evaluation)], &mut self.samples[usize::from(is_evaluation)]);
        let is_first = slot.is_none();
        let source = slot.get_or_insert_with(|| Source {
            arrays: Some(key.into()),
            labels: labels.is_some().then(|| Column::Name(LABELS.into())),
            ..Source::default()
        });
        let labels = labels.map(|(_, dtype, shape, bytes)| (LABELS.to_owned(), dtype, shape, bytes));
        let tensors = arrays.iter().chain(&labels).map(|array| Ok((array.0.clone(), tensor(array)?)));
        source.given.get_or_insert_with(Given::default).add(tensors.collect::<Result<_>>()?)?;
        if is_first {
            self.pipeline.forget_place(key);
            Dataset::open(std::slice::from_ref(source), key, &self.network, &self.states)?;
        }
        Ok(())
    }

    /// `threads` of 0 are one for each core.
    pub fn run(
        self,
        mode: Mode,
        metric: Option<Metric<'_>>,
        progress: &dyn Progress,
        threads: usize,
        uses_cache: bool,
    ) -> Result<Finished> {
        let Self { pipeline, network, samples, .. } = self;
        drop(network);
        let score = |outputs: Vec<Vec<(String, Tensor)>>| {
            let array = |(name, output): (String, Tensor)| {
                (name, output.dtype().to_string(), output.shape().to_vec(), output.bytes().clone())
            };
            let outputs = outputs.into_iter().map(|named| named.into_iter().map(array).collect()).collect();
            metric
                .and_then(|metric| metric(outputs))
                .ok_or_else(|| Error::new("the metric failed").of_kind(ErrorKind::Cancelled))
        };
        // A pool of its own also works in a process that was forked.
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20).build().map_err(Error::new)?;
        let outcome = pool.install(|| {
            let cache = if uses_cache { pipelines::cache_in(None, CACHE_LIMIT_MIB) } else { Cache::disabled() };
            let metric = metric.is_some().then_some(&score as _);
            pipeline::interpret(&pipeline, mode, &Caller { samples, metric, ..Caller::new(&cache, progress) })
        })?;
        match outcome.verdict {
            Verdict::Refused(error) => Err(error.of_kind(ErrorKind::Accuracy)),
            _ => Ok(Finished { pipeline, outcome }),
        }
    }
}

fn tensor((name, dtype, shape, bytes): &Array<&[u8]>) -> Result<Tensor> {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let known = [F32, F16, F64, I8, U8, I16, U16, I32, U32, I64, U64, Bool]
        .into_iter()
        .find(|known| known.to_string() == *dtype);
    let dtype = known.ok_or_else(|| {
        Error::new(format!("the array `{name}` holds {dtype}, not real numbers of up to 64 bits"))
            .of_kind(ErrorKind::Samples)
    })?;
    Tensor::from_bytes(dtype, shape.clone(), Bytes::copy_from_slice(bytes))
}

impl Finished {
    /// Whether the command would exit with 0.
    pub fn is_done(&self) -> bool {
        self.outcome.verdict.is_done()
    }

    /// What the command prints.
    pub fn text(&self) -> String {
        let fault = self.outcome.verdict.fault().map(terminal::diagnostic).unwrap_or_default();
        plain(
            &(summary::outcome(&self.pipeline.file, &self.pipeline, &self.outcome, 10, summary::Reader::Python)
                + &fault),
        )
    }

    /// What it prints for this pipeline with `--json`.
    pub fn json(&self) -> String {
        let mut json = pipelines::outcome_json(&self.pipeline.file, &self.pipeline, &self.outcome);
        if self.pipeline.files().is_empty() {
            ["pipeline", "network", "recipe", "snapshot"].iter().for_each(|key| json[key] = serde_json::Value::Null);
        }
        json.to_string()
    }

    /// The report's page.
    pub fn html(&self) -> Option<String> {
        Some(html::page(&self.pipeline.network.file_name()?.to_string_lossy(), self.outcome.record.as_ref()?))
    }

    /// Writes the network, whole or not at all, and never over the float one.
    pub fn save(&self, path: &Path) -> Result<()> {
        let files = self.outcome.files.as_ref().ok_or_else(|| Error::new("there is no network to save"))?;
        let save = || {
            if Identity::of(&self.pipeline.network).ok() == Some(Identity::of(path)?) {
                return Err(
                    Error::new(format!("{} is the float network", path.display())).with_help("choose another name")
                );
            }
            let mut transaction = Transaction::begin(&[path])?;
            files.stage(&mut transaction, path, &[])?;
            transaction.commit()
        };
        save().map_err(|error| error.of_kind(ErrorKind::Io))
    }
}
