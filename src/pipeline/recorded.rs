//! The snapshot that a pipeline has already, if that is still its result.

use super::{Mode, export, load, rebuild};
use crate::config::Pipeline;
use crate::report::snapshot::Snapshot;

/// The recipe must fit the network, the settings and the snapshot. Samples count only where they are there to be read.
pub fn recorded_snapshot(pipeline: &Pipeline) -> Option<Snapshot> {
    let snapshot = export::earlier_snapshot(pipeline).ok()?.ok()?;
    let load = |mode| load::load(pipeline, mode, &[None, None]);
    let (loaded, _) = load(Mode::Measure).or_else(|_| load(Mode::Verify)).ok()?;
    let recipe = rebuild::earlier_recipe(pipeline, loaded.float_bytes).ok()?.ok()?;
    rebuild::refuse_other_keys(pipeline, &recipe.sources, &rebuild::source_keys(pipeline)).ok()?;
    let rebuilt = rebuild::rebuild(pipeline, &loaded, &recipe).ok()?;
    (snapshot.network_hash() == Some(&rebuilt.files.hash)).then_some(snapshot)
}
