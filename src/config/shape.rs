//! What each key of the pipeline file takes, as its schema says.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use itertools::Itertools;
use serde_json::Value;

use super::document::schema_value;
use crate::error::{Error, nearest};

/// The whole file's shape.
pub static ROOT: LazyLock<Shape> = LazyLock::new(|| Shape::of(&schema_value()));

#[derive(Debug)]
pub enum Shape {
    /// A table of known keys.
    Table(Vec<(String, Shape)>),
    /// A table whose keys the user chooses.
    Map(Box<Shape>),
    /// A list, and its length where that is fixed.
    List(Box<Shape>, Option<usize>),
    Either(Vec<Shape>),
    Words(Vec<String>),
    Text,
    Integer(RangeInclusive<i64>),
    Number,
    Switch,
}

impl Shape {
    fn of(schema: &Value) -> Self {
        if let Some(choices) = schema["anyOf"].as_array() {
            return Self::Either(choices.iter().map(Self::of).collect());
        }
        let words = words(schema);
        if !words.is_empty() {
            return Self::Words(words);
        }
        match (schema["type"].as_str(), schema["properties"].as_object()) {
            (_, Some(keys)) => Self::Table(keys.iter().map(|(key, schema)| (key.clone(), Self::of(schema))).collect()),
            (Some("object"), _) => Self::Map(Self::of(&schema["additionalProperties"]).into()),
            (Some("array"), _) => {
                Self::List(Self::of(&schema["items"]).into(), schema["maxItems"].as_u64().map(|n| n as _))
            }
            (Some("integer"), _) => Self::Integer(
                schema["minimum"].as_i64().unwrap_or(i64::MIN)..=schema["maximum"].as_i64().unwrap_or(i64::MAX),
            ),
            (Some("number"), _) => Self::Number,
            (Some("boolean"), _) => Self::Switch,
            _ => Self::Text,
        }
    }

    /// The keys of a table, or of each table in a list.
    pub fn keys(&self) -> &[(String, Self)] {
        match self {
            Self::Table(keys) => keys,
            Self::List(item, _) => item.keys(),
            _ => &[],
        }
    }

    pub fn is_list_of_tables(&self) -> bool {
        matches!(self, Self::List(item, _) if matches!(**item, Self::Table(_)))
    }

    /// What a table's key takes.
    pub fn child(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Map(value) => Some(value),
            _ => self.keys().iter().find(|(known, _)| known == key).map(|(_, shape)| shape),
        }
    }

    /// How a file opens a table of this shape: `[name]` or `[[name]]`.
    pub fn heading(&self, name: &str) -> String {
        if self.is_list_of_tables() { format!("[[{name}]]") } else { format!("[{name}]") }
    }

    /// Completes "it takes ...".
    pub fn described(&self) -> String {
        match self {
            Self::Table(_) => "a table".into(),
            Self::Map(_) => "a table such as `{ name = ... }`".into(),
            Self::List(item, length) => {
                let items = match **item {
                    Self::Table(_) => "tables",
                    Self::Integer(_) => "whole numbers",
                    Self::Number => "numbers",
                    _ => "values",
                };
                format!("a list of {}{items}", length.map(|length| format!("{length} ")).unwrap_or_default())
            }
            Self::Either(choices) => choices.iter().map(Self::described).join(", or "),
            Self::Words(words) => format!("one of {}", words.iter().map(|word| format!("\"{word}\"")).join(", ")),
            Self::Text => "text in quotes".into(),
            Self::Integer(range) if *range.end() == i64::MAX => format!("a whole number from {}", range.start()),
            Self::Integer(range) => format!("a whole number from {} to {}", range.start(), range.end()),
            Self::Number => "a number".into(),
            Self::Switch => "`true` or `false`".into(),
        }
    }

    /// The error for a key that this table does not have. `table` is its name, empty for the file's top.
    pub fn unknown_key(&self, table: &str, key: &str) -> Error {
        let spelt = key.to_lowercase().replace('_', "-");
        let homes = ROOT.keys().iter().filter(|(_, shape)| shape.child(&spelt).is_some());
        let homes = homes.map(|(name, shape)| shape.heading(name)).join(" or ");
        let known = self.keys().iter().map(|(known, _)| known.as_str());
        let help = if self.child(&spelt).is_some() {
            format!("write `{spelt}`: keys are in lower case, with hyphens")
        } else if !homes.is_empty() {
            format!("`{spelt}` belongs in {homes}")
        } else if let Some(shape) = ROOT.child(&spelt) {
            match shape.keys() {
                [] => format!("`{spelt}` belongs at the top of the file, before any table"),
                _ => format!("{} is a table of its own", shape.heading(&spelt)),
            }
        } else {
            format!("the nearest valid key is {}", nearest(&spelt, known, 1))
        };
        let place = ROOT.child(table).map(|shape| format!(" in {}", shape.heading(table))).unwrap_or_default();
        Error::new(format!("unknown key `{key}`{place}")).with_help(help)
    }
}

/// The words of a fixed set. Those with a description each have a schema of their own.
fn words(schema: &Value) -> Vec<String> {
    let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    let described = schema["oneOf"].as_array().into_iter().flatten().flat_map(words);
    listed.filter_map(Value::as_str).map(str::to_owned).chain(described).collect()
}
