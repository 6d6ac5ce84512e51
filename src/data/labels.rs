//! Class labels, and the CSV that gives one to each image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::files::at_line;
use super::table::{self, Row, excerpt, whole_number};
use crate::error::{Error, InFile, Result, bail};

const FILE_HEADINGS: &[&str] = &["file", "filename", "file_name", "file name", "path", "image", "name", "id"];
const LABEL_HEADINGS: &[&str] = &["label", "labels", "class", "class_id", "target"];

pub fn parse(cell: &str) -> Result<i64> {
    whole_number(cell).ok_or_else(|| {
        let message =
            if cell.is_empty() { "the label is missing".into() } else { format!("{} is no label", excerpt(cell)) };
        Error::new(message).with_help("a label is the index of the class in the network's output, from 0")
    })
}

/// The label of each image. A row names an image by the end of its path, with or without the extension.
pub fn of_images(csv: &Path, images: &[PathBuf]) -> Result<Vec<i64>> {
    let labels = read(csv)?;
    let mut claimed = BTreeMap::new();
    let mut found = Vec::new();
    for image in images {
        let whole = std::path::absolute(image).in_file(image)?;
        let forms = [whole.clone(), whole.with_extension("")].map(|path| parts(&path.to_string_lossy()));
        let mut endings = forms.iter().flat_map(|parts| (0..parts.len()).map(|start| &parts[start..]));
        let Some(&(label, line)) = endings.find_map(|ending| labels.get(ending)) else {
            return Err(Error::new(format!("{} has no row for {}", csv.display(), image.display()))
                .with_help("add a row of `file,label`, or leave the image out"));
        };
        if let Some(other) = claimed.insert(line, image) {
            let message = format!("{} fits both {} and {}", at_line(csv, line), other.display(), image.display());
            return Err(Error::new(message).with_help("write each file with its folder and extension"));
        }
        found.push(label);
    }
    Ok(found)
}

/// The names along a path, as any system writes it.
fn parts(path: &str) -> Vec<String> {
    path.split(['/', '\\']).filter(|part| !matches!(*part, "" | "." | "..")).map(str::to_lowercase).collect()
}

/// The label and line of each file.
fn read(csv: &Path) -> Result<BTreeMap<Vec<String>, (i64, usize)>> {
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
        let label = parse(row.cell(label)).map_err(|error| error.within(at_line(csv, row.line)))?;
        let (earlier, line) = *labels.entry(parts(row.cell(file))).or_insert((label, row.line));
        if earlier != label {
            bail!("{}: {} has another label on line {line}", at_line(csv, row.line), excerpt(row.cell(file)));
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
    let has_number = |row: &&Row| row.cells.len() > 1 && row.cells.iter().any(|cell| whole_number(cell).is_some());
    match rows.iter().find_position(has_number) {
        Some((start, row)) if row.cells.len() == 2 => {
            Ok((start, if whole_number(row.cell(1)).is_some() { [0, 1] } else { [1, 0] }))
        }
        Some((_, row)) => Err(Error::new(format!("{} has {} columns", at_line(csv, row.line), row.cells.len()))
            .with_help("name two of them `file` and `label` in a header")),
        None => Err(Error::new(format!("{} has no row with a file and a class index", csv.display()))
            .with_help("write rows such as `cat.jpg,281`")),
    }
}
