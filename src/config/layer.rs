//! One pipeline file, parsed and checked, and the chain of files that it extends.

use std::ops::Range;
use std::path::{Path, PathBuf};

use figment::value::{Dict, Map};
use figment::{Metadata, Profile, Provider};
use itertools::Itertools;
use toml::Table;
use toml::de::DeTable;

use super::checker::{Checker, Located};
use super::shape::ROOT;
use crate::data::{has_extension, read_text, relative_to};
use crate::error::{Error, InFile, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The most files that a pipeline file may build on.
pub const MAX_EXTENDS: usize = 16;

pub const BACKSLASH_HELP: &str = "between double quotes a backslash starts an escape: \
    write a Windows path with forward slashes, or between single quotes";

/// The text of a file or of one `--set`.
#[derive(Debug, Clone)]
pub struct Text {
    pub name: String,
    pub content: String,
    /// Where its relative paths start.
    pub folder: PathBuf,
}

impl Text {
    pub fn point(&self, error: Error, span: Range<usize>, label: &str) -> Error {
        let span = self.content.floor_char_boundary(span.start)..self.content.ceil_char_boundary(span.end);
        error.at_span(&self.name, &self.content, span, label)
    }
}

/// Checked keys, for figment. Its own TOML provider is built on an older parser and searches parent folders.
pub struct Keys(pub Table);

impl Provider for Keys {
    fn metadata(&self) -> Metadata {
        Metadata::named("the pipeline")
    }

    fn data(&self) -> figment::Result<Map<Profile, Dict>> {
        let keys = figment::value::Value::serialize(&self.0)?.into_dict().unwrap_or_default();
        Ok(Profile::Default.collect(keys))
    }
}

pub struct Layer {
    /// `None` for a program's own settings.
    pub path: Option<PathBuf>,
    pub text: Text,
    pub table: Table,
    pub spans: Vec<Located>,
    pub blanks: Vec<String>,
}

impl Layer {
    /// `file` and the files that it extends, the base first.
    pub fn chain(file: &Path) -> Result<Vec<Self>> {
        let mut layers = vec![Self::read(file)?];
        let mut seen = vec![std::fs::canonicalize(file).unwrap_or_else(|_| file.to_owned())];
        while let Some(layer) = layers.last()
            && let Some(written) = layer.table.get("extends").and_then(toml::Value::as_str)
        {
            let span = layer.spans.iter().find(|(key, _)| key == "extends").map_or(0..0, |(_, span)| span.clone());
            let blame = |error: Error| layer.text.point(error, span.clone(), "here");
            let path = relative_to(&layer.text.folder, Path::new(written));
            let content = read_text(&path, MAX_FILE_BYTES).map_err(blame)?;
            let identity = std::fs::canonicalize(&path).in_file(&path).map_err(blame)?;
            if let Some(start) = seen.iter().position(|earlier| *earlier == identity) {
                let ring = layers[start..].iter().chain([&layers[start]]).map(|layer| &layer.text.name).join(" -> ");
                return Err(blame(
                    Error::new(format!("`extends` goes in a circle: {ring}")).with_help("remove this line"),
                ));
            }
            if layers.len() > MAX_EXTENDS {
                let error = Error::new(format!("`extends` goes deeper than the limit of {MAX_EXTENDS} files"));
                return Err(blame(error.with_help("merge some of the files")));
            }
            seen.push(identity);
            layers.push(Self::parse(&path, content)?);
        }
        layers.reverse();
        Ok(layers)
    }

    fn read(file: &Path) -> Result<Self> {
        let init = "`quantline init NETWORK` writes a pipeline file";
        if has_extension(file, &["onnx", "tflite"]) {
            return Err(Error::new(format!("{} is a network, not a pipeline file", file.display())).with_help(init));
        }
        let content = read_text(file, MAX_FILE_BYTES);
        Self::parse(file, content.map_err(|error| if file.exists() { error } else { error.with_help(init) })?)
    }

    fn parse(path: &Path, content: String) -> Result<Self> {
        let folder = path.parent().map(Path::to_owned).unwrap_or_default();
        Self::of_text(Some(path.to_owned()), Text { name: path.display().to_string(), content, folder })
    }

    /// TOML that is in no file. Its paths are relative to the working folder.
    pub fn of_settings(content: &str) -> Result<Self> {
        let layer =
            Self::of_text(None, Text { name: "settings".into(), content: content.into(), folder: PathBuf::new() })?;
        if layer.table.contains_key("extends") {
            return Err(Error::new("`extends` cannot be among the settings").with_help("write it in a pipeline file"));
        }
        Ok(layer)
    }

    fn of_text(path: Option<PathBuf>, text: Text) -> Result<Self> {
        let written = DeTable::parse(&text.content).map_err(|cause| syntax_error(&text, &cause))?;
        let mut checker = Checker::new(&text, 0);
        let table = checker.table("", &ROOT, written.get_ref())?;
        let Checker { spans, blanks, .. } = checker;
        Ok(Self { path, text, table, spans, blanks })
    }
}

fn syntax_error(text: &Text, cause: &toml::de::Error) -> Error {
    let span = cause.span().unwrap_or(0..0);
    let before = &text.content[..text.content.floor_char_boundary(span.start)];
    let line = text.content[before.rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or_default().trim();
    let code = line.split('#').next().unwrap_or(line).trim();
    let mut message = cause.message();
    let help = match code.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        _ if cause.message().contains("duplicate") => "write each key and each [table] once".into(),
        _ if code.contains('"') && code.contains('\\') => BACKSLASH_HELP.into(),
        _ if code.contains(['“', '”', '‘', '’']) => "use straight quotes: \"".into(),
        _ if code.contains(|found: char| found.is_whitespace() && !found.is_ascii()) => {
            "the line has a no-break or other special space: use plain spaces".into()
        }
        Some((key, value)) if value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false") => {
            message = "`true` and `false` are in lower case";
            format!("write `{key} = {}`", value.to_lowercase())
        }
        Some((key, value)) if value.starts_with(|first: char| first.is_alphabetic() || "/*".contains(first)) => {
            // The parser takes `fast` for a misspelt `false`, and says so.
            message = "a value without quotes must be a number, `true` or `false`";
            format!("text goes in quotes: `{key} = '{value}'`")
        }
        Some((_, value)) if !value.contains(['"', '\'']) && value.contains(|found: char| found.is_ascii_digit()) => {
            "write a number as 0.5, a list as [0.5, 1.0], and text in quotes".into()
        }
        _ => "a line is a `[table]` or a `key = value`, with text in quotes; `#` starts a comment".into(),
    };
    text.point(Error::new(format!("invalid TOML: {message}")).with_help(help), span, "here")
}
