//! Samples from NumPy arrays: which array feeds which input, and how it is cut into samples.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::entry::{Entry, Input, agrees, first_fit};
use super::manifest::Manifest;
use super::npy::{Array, ArrayFile};
use super::source::{Column, Source};
use super::store::Spool;
use super::{Reader, files, in_parallel, labels};
use crate::error::{Error, Result, nearest};
use crate::sample::Sample;
use crate::tensor::Tensor;

pub struct Arrays {
    parts: Vec<Part>,
    /// For each part, how many samples it and those before it have.
    ends: Vec<usize>,
    files: Vec<PathBuf>,
}

/// The samples of one file.
struct Part {
    path: PathBuf,
    entry: Entry,
    /// One for each input of the entry. A decoder's cache may be left out.
    arrays: Vec<Option<(Array, Cut)>>,
    labels: Option<Array>,
    count: usize,
}

/// What sample `i` takes of an array.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    /// `array[i:i+1]`
    Slice,
    /// `array[i]`
    Index,
    /// `array`, which is the only sample.
    Whole,
    /// `array[None]`, which is the only sample.
    Unbatched,
    /// The array's one number, for every sample.
    Shared,
}

/// Raw files count only where there are no NumPy files, beside which they may be anything.
pub fn open(pattern: &Path, source: &Source, table: &str, entries: &[Entry]) -> Result<Box<dyn Reader>> {
    const RAW: [&str; 2] = ["raw", "bin"];
    let spool = Arc::default();
    let part = |file| Part::open(file, source, table, entries, &spool);
    if let Some(given) = &source.given {
        let parts = in_parallel(given.count(), |index| part(given.file(&pattern.to_string_lossy(), index)))?;
        return Ok(Box::new(Arrays::new(parts, Vec::new())));
    }
    let label_file = source.label_file().map(Path::to_owned);
    let found = files::find(pattern, &["npy", "npz", RAW[0], RAW[1]])?;
    let is_raw = |path: &PathBuf| files::has_extension(path, &RAW) && ArrayFile::open(path).is_err();
    let (raw, mut paths): (Vec<_>, Vec<_>) = found.into_iter().partition(is_raw);
    paths.retain(|path| Some(path) != label_file.as_ref());
    let reads_raw = paths.is_empty() && !raw.is_empty();
    if label_file.is_some() && paths.len() > 1 || source.labels.is_some() && reads_raw {
        let count = if reads_raw { raw.len() } else { paths.len() };
        return Err(Error::new(format!("one file of labels cannot serve {count} files of samples"))
            .with_help("save each file's labels with its samples in a .npz file, and name that array")
            .at_key(format!("{table}.labels")));
    }
    if reads_raw {
        return Ok(Box::new(Manifest::of_files(raw, entries)?));
    }
    let parts = in_parallel(paths.len(), |index| part(ArrayFile::open(&paths[index])?))?;
    Ok(Box::new(Arrays::new(parts, paths.into_iter().chain(label_file).collect())))
}

impl Arrays {
    fn new(parts: Vec<Part>, files: Vec<PathBuf>) -> Self {
        let running_total = |total: &mut usize, part: &Part| {
            *total = total.saturating_add(part.count);
            Some(*total)
        };
        Self { ends: parts.iter().scan(0, running_total).collect(), parts, files }
    }
}

impl Reader for Arrays {
    fn files(&self) -> Vec<PathBuf> {
        self.files.clone()
    }

    fn count(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn sequence(&self, row: usize) -> usize {
        self.ends.partition_point(|&end| end <= row)
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let index = self.sequence(row);
        let part = &self.parts[index];
        let row = row - (self.ends[index] - part.count);
        let name = format!("{}, sample {row}", part.path.display());
        let (tensors, label) = part.read(row).map_err(|error| error.within(&name))?;
        part.entry.sample(name, tensors, label)
    }
}

impl Part {
    fn open(mut file: ArrayFile, source: &Source, table: &str, entries: &[Entry], spool: &Arc<Spool>) -> Result<Self> {
        let blame_labels = |error: Error| error.at_key(format!("{table}.labels"));
        let (label_index, labels) = match (source.label_file(), &source.labels) {
            (Some(own), _) => (None, Some(ArrayFile::open(own).and_then(|mut own| own.array(0, spool)))),
            (None, Some(Column::Name(name))) => {
                let index = find(&file, name).map_err(blame_labels)?;
                (Some(index), Some(file.array(index, spool)))
            }
            _ => (None, None),
        };
        let labels = labels.transpose().map_err(blame_labels)?;
        let pair = |lone| first_fit(entries, |entry| pair_up(&file, label_index, source, table, entry, lone));
        // Names choose the entry first. Only then may a lone array feed an input of another name.
        let (entry, indices) = pair(false).or_else(|_| pair(true))?;
        let (mut arrays, mut counts) = (vec![], vec![]);
        for (input, &index) in entry.inputs.iter().zip(&indices) {
            let with_cut = |index| -> Result<_> {
                let array = file.array(index, spool)?;
                let cut =
                    Cut::choose(input, array.shape(), labels.is_some()).map_err(|e| e.within(file.title(index)))?;
                counts.extend(cut.count(&array).map(|count| (count, index)));
                Ok((array, cut))
            };
            arrays.push(index.map(with_cut).transpose()?);
        }
        if let Some(((a, first), (b, second))) = counts.iter().tuple_windows().find(|(a, b)| a.0 != b.0) {
            let message = format!("{} has {a} samples, but `{}` has {b}", file.title(*first), file.names[*second]);
            return Err(
                Error::new(message).with_help("the first axis counts samples; for a single sample, add an axis of 1")
            );
        }
        let count = counts.first().map_or(1, |&(count, _)| count);
        if let Some(shape) = labels.as_ref().map(Array::shape)
            && (shape.first().unwrap_or(&1) != &count || shape.iter().skip(1).any(|&size| size != 1))
        {
            let message = format!("{} has {count} samples, but the labels are {shape:?}", file.path.display());
            return Err(blame_labels(Error::new(message).with_help("give one class index for each sample")));
        }
        Ok(Self { path: file.path, entry: entry.clone(), arrays, labels, count })
    }

