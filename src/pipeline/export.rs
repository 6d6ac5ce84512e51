//! The export stage: writes the network, recipe, snapshot and report, or compares them with those that are there.

use super::compute::Computed;
use super::load::Loaded;
use super::rebuild::{self, Rebuilt, earlier_recipe, read_if_there};
use super::{Verdict, guard};
use crate::config::Pipeline;
use crate::error::{Error, Result};
use crate::output::{NetworkFiles, Transaction};
use crate::recipe::RecipeFile;
use crate::report::diff::Diff;
use crate::report::html;
use crate::report::snapshot::{self, Snapshot};

/// The inner error says that the snapshot is missing or damaged, which a run puts right.
pub fn earlier_snapshot(pipeline: &Pipeline) -> Result<Result<Snapshot>> {
    let name = pipeline.export.snapshot.display().to_string();
    let Some(content) = read_if_there(&pipeline.export.snapshot)? else {
        let help = format!("`quantline run {}` writes it; commit it", pipeline.file.display());
        return Ok(Err(Error::new(format!("the snapshot {name} is missing")).with_help(help)));
    };
    snapshot::refuse_newer(&content, &name)?;
    Ok(Snapshot::parse(&content, &name))
}

fn refuse_other_snapshot(pipeline: &Pipeline, recipe: &RecipeFile, snapshot: &Snapshot) -> Result<()> {
    if snapshot.network_hash() == Some(&recipe.network_hash) { Ok(()) } else { Err(other_snapshot(pipeline)) }
}

fn other_snapshot(pipeline: &Pipeline) -> Error {
    let [recipe, snapshot] = [&pipeline.export.recipe, &pipeline.export.snapshot].map(|path| path.display());
    Error::new(format!("the recipe {recipe} makes another network than the snapshot {snapshot} describes"))
        .with_help(rebuild::run_again(pipeline))
}

/// The network of a recipe that belongs to this snapshot and pipeline. `None` where that is the one just computed.
fn recorded_network(
    pipeline: &Pipeline,
    loaded: &Loaded,
    computed: &Computed,
    recipe: &RecipeFile,
    snapshot: &Snapshot,
) -> Result<Option<NetworkFiles>> {
    refuse_other_snapshot(pipeline, recipe, snapshot)?;
    let is_same = RecipeFile { sources: computed.recipe.sources.clone(), ..recipe.clone() }.content()
        == computed.recipe.content();
    if is_same {
        return Ok(None);
    }
    // A merge can bring the hash of one run into the snapshot of another, so decisions and scales must agree too.
    let rebuilt = rebuild::rebuild(pipeline, loaded, recipe)?;
    let [described, made] = [snapshot.clone(), Snapshot::of(&rebuilt.record)?].map(Snapshot::without_measurements);
    if made.matches(&described) { Ok(Some(rebuilt.files)) } else { Err(other_snapshot(pipeline)) }
}

fn refuse_other_network(pipeline: &Pipeline, files: &NetworkFiles) -> Result<()> {
    let path = &pipeline.export.path;
    if !path.exists() || files.is_at(path) {
        return Ok(());
    }
    Err(Error::new(format!(
        "{} is not the network that the recipe {} makes",
        path.display(),
        pipeline.export.recipe.display()
    ))
    .with_help(format!("`quantline build {}` writes that network", pipeline.file.display())))
}

pub fn compare(pipeline: &Pipeline, loaded: &Loaded, computed: &Computed) -> Result<Verdict> {
    let (snapshot, recipe) = (Snapshot::of(&computed.record)?, earlier_recipe(pipeline, loaded.float_bytes)?);
    Ok(match (earlier_snapshot(pipeline)?, recipe) {
        (Err(fault), _) => Verdict::Unrecorded(fault),
        (Ok(earlier), recipe) if !snapshot.matches(&earlier) => {
            Verdict::Differs(Diff::between(&earlier, &snapshot), recipe.err())
        }
        (Ok(_), Err(fault)) => Verdict::Unrecorded(fault),
        (Ok(earlier), Ok(recipe)) => {
            let recorded = recorded_network(pipeline, loaded, computed, &recipe, &earlier);
            let checked =
                recorded.and_then(|files| refuse_other_network(pipeline, files.as_ref().unwrap_or(&computed.files)));
            checked.map_or_else(Verdict::Inconsistent, |()| Verdict::Matches)
        }
    })
}

