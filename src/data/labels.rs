//! Class labels, and the CSV or the folders that give one to each image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::files::{self, at_line};
use super::table::{self, Row, excerpt, whole_number};
use crate::error::{Error, InFile, Result, bail};

const FILE_HEADINGS: &[&str] = &["file", "filename", "file_name", "file name", "path", "image", "name", "id"];
const LABEL_HEADINGS: &[&str] = &["label", "labels", "class", "class_id", "target", "class_name"];

pub fn parse(cell: &str) -> Result<i64> {
    whole_number(cell).ok_or_else(|| {
        let message =
            if cell.is_empty() { "the label is missing".into() } else { format!("{} is no label", excerpt(cell)) };
        Error::new(message).with_help("a label is the index of the class in the network's output, from 0")
    })
}

/// The subfolder of `pattern` that each image is in, and the names of all subfolders.
pub fn of_folders(pattern: &Path, images: &[PathBuf]) -> Result<[Vec<String>; 2]> {
    let base = files::base(pattern);
    let folder = |image: &PathBuf| match image.strip_prefix(base).unwrap_or(image).iter().collect_vec()[..] {
        [folder, _, ..] => Ok(folder.to_string_lossy().into_owned()),
        _ => Err(Error::new(format!("{} is in no class's folder", image.display()))
            .with_help("let `images` name the folder that has a subfolder for each class")),
    };
    let children: Vec<_> = std::fs::read_dir(files::or_here(base)).and_then(Iterator::collect).in_file(base)?;
    let names = children.iter().filter(|child| child.path().is_dir()).map(|child| child.file_name());
    let names = names.map(|name| name.to_string_lossy().into_owned()).filter(|name| !name.starts_with('.'));
    Ok([images.iter().map(folder).try_collect()?, names.collect()])
}

/// The label that a CSV has for each image, and all of its labels.
///
/// A row names an image by the end of its path, with or without the extension. An absolute path may be another
/// machine's, so the one that shares the longest end with the image's counts.
pub fn of_table(csv: &Path, images: &[PathBuf]) -> Result<[Vec<String>; 2]> {
    let rows = read(csv)?;
    let absolute = rows.iter().filter(|(_, row)| row.is_absolute);
    let by_ending = absolute.flat_map(|(file, row)| endings(file).map(move |ending| (ending, row))).into_group_map();
    let mut claimed = BTreeMap::new();
    let mut found = Vec::new();
    for image in images {
        let whole = std::path::absolute(image).in_file(image)?;
        let forms = [whole.clone(), whole.with_extension("")].map(|path| parts(&path.to_string_lossy()));
        let own = || forms.iter().flat_map(|parts| endings(parts));
        let exact = own().find_map(|ending| Some(vec![rows.get(ending)?]));
        let row = match exact.or_else(|| own().find_map(|ending| by_ending.get(ending).cloned())).as_deref() {
            Some(&[row]) => row,
            Some([first, second, ..]) => {
                let message =
                    format!("{} and line {} both fit {}", at_line(csv, first.line), second.line, image.display());
                return Err(Error::new(message).with_help("write each file's path from the folder of the images"));
            }
            _ => {
                return Err(Error::new(format!("{} has no row for {}", csv.display(), image.display()))
                    .with_help("add a row of `file,label`, or leave the image out"));
            }
        };
        if let Some(other) = claimed.insert(row.line, image) {
            let message = format!("{} fits both {} and {}", at_line(csv, row.line), other.display(), image.display());
            return Err(Error::new(message).with_help("write each file with its folder and extension"));
        }
        found.push(row.label.clone());
    }
    Ok([found, rows.values().map(|row| row.label.clone()).collect()])
}

/// The longest first.
fn endings(parts: &[String]) -> impl Iterator<Item = &[String]> {
    (0..parts.len()).map(|start| &parts[start..])
}

struct Labelled {
    label: String,
    line: usize,
    is_absolute: bool,
}

/// The names along a path, as any system writes it.
fn parts(path: &str) -> Vec<String> {
    path.split(['/', '\\']).filter(|part| !matches!(*part, "" | "." | "..")).map(str::to_lowercase).collect()
}

/// The row of each file.
fn read(csv: &Path) -> Result<BTreeMap<Vec<String>, Labelled>> {
    let mut rows = table::read(csv)?;
    if rows.iter().all(|row| row.cells.len() == 1) {
        for row in &mut rows {
            if let Some((file, label)) = row.cell(0).rsplit_once(' ') {
                row.cells = vec![file.trim().to_owned(), label.to_owned()];
            }
        }
    }
    let (start, [file, label]) = columns(csv, &rows)?;
    let mut labels = BTreeMap::new();
    for row in &rows[start..] {
        let (file, label, line) = (row.cell(file), row.cell(label), row.line);
        // Any text may name a class, but an empty cell and a number such as -1 are mistakes.
        let label = match label.is_empty() || label.parse::<f64>().is_ok() {
            true => parse(label).map_err(|error| error.within(at_line(csv, line)))?.to_string(),
            false => label.to_owned(),
        };
        let is_absolute = file.starts_with(['/', '\\', '~']) || file.contains(":/") || file.contains(":\\");
        let earlier = labels.entry(parts(file)).or_insert_with(|| Labelled { label: label.clone(), line, is_absolute });
        if earlier.label != label {
            bail!("{}: {} has another label on line {}", at_line(csv, line), excerpt(file), earlier.line);
        }
    }
    Ok(labels)
}

/// The first row of data, and the columns of file and label.
fn columns(csv: &Path, rows: &[Row]) -> Result<(usize, [usize; 2])> {
    let headings = |row: &Row| Some([row.column(FILE_HEADINGS)?, row.column(LABEL_HEADINGS)?]);
    if let Some(found) = rows.iter().enumerate().find_map(|(index, row)| Some((index + 1, headings(row)?))) {
        return Ok(found);
    }
    let is_image = |cell: &str| files::has_extension(Path::new(cell), files::IMAGE_EXTENSIONS);
    let is_data =
        |row: &&Row| row.cells.len() > 1 && row.cells.iter().any(|cell| whole_number(cell).is_some() || is_image(cell));
    match rows.iter().find_position(is_data) {
        Some((start, row)) if row.cells.len() == 2 => {
            let is_file_first = whole_number(row.cell(1)).is_some() || is_image(row.cell(0));
            Ok((start, if is_file_first { [0, 1] } else { [1, 0] }))
        }
        Some((_, row)) => Err(Error::new(format!("{} has {} columns", at_line(csv, row.line), row.cells.len()))
            .with_help("name two of them `file` and `label` in a header")),
        None => Err(Error::new(format!("{} has no row with a file and a label", csv.display()))
            .with_help("write rows such as `cat.jpg,281`")),
    }
}