    fn read(&self, row: usize) -> Result<(Vec<Tensor>, Option<i64>)> {
        let tensor = |(position, array): (usize, &Option<(Array, Cut)>)| match array {
            Some((array, cut)) => cut.take(array, row),
            None => Ok(self.entry.empty_cache(position).expect("only a cache is left out")),
        };
        let tensors = self.arrays.iter().enumerate().map(tensor).try_collect()?;
        let label = |array: &Array| labels::parse(&array.rows(row..row + 1)?.to_f32()[0].to_string());
        Ok((tensors, self.labels.as_ref().map(label).transpose()?))
    }
}

fn find(file: &ArrayFile, name: &str) -> Result<usize> {
    file.names.iter().position(|known| known == name).ok_or_else(|| {
        let help = match &file.names[..] {
            [only] if only.is_empty() => "a .npy file holds one array without a name; `numpy.savez` names them".into(),
            names => format!("its arrays include {}", nearest(name, names.iter().map(String::as_str), 6)),
        };
        Error::new(format!("{} has no array `{name}`", file.path.display())).with_help(help)
    })
}

/// For each input, the array that feeds it.
fn pair_up(
    file: &ArrayFile,
    labels: Option<usize>,
    source: &Source,
    table: &str,
    entry: &Entry,
    lone_needs_no_name: bool,
) -> Result<Vec<Option<usize>>> {
    let key = format!("{table}.inputs");
    let candidates = (0..file.names.len()).filter(|&index| Some(index) != labels).collect_vec();
    let array_for = |(input, renamed): (&Input, Option<&String>)| match (renamed, &candidates[..]) {
        (_, &[lone])
            if lone_needs_no_name
                && entry.inputs.len() == 1
                && (renamed.is_none() && source.given.is_none() || file.names[lone].is_empty()) =>
        {
            Ok(lone)
        }
        (Some(name), _) => find(file, name).map_err(|error| error.at_key(&key)),
        (None, _) => find(file, &input.short_name).or_else(|_| find(file, &input.name)).map_err(|error| {
            let names = candidates.iter().map(|&index| file.names[index].as_str()).filter(|name| !name.is_empty());
            let Some(first) = names.clone().next() else { return error };
            let known = nearest(&input.name, names, 6);
            if source.given.is_some() {
                return error.with_help(format!("name each array as the input that it feeds; it has {known}"));
            }
            error.with_help(format!("say which of {known} feeds it: `inputs = {{ {:?} = {first:?} }}`", input.name))
        }),
    };
    let or_empty_cache = |(position, (input, renamed))| match array_for((input, renamed)) {
        Err(_) if renamed.is_none() && entry.empty_cache(position).is_some() => Ok(None),
        found => found.map(Some),
    };
    entry.inputs.iter().zip(entry.by_input(source.inputs.as_ref(), &key)?).enumerate().map(or_empty_cache).collect()
}

impl Cut {
    fn choose(input: &Input, shape: &[usize], is_labelled: bool) -> Result<Self> {
        let Some((&first, rest)) = shape.split_first() else { return Ok(Self::Shared) };
        let Some(dims) = &input.shape else { return Ok(Self::Slice) };
        let (cut, sample) = if shape.len() == dims.len() + 1 {
            (Self::Index, rest.to_vec())
        } else if shape.len() + 1 == dims.len() && agrees(&dims[1..], shape) {
            (Self::Unbatched, [&[1], shape].concat())
        } else if first > 1 && input.size(0) == Some(first) && !is_labelled {
            // The first axis may be no batch at all, so its rows must stay in order.
            (Self::Whole, shape.to_vec())
        } else {
            (Self::Slice, [&[1], rest].concat())
        };
        if input.fits_as_row(&sample) { Ok(cut) } else { Err(input.misfit(&sample)) }
    }

    fn count(self, array: &Array) -> Option<usize> {
        match self {
            Self::Slice | Self::Index => Some(array.shape()[0]),
            Self::Whole | Self::Unbatched => Some(1),
            Self::Shared => None,
        }
    }

    fn take(self, array: &Array, row: usize) -> Result<Tensor> {
        let shape = array.shape();
        Ok(match self {
            Self::Slice => array.rows(row..row + 1)?,
            Self::Index => array.rows(row..row + 1)?.reshaped(&shape[1..]),
            Self::Whole => array.rows(0..shape[0])?,
            Self::Unbatched => array.rows(0..shape[0])?.reshaped([&[1], shape].concat()),
            Self::Shared => array.rows(0..1)?.reshaped([]),
        })
    }
}
