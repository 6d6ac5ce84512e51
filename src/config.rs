//! The pipeline file: its layers, its checks and its schema.

mod checker;
mod document;
mod layer;
mod set;
mod shape;
mod stack;
mod starter;

use std::path::{Path, PathBuf};

use crate::data::{Source, has_extension, open_file};
use crate::error::{Error, Result};
use crate::settings::Settings;
use document::Document;
pub use document::schema;
use layer::Layer;
use stack::{Origins, Stack};
pub use starter::starter;

/// A pipeline file with its layers merged and its paths resolved.
#[derive(Debug, Clone)]
pub struct Pipeline {
    pub file: PathBuf,
    pub network: PathBuf,
    pub calibration: Vec<Source>,
    pub evaluation: Vec<Source>,
    pub settings: Settings,
    pub export: Export,
    origins: Origins,
}

/// Where results go.
#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    pub path: PathBuf,
    pub snapshot: PathBuf,
    pub recipe: PathBuf,
    pub report: Option<PathBuf>,
}

impl Pipeline {
    /// Merges the defaults, the files that `file` extends, `file`, and each `key=value` of `sets`.
    ///
    /// The network's file must exist. The samples' files need not.
    pub fn load(file: &Path, sets: &[String]) -> Result<Self> {
        let mut stack = Stack::of_layers(Layer::chain(file)?);
        for set in sets {
            stack.set(set)?;
        }
        Self::of_stack(file, stack)
    }

    /// As [`Self::load`], with a program's `settings`, in TOML, as the last layer.
    pub fn load_with(file: &Path, settings: &str) -> Result<Self> {
        let layers = Layer::chain(file)?.into_iter().chain([Layer::of_settings(settings)?]);
        Self::of_stack(file, Stack::of_layers(layers.collect()))
    }

    /// A pipeline that has no file, and so is not for writing.
    pub fn of_network(network: &Path, settings: &str) -> Result<Self> {
        let (mut document, origins) = Stack::of_layers(vec![Layer::of_settings(settings)?]).finish()?;
        let export = &document.export;
        let has_export =
            [&export.path, &export.snapshot, &export.recipe, &export.report].iter().any(|path| path.is_some());
        if let Some(key) = has_export.then_some("export").or(document.network.path.is_some().then_some("network")) {
            let error = Error::new(format!("`{key}` applies only to a pipeline file"));
            return Err(origins.locate(error.with_help("save the result, or use `quantline.run`").at_key(key)));
        }
        (document.network.path, document.export.path) = (Some(network.to_owned()), Some("quantized".into()));
        Self::resolve(network, document, &origins).map_err(|error| origins.locate(error))
    }

    /// Keeps errors from pointing at a list of tables that something else has replaced.
    pub fn forget_place(&mut self, list: &str) {
        self.origins.forget(list);
    }

    fn of_stack(file: &Path, stack: Stack) -> Result<Self> {
        let (document, origins) = stack.finish()?;
        Self::resolve(file, document, &origins).map_err(|error| origins.locate(error))
    }

    /// The pipeline file and those that it extends.
    pub fn files(&self) -> &[PathBuf] {
        &self.origins.files
    }

    /// Points an error that blames a key at the place where that key is written.
    pub fn locate(&self, error: Error) -> Error {
        self.origins.locate(error)
    }

    fn resolve(file: &Path, document: Document, origins: &Origins) -> Result<Self> {
        let Document {
            mut calibration,
            mut evaluation,
            optimize,
            refine,
            mut quantize,
            overrides,
            accuracy,
            outputs,
            states,
            ..
        } = document;
        let path = |key: &str, written: Option<PathBuf>| written.map(|written| origins.resolve(key, &written));
        let required = |table: &str, written: Option<PathBuf>, example: &str| {
            path(&format!("{table}.path"), written).ok_or_else(|| {
                Error::new(format!("`{table}.path` is missing"))
                    .with_help(format!("write\n[{table}]\npath = \"{example}\""))
                    .at_key(table)
            })
        };
        let network = required("network", document.network.path, "model.onnx")?;
        let format = if has_extension(&network, &["tflite"]) { "tflite" } else { "onnx" };
        let snapshot = path("export.snapshot", document.export.snapshot).unwrap_or_else(|| file.with_extension("snap"));
        let export = Export {
            path: required("export", document.export.path, &format!("out/model.int8.{format}"))?,
            recipe: path("export.recipe", document.export.recipe).unwrap_or_else(|| snapshot.with_extension("recipe")),
            snapshot,
            report: path("export.report", document.export.report),
        };
        if quantize.target.as_deref().is_some_and(|target| has_extension(target, &["toml"])) {
            quantize.target = path("quantize.target", quantize.target);
        }
        for (name, sources) in [("calibration", &mut calibration), ("evaluation", &mut evaluation)] {
            for (index, source) in sources.iter_mut().enumerate() {
                source.check(&format!("{name}.{index}"))?;
                source.resolve_paths(|key, written| origins.resolve(&format!("{name}.{index}.{key}"), written));
            }
        }
        if let Some(index) = calibration.iter().position(|source| source.labels.is_some()) {
            return Err(Error::new("calibration uses no labels")
                .with_help("remove `labels`, or put these samples in an [[evaluation]] table")
                .at_key(format!("calibration.{index}.labels")));
        }
        let formats = ["onnx", "tflite"];
        if has_extension(&network, &formats)
            && has_extension(&export.path, &formats)
            && !has_extension(&export.path, &[format])
        {
            return Err(Error::new("the output has the network's format, and its name says another")
                .with_help(format!("end the name in `.{format}`"))
                .at_key("export.path"));
        }
        open_file(&network).map_err(|error| error.at_key("network.path"))?;
        let settings = Settings { optimize, refine, quantize, overrides, accuracy, outputs, states };
        Ok(Self { file: file.to_owned(), network, calibration, evaluation, settings, export, origins: origins.clone() })
    }
}

#[cfg(test)]
mod tests;
