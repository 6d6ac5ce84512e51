//! Samples that are a tensor file for each input: those of ArmnnQuantizer's CSV, and loose raw files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::entry::{Entry, first_fit};
use super::files::{at_line, relative_to};
use super::table::{self, Row, excerpt, whole_number};
use super::{Reader, tensor_file};
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::settings::InputId;

pub struct Manifest {
    path: Option<PathBuf>,
    entries: Vec<Entry>,
    passes: Vec<Pass>,
}

struct Pass {
    name: String,
    entry: usize,
    /// One for each input of the entry.
    files: Vec<PathBuf>,
}

impl Manifest {
    pub fn open(path: &Path, entries: &[Entry]) -> Result<Self> {
        let rows = table::read(path)?;
        let is_heading = |row: &&Row| row.cells.iter().all(|cell| whole_number(cell).is_none());
        let start = rows.iter().position(|row| !is_heading(&row)).unwrap_or(0);
        let mut by_pass = BTreeMap::<i64, Vec<_>>::new();
        for row in &rows[start..] {
            let (pass, input, file) = parse_row(path, row).map_err(|error| error.within(at_line(path, row.line)))?;
            by_pass.entry(pass).or_default().push((input, file));
        }
        let mut passes = Vec::new();
        for (id, given) in by_pass {
            let name = format!("{}, pass {id}", path.display());
            let (entry, files) =
                first_fit(entries, |entry| entry.arrange(given.clone())).map_err(|e| e.within(&name))?;
            let entry = entries.iter().take_while(|other| other.graph != entry.graph).count();
            passes.push(Pass { name, entry, files });
        }
        Ok(Self { path: Some(path.to_owned()), entries: entries.to_vec(), passes })
    }

    /// Each file is one sample for an entry of one input.
    pub fn of_files(files: Vec<PathBuf>, entries: &[Entry]) -> Result<Self> {
        let Some(entry) = entries.iter().position(|entry| entry.inputs.len() == 1) else {
            return Err(Error::new("a raw file feeds one input, and the network has several")
                .with_help("list each sample's files in a CSV, and name it with `manifest`"));
        };
        let pass = |file: PathBuf| Pass { name: file.display().to_string(), entry, files: vec![file] };
        Ok(Self { path: None, entries: entries.to_vec(), passes: files.into_iter().map(pass).collect() })
    }
}

fn parse_row(csv: &Path, row: &Row) -> Result<(i64, InputId, PathBuf)> {
    let malformed = |message: String| {
        Error::new(message).with_help("a row is pass id, input binding id and tensor file, such as `0,0,first.txt`")
    };
    let [pass, input, file] = &row.cells[..] else {
        return Err(malformed(format!("the row has {} fields, not 3", row.cells.len())));
    };
    let pass = whole_number(pass).ok_or_else(|| malformed(format!("{} is no pass id", excerpt(pass))))?;
    let input = whole_number(input).map_or_else(|| input.as_str().into(), |binding| (binding as usize).into());
    let file = relative_to(csv.parent().unwrap_or(csv), Path::new(file));
    if !file.is_file() {
        let error = Error::new(format!("there is no file {}", file.display()));
        return Err(error.with_help("paths are relative to the CSV, not to the working folder"));
    }
    Ok((pass, input, file))
}

impl Reader for Manifest {
    fn files(&self) -> Vec<PathBuf> {
        self.passes.iter().flat_map(|pass| &pass.files).chain(&self.path).cloned().collect()
    }

    fn count(&self) -> usize {
        self.passes.len()
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let pass = &self.passes[row];
        let entry = &self.entries[pass.entry];
        let tensors =
            entry.inputs.iter().zip(&pass.files).map(|(input, file)| tensor_file::read(file, input)).try_collect()?;
        entry.sample(pass.name.clone(), tensors, None)
    }
}
