//! A pipeline's recipe: reading it, telling whether it belongs to the pipeline, and making its network.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Serialize;

use super::load::Loaded;
use crate::config::Pipeline;
use crate::data::Source;
use crate::error::{Error, InFile, Result};
use crate::output::NetworkFiles;
use crate::recipe::{self, RecipeFile};
use crate::record::{Files, InputRole, Record};
use crate::stages;

/// A network that was made from a recipe.
pub struct Rebuilt {
    pub files: NetworkFiles,
    pub record: Record,
}

/// A file's content, or `None` if it does not exist.
pub fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        read => read.in_file(path).map(Some),
    }
}

pub fn run_again(pipeline: &Pipeline) -> String {
    format!("`quantline run {}` writes the recipe and the snapshot together; commit both", pipeline.file.display())
}

/// The inner error says that the recipe is missing or damaged, which a run puts right.
pub fn earlier_recipe(pipeline: &Pipeline, float_bytes: u64) -> Result<Result<RecipeFile>> {
    let name = pipeline.export.recipe.display().to_string();
    let Some(content) = read_if_there(&pipeline.export.recipe)? else {
        let help = format!(
            "run `quantline run {}` once, with the samples, and commit the recipe beside the snapshot",
            pipeline.file.display()
        );
        return Ok(Err(Error::new(format!("there is no recipe {name} yet")).with_help(help)));
    };
    recipe::refuse_newer(&content, &name)?;
    Ok(RecipeFile::decode(&content, &name, float_bytes))
}

/// How the pipeline prepares its samples. Where they lie does not matter.
pub fn source_keys(pipeline: &Pipeline) -> Vec<(String, String)> {
    #[derive(Serialize)]
    struct Tables {
        calibration: Vec<Source>,
        evaluation: Vec<Source>,
    }
    let mut tables = Tables { calibration: pipeline.calibration.clone(), evaluation: pipeline.evaluation.clone() };
    tables
        .calibration
        .iter_mut()
        .chain(&mut tables.evaluation)
        .for_each(|source| source.resolve_paths(|_, _| PathBuf::from("...")));
    stages::dotted_keys(&tables)
}

/// Fails, and names the keys, unless the pipeline has what the recipe was made with.
pub fn refuse_other_keys(
    pipeline: &Pipeline,
    recorded: &[(String, String)],
    present: &[(String, String)],
) -> Result<()> {
    let value = |keys: &[(String, String)], key: &str| {
        keys.iter().find(|(own, _)| own == key).map_or("not set".to_owned(), |(_, value)| value.clone())
    };
    let keys = present.iter().chain(recorded).map(|(key, _)| key).unique();
    let changes =
        keys.map(|key| (key, value(recorded, key), value(present, key))).filter(|(_, before, now)| before != now);
    let changes = changes.take(4).map(|(key, before, now)| format!("`{key}` was {before} and is {now}")).join("; ");
    if changes.is_empty() {
        return Ok(());
    }
    let message = format!("the recipe {} was made with other settings: {changes}", pipeline.export.recipe.display());
    Err(Error::new(message).with_help(run_again(pipeline)))
}

pub fn rebuild(pipeline: &Pipeline, loaded: &Loaded, file: &RecipeFile) -> Result<Rebuilt> {
    let name = pipeline.export.recipe.display();
    if let Some(input) = loaded.hashes.iter().find(|input| !file.inputs.contains(input)) {
        let what = match input.role {
            InputRole::Network => format!("another float network than {}", pipeline.network.display()),
            InputRole::Target => "another target file".to_owned(),
            InputRole::Calibration | InputRole::Evaluation => "other samples".to_owned(),
        };
        return Err(Error::new(format!("the recipe {name} was made from {what}")).with_help(run_again(pipeline)));
    }
    let optimized = stages::optimize_with(loaded.network.clone(), &pipeline.settings, file.folded.clone())?;
    refuse_other_keys(pipeline, &file.settings, &optimized.listed_settings())?;
    let misfit =
        |cause: String| Error::new(format!("the recipe {name} cannot be used: {cause}")).with_help(run_again(pipeline));
    let artifact = optimized.build(file.recipe.clone()).map_err(|error| misfit(error.to_string()))?;
    let files = NetworkFiles::encode(&artifact.network, &pipeline.export.path)?;
    if files.hash != file.network_hash {
        return Err(misfit("it does not give the network whose hash it records".to_owned()));
    }
    let mut record = artifact.record;
    record.set_files(Files { inputs: file.inputs.clone(), ..loaded.files_with(&files) });
    Ok(Rebuilt { files, record })
}
