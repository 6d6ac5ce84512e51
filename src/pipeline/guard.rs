//! Keeps outputs off inputs and off each other, and notices inputs that change during a run.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::config::Pipeline;
use crate::error::{Error, Result};
use crate::output::Identity;

/// Each file that a run writes, after its key.
pub fn outputs(pipeline: &Pipeline) -> impl Iterator<Item = (&'static str, &Path)> {
    let export = &pipeline.export;
    let report = export.report.as_deref().map(|path| ("export.report", path));
    [("export.path", export.path.as_path()), ("export.snapshot", &export.snapshot), ("export.recipe", &export.recipe)]
        .into_iter()
        .chain(report)
}

pub fn refuse_overwriting(pipeline: &Pipeline, inputs: &[PathBuf]) -> Result<()> {
    let mut taken: Vec<(&str, Identity)> = Vec::new();
    for (key, path) in outputs(pipeline) {
        let identity = Identity::of(path).map_err(|error| error.at_key(key))?;
        if let Some((other, _)) = taken.iter().find(|(_, other)| *other == identity) {
            return Err(clash(key, format!("`{key}` and `{other}` are the same file, {}", path.display())));
        }
        taken.push((key, identity));
    }
    for input in inputs {
        let identity = Identity::of(input).ok();
        if let Some((key, _)) = taken.iter().find(|(_, output)| Some(output) == identity.as_ref()) {
            return Err(clash(key, format!("`{key}` would overwrite {}, which is an input", input.display())));
        }
    }
    Ok(())
}

/// Fails if `pipeline` would overwrite a result of one that runs earlier in the same command.
pub fn refuse_shared_outputs(pipeline: &Pipeline, earlier: &[Pipeline]) -> Result<()> {
    let same = |a: &Path, b: &Path| Identity::of(a).is_ok_and(|a| Identity::of(b).is_ok_and(|b| a == b));
    for other in earlier.iter().filter(|other| !same(&other.file, &pipeline.file)) {
        if let Some((key, path)) = outputs(pipeline).find(|own| outputs(other).any(|theirs| same(own.1, theirs.1))) {
            let [first, second, path] = [&other.file, &pipeline.file, path].map(Path::display);
            return Err(pipeline.locate(clash(key, format!("{first} and {second} both write {path}"))));
        }
    }
    Ok(())
}

fn clash(key: &str, message: String) -> Error {
    Error::new(message).with_help(format!("give `{key}` a file of its own")).at_key(key)
}

/// Files with the size and time that they had when they were hashed.
#[derive(Default)]
pub struct Watched(Vec<(PathBuf, Option<(u64, SystemTime)>)>);

impl Watched {
    pub fn add(&mut self, files: &[PathBuf]) {
        self.0.extend(files.iter().map(|file| (file.clone(), stamp(file))));
    }

    /// A result of half-changed inputs belongs to no hash, so it must reach neither cache nor snapshot.
    pub fn refuse_changed(&self) -> Result<()> {
        match self.0.iter().find(|(file, earlier)| stamp(file) != *earlier) {
            Some((file, _)) => Err(Error::new(format!("{} changed during the run", file.display()))
                .with_help("run again once nothing is writing to it")),
            None => Ok(()),
        }
    }
}

fn stamp(file: &Path) -> Option<(u64, SystemTime)> {
    fs::metadata(file).and_then(|about| Ok((about.len(), about.modified()?))).ok()
}
