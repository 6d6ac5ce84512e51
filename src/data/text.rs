//! Samples from text files: lines, columns of a table, or fields of JSON Lines.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::{Map, Value};

use super::entry::Entry;
use super::files::{self, at_line, has_extension, read_lines};
use super::source::{Column, Source};
use super::table::{self, Row, excerpt};
use super::tokens::Encoder;
use super::{Reader, labels};
use crate::error::{Error, Result, bail, nearest};
use crate::sample::Sample;

/// Where the text is when `column` is left out.
const TEXT_HEADINGS: &[&str] = &["text", "sentence"];

pub struct Text {
    paths: Vec<PathBuf>,
    tokenizer: PathBuf,
    encoder: Encoder,
    /// Each with its position in `paths`.
    passages: Vec<(usize, Passage)>,
}

struct Passage {
    line: usize,
    text: String,
    pair: Option<String>,
    label: Option<i64>,
}

/// The keys that choose columns, in the order text, second text, label.
type Wanted<'a> = [(String, Option<&'a Column>); 3];

impl Text {
    pub fn open(pattern: &Path, source: &Source, table: &str, entries: &[Entry]) -> Result<Self> {
        let paths = files::find(pattern, &["txt", "csv", "tsv", "jsonl", "ndjson"])?;
        let wanted = [("column", &source.column), ("pair-column", &source.pair_column), ("labels", &source.labels)];
        let wanted = wanted.map(|(key, column)| (format!("{table}.{key}"), column.as_ref()));
        let mut passages = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let read = match () {
                () if has_extension(path, &["csv", "tsv"]) => from_table,
                () if has_extension(path, &["jsonl", "ndjson"]) => from_json_lines,
                () if has_extension(path, &["txt"]) => from_lines,
                () => bail!("{} is not a .txt, .csv, .tsv or .jsonl file", path.display()),
            };
            let filled = read(path, &wanted)?.into_iter().filter(|passage| !passage.text.is_empty());
            passages.extend(filled.map(|passage| (index, passage)));
        }
        let tokenizer = source.tokenizer.clone().unwrap_or_default();
        Ok(Self { encoder: Encoder::new(&tokenizer, source, table, entries)?, paths, tokenizer, passages })
    }
}

impl Reader for Text {
    fn files(&self) -> Vec<PathBuf> {
        self.paths.iter().chain([&self.tokenizer]).cloned().collect()
    }

    fn count(&self) -> usize {
        self.passages.len()
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let (file, passage) = &self.passages[row];
        let name = at_line(&self.paths[*file], passage.line);
        let tensors = self.encoder.encode(&passage.text, passage.pair.as_deref()).map_err(|e| e.within(&name))?;
        self.encoder.entry.sample(name, tensors, passage.label)
    }
}

impl Passage {
    fn new(path: &Path, line: usize, [text, pair, label]: [Option<&str>; 3]) -> Result<Self> {
        let label = label.map(labels::parse).transpose().map_err(|error| error.within(at_line(path, line)))?;
        Ok(Self {
            line,
            text: text.unwrap_or_default().trim().into(),
            pair: pair.map(|pair| pair.trim().into()),
            label,
        })
    }
}

fn from_lines(path: &Path, wanted: &Wanted) -> Result<Vec<Passage>> {
    if let Some((key, _)) = wanted.iter().find(|(_, column)| column.is_some()) {
        return Err(Error::new(format!("{} has one sample on each line, and no columns", path.display()))
            .with_help("remove this key, or use a .csv, .tsv or .jsonl file")
            .at_key(key));
    }
    let text = read_lines(path)?;
    let filled = text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
    filled.map(|(text, line)| Passage::new(path, line, [Some(text), None, None])).collect()
}

/// The names that a column may have: the one written, or for the text the usual ones.
fn names(column: Option<&Column>) -> Vec<&str> {
    if let Some(Column::Name(name)) = column { vec![name] } else { TEXT_HEADINGS.to_vec() }
}

fn from_table(path: &Path, wanted: &Wanted) -> Result<Vec<Passage>> {
    let rows = table::read(path)?;
    let Some(first) = rows.first() else { return Ok(Vec::new()) };
    // A title may stand above the header.
    let titles = rows.iter().take(10).take_while(|row| row.cells.len() == 1).count();
    let header = rows.iter().take(titles + 1).find_position(|row| row.column(&names(wanted[0].1)).is_some());
    let (start, header) = header.map_or((0, first), |(index, row)| (index + 1, row));
    let mut columns = [None; 3];
    for (index, (key, column)) in wanted.iter().enumerate() {
        columns[index] = match column {
            None if index > 0 => None,
            Some(Column::Position(position)) => Some(*position),
            _ => Some(header.column(&names(*column)).ok_or_else(|| no_column(path, header, *column).at_key(key))?),
        };
    }
    let passage = |row: &Row| {
        let needed = columns.iter().flatten().max().map_or(0, |last| last + 1);
        let width = header.cells.len().max(needed);
        if row.cells.len() > width {
            let message = format!("{} has {} cells, not {width}", at_line(path, row.line), row.cells.len());
            return Err(Error::new(message).with_help("in a CSV file, put text that holds the separator in quotes"));
        }
        Passage::new(path, row.line, columns.map(|column| Some(row.cell(column?))))
    };
    rows[start..].iter().map(passage).collect()
}

fn no_column(path: &Path, header: &Row, column: Option<&Column>) -> Error {
    let found = header.cells.iter().take(8).map(|cell| excerpt(cell)).join(", ");
    Error::new(format!("{} has no column `{}`; its first row is {found}", path.display(), names(column)[0]))
        .with_help("name a column of the header or, if there is no header, count from 0, as in `column = 0`")
}

fn from_json_lines(path: &Path, wanted: &Wanted) -> Result<Vec<Passage>> {
    let text = read_lines(path)?;
    let passage = |(json, line): (&str, usize)| {
        let object = match serde_json::from_str(json) {
            Ok(Value::Object(object)) => object,
            Ok(text @ Value::String(_)) => Map::from_iter([(names(wanted[0].1)[0].to_owned(), text)]),
            _ => {
                return Err(Error::new(format!("{} is not a JSON object", at_line(path, line)))
                    .with_help("write one object on each line, such as {\"text\": \"a fine film\"}"));
            }
        };
        let mut cells = [None, None, None];
        for (index, (key, column)) in wanted.iter().enumerate() {
            if index == 0 || column.is_some() {
                cells[index] = Some(field(&object, *column).map_err(|e| e.within(at_line(path, line)).at_key(key))?);
            }
        }
        Passage::new(path, line, cells.each_ref().map(Option::as_deref))
    };
    text.lines().zip(1..).filter(|(json, _)| !json.trim().is_empty()).map(passage).collect()
}

fn field(object: &Map<String, Value>, column: Option<&Column>) -> Result<String> {
    if let Some(Column::Position(_)) = column {
        bail!("a field of a JSON object goes by its name, not by a position");
    }
    let names = names(column);
    let in_any_case =
        |name: &str| object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    match names.iter().find_map(|&name| object.get(name).or_else(|| in_any_case(name))) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Number(number)) => Ok(number.to_string()),
        Some(Value::Null) => Ok(String::new()),
        Some(_) => bail!("the field `{}` is neither text nor a number", names[0]),
        None => Err(Error::new(format!("there is no field `{}`", names[0]))
            .with_help(format!("the fields include {}", nearest(names[0], object.keys().map(String::as_str), 6)))),
    }
}
