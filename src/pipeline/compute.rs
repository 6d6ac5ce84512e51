//! The stages between load and export, or their result from the cache.

use super::load::Inputs;
use super::{Clock, Mode};
use crate::cache::{Cache, Slot};
use crate::config::Pipeline;
use crate::error::Result;
use crate::format::Encoded;
use crate::ir::Network;
use crate::output::NetworkFiles;
use crate::record::Record;
use crate::sample::Samples;
use crate::stages::{self, Context};

pub struct Computed {
    pub record: Record,
    /// Of the quantized network's files.
    pub size: u64,
    /// `None` where nothing is to be written.
    pub files: Option<NetworkFiles>,
    pub cached: bool,
}

pub fn compute(
    pipeline: &Pipeline,
    network: Network,
    inputs: &Inputs,
    mode: Mode,
    cache: &Cache,
    clock: &mut Clock,
) -> Result<Computed> {
    // Floats have no `Hash`, and their debug form is exact. Nothing of `[export]` is in the key.
    let key = (&inputs.hashes, format!("{:?}", pipeline.settings));
    let slots = cache.slot(&("record", &key)).zip(cache.slot(&("network", &key)));
    if let Some(kept) = slots.as_ref().and_then(|slots| clock.time("load", || recall(slots, mode))) {
        return Ok(kept);
    }

    let context = Context {
        calibration: inputs.calibration.as_ref().map(|data| data as &dyn Samples),
        evaluation: inputs.evaluation.as_ref().map(|data| data as &dyn Samples),
        cache,
        progress: clock.progress,
    };
    let optimized = clock.time("optimize", || stages::optimize(network, &pipeline.settings))?;
    let refined = clock.time("refine", || stages::refine(optimized, &context))?;
    let artifact = clock.time("quantize", move || stages::quantize(&refined, &context))?;
    clock.time("export", || {
        let (record, files) = (artifact.record, NetworkFiles::encode(&artifact.network, &pipeline.export.path)?);
        inputs.watched.refuse_changed()?;
        if let Some((record_slot, network_slot)) = &slots {
            // A network with a side file holds that file's name, which depends on `[export]`.
            if record.shortfall.is_none() && files.encoded.side.is_none() {
                network_slot.write(&files.encoded.main);
            }
            record_slot.write_value(&(&record, files.size()));
        }
        Ok(Computed { record, size: files.size(), files: (mode == Mode::Run).then_some(files), cached: false })
    })
}

fn recall((record_slot, network_slot): &(Slot, Slot), mode: Mode) -> Option<Computed> {
    let (record, size): (Record, u64) = record_slot.read_value()?;
    let mut files = None;
    if mode == Mode::Run && record.shortfall.is_none() {
        let encoded = Encoded { main: vec![network_slot.read()?], side: None };
        files = Some(NetworkFiles { encoded, side_name: String::new() });
    }
    Some(Computed { record, size, files, cached: true })
}
