//! ArmnnQuantizer's calibration CSV and its text tensor files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::Reader;
use super::entry::{Entry, Input, element_count, first_fit};
use super::files::{MAX_FILE_BYTES, at_line, read_text, relative_to};
use super::table::{self, Row, excerpt, whole_number};
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::settings::InputId;
use crate::tensor::Tensor;

pub struct Manifest {
    path: PathBuf,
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
        Ok(Self { path: path.to_owned(), entries: entries.to_vec(), passes })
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
        self.passes.iter().flat_map(|pass| &pass.files).chain([&self.path]).cloned().collect()
    }

    fn count(&self) -> usize {
        self.passes.len()
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let pass = &self.passes[row];
        let entry = &self.entries[pass.entry];
        let tensors =
            entry.inputs.iter().zip(&pass.files).map(|(input, file)| read_tensor(file, input)).try_collect()?;
        entry.sample(pass.name.clone(), tensors, None)
    }
}

fn read_tensor(path: &Path, input: &Input) -> Result<Tensor> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    // Parsed in the input's own width, so that floats are rounded once and large integers stay exact.
    let values = if input.dtype.is_float() {
        Tensor::vector(numbers::<f32>(path, &text)?)
    } else {
        Tensor::vector(numbers::<f64>(path, &text)?)
    };
    let shape = shape_for(input, values.count()).map_err(|error| error.within(path.display()))?;
    Ok(values.reshaped(shape))
}

fn numbers<T: std::str::FromStr>(path: &Path, text: &str) -> Result<Vec<T>> {
    let mut values = Vec::new();
    for (words, line) in text.lines().zip(1..) {
        for word in words.split_whitespace() {
            values.push(word.parse().map_err(|_| {
                Error::new(format!("{}: {} is not a number", at_line(path, line), excerpt(word)))
                    .with_help("separate numbers by spaces or line breaks, and write decimals with a point")
            })?);
        }
    }
    Ok(values)
}

/// The input's shape for `count` values. An open batch is 1 unless it is the only open axis.
fn shape_for(input: &Input, count: usize) -> Result<Vec<usize>> {
    let unknowable = || {
        Error::new(format!("a tensor file has no shape, and input `{}` leaves it open", input.name))
            .with_help("save the samples as .npy or .npz files, and name them with `arrays`")
    };
    let rank = input.rank().ok_or_else(unknowable)?;
    let mut shape = (0..rank).map(|axis| input.size(axis).unwrap_or(1)).collect_vec();
    let fixed_count = element_count(&shape)?;
    match (0..rank).filter(|&axis| input.size(axis).is_none()).collect_vec()[..] {
        [] => {}
        [axis] | [0, axis] => shape[axis] = (count / fixed_count.max(1)).max(1),
        _ => return Err(unknowable()),
    }
    if element_count(&shape)? != count {
        let (name, wanted) = (&input.name, input.described());
        return Err(Error::new(format!("it has {count} numbers, but input `{name}` takes {fixed_count}, as {wanted}")));
    }
    Ok(shape)
}
