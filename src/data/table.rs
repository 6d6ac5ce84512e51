//! Reads CSV and TSV files into rows of trimmed cells.

use std::path::Path;

use itertools::Itertools;

use super::files::{at_line, has_extension, read_lines};
use crate::error::{Error, InFile, Result};

/// A row with something in it, without its empty cells at the end.
pub struct Row {
    /// Where it starts, from 1.
    pub line: usize,
    pub cells: Vec<String>,
}

impl Row {
    fn new(line: usize, cells: impl Iterator<Item = String>) -> Option<Self> {
        let mut cells = cells.collect_vec();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        Some(Self { line, cells })
    }

    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    /// The column of the first of `names` that this header has, in any letter case.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        let find = |name: &&str| self.cells.iter().position(|cell| cell.to_lowercase() == name.trim().to_lowercase());
        names.iter().find_map(find)
    }
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    let text = read_lines(path)? + "\n";
    if has_extension(path, &["tsv"]) { Ok(tab_separated(&text)) } else { comma_separated(path, &text) }
}

/// Quotes are ordinary characters, unless the whole file shows that its writer quoted cells.
fn tab_separated(text: &str) -> Vec<Row> {
    let with_quotes = || text.split(['\t', '\n']).map(str::trim).filter(|cell| cell.contains('"'));
    let is_quoted = with_quotes().all(|cell| unquoted(cell).is_some())
        && (text.starts_with('"') || with_quotes().any(|cell| cell.contains("\"\"")));
    let cell = |cell: &str| unquoted(cell.trim()).filter(|_| is_quoted).unwrap_or_else(|| cell.trim().to_owned());
    text.lines().zip(1..).filter_map(|(row, line)| Row::new(line, row.split('\t').map(cell))).collect()
}

/// The content of a cell that is quoted by the rules of CSV.
fn unquoted(cell: &str) -> Option<String> {
    let inner = cell.strip_prefix('"')?.strip_suffix('"')?;
    (!inner.replace("\"\"", "").contains('"')).then(|| inner.replace("\"\"", "\"").trim().to_owned())
}

fn records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes()).into_records()
}

/// The separator that splits most of the first rows alike; a comma if none does.
fn delimiter(text: &str) -> u8 {
    let rows_alike = |delimiter: &u8| {
        let filled = records(text, *delimiter).flatten().filter(|record| !record.as_slice().trim().is_empty());
        let widths = filled.take(100).map(|record| record.len()).collect_vec();
        let most = widths.iter().filter(|&&width| width > 1).counts().into_values().max().unwrap_or(0);
        if most * 2 >= widths.len() { most } else { 0 }
    };
    b"\t;,".iter().copied().max_by_key(rows_alike).unwrap_or(b',')
}

fn comma_separated(path: &Path, text: &str) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for record in records(text, delimiter(text)) {
        let record = record.in_file(path)?;
        let (line, start) = record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
        let rest = text.get(start..).unwrap_or_default();
        // A record's position is where the previous one ended, before any blank lines.
        let line = line + rest.bytes().take_while(|&byte| byte == b'\n').count();
        let is_closed = |cell: &str| rest.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
        if record.iter().any(|cell| cell.contains('\n') && !is_closed(cell)) {
            return Err(Error::new(format!("{}: a quote is not closed", at_line(path, line)))
                .with_help("put the whole cell in quotes, and double each quote inside it"));
        }
        // The parser does not see quotes that come after a space.
        let cell = |cell: &str| {
            unquoted(cell.trim()).filter(|_| cell.starts_with(' ')).unwrap_or_else(|| cell.trim().to_owned())
        };
        rows.extend(Row::new(line, record.iter().map(cell)));
    }
    Ok(rows)
}

/// A whole number from 0 up, also as a spreadsheet or NumPy writes it: `3`, `3.0` or `3.0e+00`.
pub fn whole_number(cell: &str) -> Option<i64> {
    let number: f64 = cell.parse().ok()?;
    ((0.0..1e15).contains(&number) && number.fract() == 0.0).then_some(number as i64)
}

/// The start of a user's text, quoted for a message.
pub fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(40).map(|found| if found.is_control() { ' ' } else { found }).collect();
    format!("`{start}{}`", if text.chars().nth(40).is_some() { "..." } else { "" })
}
