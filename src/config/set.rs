//! One `--set key=value`.

use std::path::PathBuf;

use toml::de::DeValue;
use toml::{Spanned, Table, Value};

use super::checker::{Checker, Located, narrowed};
use super::layer::Text;
use super::shape::{ROOT, Shape};
use crate::error::{Error, Result};

const PREFIX: &str = "--set ";

pub struct Set {
    pub text: Text,
    /// The parts of the key, each with its bytes in the text.
    pub path: Vec<Located>,
    value: Value,
    pub spans: Vec<Located>,
    pub blanks: Vec<String>,
}

impl Set {
    pub fn parse(argument: &str) -> Result<Self> {
        let text = Text { name: "command line".into(), content: format!("{PREFIX}{argument}"), folder: PathBuf::new() };
        let Some((key, written)) = argument.split_once('=') else {
            let error =
                Error::new("`--set` takes a key, `=` and a value").with_help("write `--set quantize.effort=fast`");
            return Err(text.point(error, PREFIX.len()..text.content.len(), "here"));
        };
        let (path, shape) = follow(&text, key)?;
        let start = text.content.len() - written.trim_start().len();
        let dotted = itertools::join(path.iter().map(|(part, _)| part), ".");
        let written = written.trim();
        let (lower_case, bracketed) = (written.to_ascii_lowercase(), format!("[{written}]"));
        let as_toml = DeValue::parse(if matches!(shape, Shape::Switch) { &lower_case } else { written }).ok();
        let as_list = DeValue::parse(&bracketed).ok().filter(|_| as_toml.is_none() && written.contains(','));
        let as_text = Spanned::new(0..written.len(), DeValue::String(written.into()));
        // The first reading that the key takes holds. If it takes none, the first is the one to complain of.
        let readings = [(as_toml, start), (as_list, start - 1), (Some(as_text), start)];
        let readings = readings.into_iter().filter_map(|(value, start)| Some((value?, start)));
        let (value, start) = readings
            .min_by_key(|(value, _)| narrowed(shape, value.get_ref()).is_none())
            .expect("any value reads as text");
        let mut checker = Checker::new(&text, start);
        let value = checker.value(&dotted, shape, &value)?;
        let Checker { spans, blanks, .. } = checker;
        Ok(Self { text, path, value, spans, blanks })
    }

    /// Writes the value into `table`. An index one past the end of a list adds a table to it.
    pub fn apply(&self, table: Table) -> Result<Table> {
        let mut root = Value::Table(table);
        let mut slot = &mut root;
        for (depth, (part, span)) in self.path.iter().enumerate() {
            slot = match slot {
                Value::Array(tables) => {
                    let (index, count) = (part.parse().unwrap_or(usize::MAX), tables.len());
                    if index == count {
                        tables.push(Table::new().into());
                    }
                    tables.get_mut(index).ok_or_else(|| {
                        let error =
                            Error::new(format!("the pipeline has {count} [[{}]] table(s)", self.path[depth - 1].0));
                        let help = format!("indices count from 0, and index {count} adds a table");
                        self.text.point(error.with_help(help), span.clone(), "no such table")
                    })?
                }
                Value::Table(keys) => keys.entry(part).or_insert_with(|| Table::new().into()),
                _ => unreachable!("the key follows the file's shape, as the table does"),
            };
        }
        *slot = self.value.clone();
        Ok(if let Value::Table(table) = root { table } else { Table::new() })
    }
}

/// The parts of a dotted key, and what it takes.
fn follow(text: &Text, key: &str) -> Result<(Vec<Located>, &'static Shape)> {
    let mut path: Vec<Located> = Vec::new();
    let mut shape = &*ROOT;
    let mut start = 0;
    while start <= key.len() {
        let rest = &key[start..];
        // An input's name may hold dots.
        let written = if matches!(shape, Shape::Map(_)) { rest } else { rest.split('.').next().unwrap_or(rest) };
        let span = PREFIX.len() + start..PREFIX.len() + start + written.len();
        let mut part = written.trim().trim_matches(['"', '\'']).to_owned();
        let blame = |error: Error| text.point(error, span.clone(), "here");
        let so_far = key[..start.saturating_sub(1)].trim();
        shape = match shape {
            Shape::Table(_) | Shape::Map(_) => shape
                .child(&part)
                .ok_or_else(|| blame(unknown_key(shape, path.first().map(|(top, _)| &**top), &part)))?,
            Shape::List(table, _) if shape.is_list_of_tables() => {
                let index: usize = part.parse().map_err(|_| {
                    let error = Error::new(format!("`{so_far}` is a list of tables, so an index must follow"));
                    blame(error.with_help(format!("write `{so_far}.0.{rest}` for the first")))
                })?;
                part = index.to_string();
                table
            }
            _ => {
                let error = Error::new(format!("`{so_far}` has no keys"));
                return Err(blame(error.with_help(format!("set it whole, to {}", shape.described()))));
            }
        };
        if path.is_empty() && part == "extends" {
            return Err(blame(
                Error::new("`extends` cannot be set from the command line").with_help("write it in the file"),
            ));
        }
        path.push((part, span));
        start += written.len() + 1;
    }
    Ok((path, shape))
}

/// A key without its table is told its whole path.
fn unknown_key(shape: &Shape, table: Option<&str>, key: &str) -> Error {
    let error = shape.unknown_key(table.unwrap_or_default(), key);
    match ROOT
        .keys()
        .iter()
        .filter(|(_, home)| home.child(key).is_some())
        .min_by_key(|(_, home)| home.is_list_of_tables())
    {
        Some((name, home)) => {
            error.with_help(format!("write `{name}.{}{key}`", if home.is_list_of_tables() { "0." } else { "" }))
        }
        None => error,
    }
}
