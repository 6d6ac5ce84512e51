//! Checks written values against their shapes, and notes where each one is.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::layer::{BACKSLASH_HELP, Text};
use super::shape::Shape;
use crate::data::blanks::{BLANK, hint};
use crate::error::{Error, Result, nearest};

/// A key, and its bytes in a text.
pub type Located = (String, Range<usize>);

pub struct Checker<'a> {
    text: &'a Text,
    /// Where in the text the parsed part starts.
    offset: usize,
    /// Each dotted key that was met.
    pub spans: Vec<Located>,
    /// The dotted keys that are still to be filled in.
    pub blanks: Vec<String>,
}

impl<'a> Checker<'a> {
    pub fn new(text: &'a Text, offset: usize) -> Self {
        Self { text, offset, spans: Vec::new(), blanks: Vec::new() }
    }

    fn shifted(&self, span: Range<usize>) -> Range<usize> {
        span.start + self.offset..span.end + self.offset
    }

    /// `key` is the table's dotted path, empty for the file's top.
    pub fn table(&mut self, key: &str, shape: &Shape, written: &DeTable) -> Result<Table> {
        let mut entries: Vec<_> = written.iter().collect();
        entries.sort_by_key(|(name, _)| name.span().start);
        let mut table = Table::new();
        for (name, value) in entries {
            let Some(child) = shape.child(name.get_ref()) else {
                let error = shape.unknown_key(key.split('.').next().unwrap_or(key), name.get_ref());
                return Err(self.text.point(error, self.shifted(name.span()), "not a key here"));
            };
            let path = if key.is_empty() { name.to_string() } else { format!("{key}.{name}") };
            let is_source = matches!(key.split('.').collect::<Vec<_>>()[..], ["calibration" | "evaluation", _]);
            if is_source && value.get_ref().as_str() == Some(BLANK) && hint(name.get_ref()).is_some() {
                self.blanks.push(path.clone());
                // A blank path stays, since its key tells the kind of samples. Other keys cannot hold text.
                if !matches!(child, Shape::Text) {
                    self.spans.push((path, self.shifted(value.span())));
                    continue;
                }
            }
            table.insert(name.to_string(), self.value(&path, child, value)?);
        }
        Ok(table)
    }

    /// The value as serde will take it: a word of a fixed set gets its proper letter case.
    pub fn value(&mut self, key: &str, shape: &Shape, written: &Spanned<DeValue>) -> Result<Value> {
        let span = self.shifted(written.span());
        self.spans.push((key.to_owned(), span.clone()));
        let (text, value) = (self.text, written.get_ref());
        let name = key.rsplit('.').find(|part| part.parse::<usize>().is_err()).unwrap_or(key);
        let fault =
            |message: String, help: String| text.point(Error::new(message).with_help(help), span.clone(), "here");
        let misfit = |found: &str| fault(format!("`{name}` cannot be {found}"), advice(name, shape, value));
        let integer =
            || value.as_integer().and_then(|digits| i64::from_str_radix(digits.as_str(), digits.radix()).ok());
        let shown = text.content.get(span.clone()).unwrap_or_default();
        match (narrowed(shape, value), value) {
            (Some(shape @ (Shape::Table(_) | Shape::Map(_))), DeValue::Table(table)) => {
                self.table(key, shape, table).map(Value::Table)
            }
            (Some(Shape::List(_, Some(length))), DeValue::Array(items)) if items.len() != *length => {
                Err(misfit(&format!("a list of {}", items.len())))
            }
            (Some(Shape::List(item, _)), DeValue::Array(items)) => {
                let each =
                    items.iter().enumerate().map(|(index, value)| self.value(&format!("{key}.{index}"), item, value));
                each.collect::<Result<_>>().map(Value::Array)
            }
            (Some(Shape::Words(words)), DeValue::String(word)) => {
                let known = words.iter().find(|known| known.eq_ignore_ascii_case(word.trim()));
                known.map(|known| known.as_str().into()).ok_or_else(|| {
                    let nearest = nearest(word, words.iter().map(String::as_str), 1);
                    let help = format!("the nearest is {nearest}; it takes {}", shape.described());
                    fault(format!("`{name}` cannot be {word:?}"), help)
                })
            }
            (Some(_), DeValue::String(string)) if string.contains(char::is_control) && !names_part(key) => {
                Err(fault(format!("`{name}` holds a control character"), BACKSLASH_HELP.into()))
            }
            (Some(_), DeValue::String(string)) if string.is_empty() => {
                Err(fault(format!("`{name}` is empty"), "give it a value, or remove the key".into()))
            }
            (Some(_), DeValue::String(string)) => Ok(string.as_ref().into()),
            (Some(Shape::Integer(range)), _) => {
                integer().filter(|number| range.contains(number)).map(Value::from).ok_or_else(|| misfit(shown))
            }
            (Some(Shape::Number), _) => {
                let float = value.as_float().and_then(|digits| digits.as_str().parse::<f64>().ok());
                let number = float.or(integer().map(|number| number as f64)).filter(|number| !number.is_nan());
                number.map(Value::from).ok_or_else(|| misfit(shown))
            }
            (Some(_), DeValue::Boolean(switch)) => Ok((*switch).into()),
            (_, DeValue::String(_)) => Err(misfit("text")),
            (_, DeValue::Table(_)) if shape.is_list_of_tables() => Err(misfit("a single table")),
            (_, DeValue::Table(_)) => Err(misfit("a table")),
            (_, DeValue::Array(_)) => Err(misfit("a list")),
            _ => Err(misfit(shown)),
        }
    }
}

/// Whether a key names a part of the network. Such a name may hold anything, while a tab in a path is a mistaken `\t`.
fn names_part(key: &str) -> bool {
    matches!(key.split('.').next(), Some("override" | "output" | "state"))
}

/// The shape, or that one of its choices, which takes this type of value.
pub fn narrowed<'a>(shape: &'a Shape, value: &DeValue) -> Option<&'a Shape> {
    match (shape, value) {
        (Shape::Either(choices), _) => choices.iter().find_map(|choice| narrowed(choice, value)),
        (Shape::Table(_) | Shape::Map(_), DeValue::Table(_))
        | (Shape::List(..), DeValue::Array(_))
        | (Shape::Words(_) | Shape::Text, DeValue::String(_))
        | (Shape::Integer(_) | Shape::Number, DeValue::Integer(_))
        | (Shape::Number, DeValue::Float(_))
        | (Shape::Switch, DeValue::Boolean(_)) => Some(shape),
        _ => None,
    }
}

/// What to write in place of `value`.
fn advice(name: &str, shape: &Shape, value: &DeValue) -> String {
    let fits_unquoted = |text: &str| DeValue::parse(text).is_ok_and(|inner| narrowed(shape, inner.get_ref()).is_some());
    match (shape, value) {
        (Shape::List(..), DeValue::Table(_)) if shape.is_list_of_tables() => {
            format!("write [[{name}]], with two pairs of brackets")
        }
        (Shape::Table(_), DeValue::Array(_)) => format!("write [{name}], with one pair of brackets"),
        (_, DeValue::String(text)) if shape.child("path").is_some() => format!("write\n[{name}]\npath = {text:?}"),
        _ if !shape.keys().is_empty() => {
            format!("write {} on a line of its own, and its keys below", shape.heading(name))
        }
        (_, DeValue::String(text)) if fits_unquoted(text) => format!("write {text} without quotes"),
        _ => format!("write {}", shape.described()),
    }
}
