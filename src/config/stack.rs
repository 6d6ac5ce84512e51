//! Merges the layers with figment, and remembers where each key was written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use figment::Figment;
use figment::providers::Serialized;
use toml::Table;

use super::checker::Located;
use super::document::Document;
use super::layer::{Keys, Layer, Text};
use super::set::Set;
use crate::data::relative_to;
use crate::error::{Error, Result};

/// The one list to which each layer adds; the others are replaced.
const OVERRIDE: &str = "override";

pub struct Stack {
    figment: Figment,
    origins: Origins,
    /// The dotted keys that are blanks, and that no later layer has replaced.
    blanks: Vec<String>,
}

/// Where the keys that hold were written. figment knows a key's layer, but not its bytes.
#[derive(Debug, Clone, Default)]
pub struct Origins {
    /// The base first.
    pub files: Vec<PathBuf>,
    texts: Vec<Text>,
    /// For each dotted key, its position in `texts` and its bytes there.
    places: BTreeMap<String, (usize, Range<usize>)>,
}

impl Stack {
    /// The base comes first.
    pub fn of_layers(layers: Vec<Layer>) -> Self {
        let mut figment = Figment::from(Serialized::defaults(Document::default()));
        let mut origins = Origins::default();
        let mut overrides_before = 0;
        let mut unfilled: Vec<String> = Vec::new();
        for Layer { path, text, mut table, spans, blanks } in layers {
            let overrides = table.remove_entry(OVERRIDE);
            let added = overrides.as_ref().and_then(|(_, list)| list.as_array()).map_or(0, Vec::len);
            for (key, _) in table.iter().filter(|(_, value)| value.is_array()) {
                origins.forget(key);
                unfilled.retain(|blank| !is_within(blank, key));
            }
            unfilled.extend(blanks);
            figment = figment.merge(Keys(table)).admerge(Keys(overrides.into_iter().collect()));
            origins.add(text, spans.into_iter().map(|(key, span)| (renumbered(key, overrides_before), span)));
            origins.files.extend(path);
            overrides_before += added;
        }
        Self { figment, origins, blanks: unfilled }
    }

    /// Lays one `key=value` on top.
    pub fn set(&mut self, argument: &str) -> Result<()> {
        let set = Set::parse(argument)?;
        // figment cannot merge into one table of a list, so the layer restates the whole list.
        let mut table = Table::try_from(self.document()?).map_err(Error::new)?;
        table.retain(|key, value| key == set.path[0].0 && value.is_array());
        self.figment = std::mem::take(&mut self.figment).merge(Keys(set.apply(table)?));
        let mut key = String::new();
        let mut new_tables = Vec::new();
        for (part, span) in &set.path {
            key = if key.is_empty() { part.clone() } else { format!("{key}.{part}") };
            if !self.origins.places.contains_key(&key) {
                new_tables.push((key.clone(), set.path[0].1.start..span.end));
            }
        }
        self.blanks.retain(|blank| !is_within(blank, &key));
        self.blanks.extend(set.blanks);
        self.origins.add(set.text, new_tables.into_iter().chain(set.spans));
        Ok(())
    }

    pub fn finish(self) -> Result<(Document, Origins)> {
        let mut document = self.document()?;
        for (list, sources) in [("calibration", &mut document.calibration), ("evaluation", &mut document.evaluation)] {
            for (index, source) in sources.iter_mut().enumerate() {
                let table = format!("{list}.{index}.");
                source.blanks = self.blanks.iter().filter_map(|key| key.strip_prefix(&table)).map(Into::into).collect();
            }
        }
        Ok((document, self.origins))
    }

    fn document(&self) -> Result<Document> {
        self.figment
            .extract()
            .map_err(|cause| self.origins.locate(Error::new(&cause.kind).at_key(cause.path.join("."))))
    }
}

/// Whether a dotted key is `whole`, or lies inside it.
fn is_within(key: &str, whole: &str) -> bool {
    key.strip_prefix(whole).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The key of a layer's override, once `before` overrides of other layers stand in front.
fn renumbered(key: String, before: usize) -> String {
    let mut parts: Vec<_> = key.split('.').map(str::to_owned).collect();
    if let [list, index, ..] = &mut parts[..]
        && list == OVERRIDE
        && let Ok(own) = index.parse::<usize>()
    {
        *index = (before + own).to_string();
    }
    parts.join(".")
}

impl Origins {
    fn add(&mut self, text: Text, spans: impl Iterator<Item = Located>) {
        self.places.extend(spans.map(|(key, span)| (key, (self.texts.len(), span))));
        self.texts.push(text);
    }

    pub fn forget(&mut self, list: &str) {
        self.places.retain(|key, _| !is_within(key, list));
    }

    /// A path as seen from the working folder.
    pub fn resolve(&self, key: &str, written: &Path) -> PathBuf {
        let folder = self.places.get(key).map_or(Path::new(""), |(text, _)| &self.texts[*text].folder);
        relative_to(folder, written)
    }

    /// Points at the blamed key or else at the nearest table around it. Failing both, names the file.
    pub fn locate(&self, error: Error) -> Error {
        let Some(key) = error.unplaced_key() else { return error };
        let mut enclosing = std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0));
        match (enclosing.find_map(|key| self.places.get_key_value(key)), self.files.last()) {
            (Some((found, (text, span))), _) => {
                let label = if found == key { "here" } else { "in this table" };
                self.texts[*text].point(error, span.clone(), label)
            }
            (None, Some(file)) if !error.to_string().starts_with(&format!("{}: ", file.display())) => {
                error.within(file.display())
            }
            (None, _) => error,
        }
    }
}
