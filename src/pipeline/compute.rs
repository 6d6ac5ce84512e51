//! The stages between load and export, or their result from the cache.

use super::load::{Loaded, Sets};
use super::{Caller, Clock, rebuild};
use crate::cache::Slot;
use crate::config::Pipeline;
use crate::data::Dataset;
use crate::error::{Error, ErrorKind, Result};
use crate::format::Encoded;
use crate::output::NetworkFiles;
use crate::recipe::RecipeFile;
use crate::record::Record;
use crate::sample::Samples;
use crate::stages::{self, Context, TaskMetric};

pub struct Computed {
    pub record: Record,
    pub recipe: RecipeFile,
    pub files: NetworkFiles,
    pub cached: bool,
}

pub fn compute(
    pipeline: &Pipeline,
    loaded: &Loaded,
    sets: &Sets,
    caller: &Caller<'_>,
    clock: &mut Clock,
) -> Result<Computed> {
    // Floats have no `Hash`, and their debug form is exact. Nothing of `[export]` is in the key.
    let key = (&loaded.hashes, format!("{:?}", pipeline.settings));
    let cache = caller.cache;
    // A function has no hash.
    let slots = cache.slot(&("record", &key)).zip(cache.slot(&("network", &key))).filter(|_| caller.metric.is_none());
    let sources = rebuild::source_keys(pipeline);
    if let Some(kept) = slots.as_ref().and_then(|slots| clock.time("load", || recall(slots))) {
        return Ok(Computed { recipe: RecipeFile { sources, ..kept.recipe }, ..kept });
    }

    let ordered = sets.evaluation.as_ref().filter(|_| caller.metric.is_some()).map(Dataset::in_given_order);
    if caller.metric.is_some() && ordered.is_none() {
        return Err(Error::new("a metric needs evaluation samples")
            .with_help("pass `evaluation`, in the order in which the metric expects their outputs")
            .of_kind(ErrorKind::Samples));
    }
    let context = Context {
        metric: caller.metric.zip(ordered.as_ref()).map(|(score, samples)| TaskMetric { score, samples }),
        calibration: sets.calibration.as_ref().map(|data| data as &dyn Samples),
        evaluation: sets.evaluation.as_ref().map(|data| data as &dyn Samples),
        cache,
        progress: clock.progress,
    };
    let optimized = clock.time("optimize", || stages::optimize(loaded.network.clone(), &pipeline.settings))?;
    let folded = optimized.folded.clone();
    let refined = clock.time("refine", || stages::refine(optimized, context))?;
    let artifact = clock.time("quantize", move || stages::quantize(&refined))?;
    clock.time("export", || {
        let (mut record, files) = (artifact.record, NetworkFiles::encode(&artifact.network, &pipeline.export.path)?);
        loaded.watched.refuse_changed()?;
        record.set_files(loaded.files_with(&files));
        let (inputs, settings, network_hash) = (loaded.hashes.clone(), record.settings.clone(), files.hash.clone());
        let recipe = RecipeFile { inputs, settings, sources, network_hash, folded, recipe: artifact.recipe };
        // A network with a side file holds that file's name, which depends on `[export]`.
        if let Some((record_slot, network_slot)) = slots.as_ref().filter(|_| files.encoded.side.is_none()) {
            network_slot.write(&files.encoded.main);
            record_slot.write_value(&(&record, &recipe));
        }
        Ok(Computed { record, recipe, files, cached: false })
    })
}

fn recall((record_slot, network_slot): &(Slot, Slot)) -> Option<Computed> {
    let (record, recipe): (Record, RecipeFile) = record_slot.read_value()?;
    let encoded = Encoded { main: vec![network_slot.read()?], side: None };
    let files = NetworkFiles { encoded, side_name: String::new(), hash: recipe.network_hash.clone() };
    Some(Computed { record, recipe, files, cached: true })
}