/// Compares the snapshot and any exported network with what the recipe gave.
pub fn verify(pipeline: &Pipeline, recipe: &RecipeFile, rebuilt: &Rebuilt) -> Result<Verdict> {
    let earlier = match earlier_snapshot(pipeline)? {
        Ok(earlier) => earlier,
        Err(fault) => return Ok(Verdict::Unrecorded(fault)),
    };
    if let Err(fault) =
        refuse_other_snapshot(pipeline, recipe, &earlier).and_then(|()| refuse_other_network(pipeline, &rebuilt.files))
    {
        return Ok(Verdict::Inconsistent(fault));
    }
    let [earlier, snapshot] = [earlier, Snapshot::of(&rebuilt.record)?].map(Snapshot::without_measurements);
    Ok(if snapshot.matches(&earlier) {
        Verdict::Matches
    } else {
        Verdict::Differs(Diff::between(&earlier, &snapshot), None)
    })
}

/// Leaves in `computed` the network that it wrote.
pub fn write(pipeline: &Pipeline, loaded: &Loaded, computed: &mut Computed) -> Result<Verdict> {
    let (export, snapshot) = (&pipeline.export, Snapshot::of(&computed.record)?);
    let mut transaction = Transaction::begin(&guard::outputs(pipeline).map(|(_, path)| path).collect::<Vec<_>>())?;
    // Both are read under the transaction's lock, so that they belong to the network that is being replaced.
    let (earlier, recipe) = (earlier_snapshot(pipeline)?.ok(), earlier_recipe(pipeline, loaded.float_bytes)?.ok());
    // Another CPU's last bits give other bytes. While the snapshot matches, the recorded ones stand.
    let kept =
        earlier.as_ref().filter(|earlier| snapshot.matches(earlier)).zip(recipe).and_then(|(earlier, recipe)| {
            let files = recorded_network(pipeline, loaded, computed, &recipe, earlier).ok()?;
            Some((RecipeFile { sources: computed.recipe.sources.clone(), ..recipe }, files))
        });
    let files = kept.as_ref().and_then(|(_, files)| files.as_ref()).unwrap_or(&computed.files);
    let network_changed = files.stage(&mut transaction, &export.path, &loaded.files)?;
    if let Some(path) = &export.report {
        let title = pipeline.network.file_name().unwrap_or_default().to_string_lossy();
        transaction.stage(path, &[html::page(&title, &computed.record).into()])?;
    }
    let recipe = kept.as_ref().map_or(&computed.recipe, |(recipe, _)| recipe);
    let is_written =
        earlier_recipe(pipeline, loaded.float_bytes)?.is_ok_and(|there| there.content() == recipe.content());
    let recipe_changed = !is_written && transaction.stage(&export.recipe, &[recipe.encode().into()])?;
    // The snapshot is renamed last: if a kill comes between the renames, `check` fails until the next run.
    let is_recorded =
        |earlier: &Snapshot| snapshot.matches(earlier) && earlier.network_hash() == Some(&recipe.network_hash);
    let snapshot_changed = !earlier.as_ref().is_some_and(is_recorded);
    if snapshot_changed {
        transaction.stage(&export.snapshot, &[snapshot.text(earlier.as_ref()).into()])?;
    }
    transaction.commit()?;
    if let Some((_, Some(recorded))) = kept {
        computed.files = recorded;
    }
    Ok(Verdict::Written { network_changed, recipe_changed, snapshot_changed })
}

pub fn write_network(pipeline: &Pipeline, loaded: &Loaded, files: &NetworkFiles) -> Result<Verdict> {
    let mut transaction = Transaction::begin(&[&pipeline.export.path])?;
    let network_changed = files.stage(&mut transaction, &pipeline.export.path, &loaded.files)?;
    transaction.commit().map(|()| Verdict::Built { network_changed })
}
