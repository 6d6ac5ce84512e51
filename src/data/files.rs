//! Finds the files that a path, folder or glob names, and reads them.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use itertools::Itertools;

use super::MAX_SAMPLES;
use crate::error::{Error, InFile, Result, bail};

/// The most bytes in an image or a text file of samples.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

/// With the formats that cannot be decoded, so that such an image is refused and not passed over.
pub const IMAGE_EXTENSIONS: &[&str] =
    &["jpg", "jpeg", "jfif", "png", "bmp", "webp", "gif", "tif", "tiff", "heic", "avif"];

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}

/// The file itself, or the files with these extensions that are under a folder or match a glob.
pub fn find(pattern: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    if pattern.is_file() {
        return Ok(vec![pattern.to_owned()]);
    }
    let base = base(pattern);
    let rest = pattern.strip_prefix(base).unwrap_or(pattern).iter().map(|part| part.to_string_lossy()).join("/");
    let glob = if rest.is_empty() { "**" } else { &rest };
    if let Some(first) = glob.split('/').next().filter(|first| !first.contains(['*', '?', '[', '{'])) {
        return Err(missing(if first == glob { pattern.to_owned() } else { base.join(first) }.as_path()));
    }
    let matcher = GlobBuilder::new(glob).literal_separator(true).case_insensitive(true).build();
    let matcher = matcher.in_file(pattern)?.compile_matcher();
    let depth = if glob.contains("**") { usize::MAX } else { glob.split('/').count() };
    let present = walk(base, depth)?;
    let matches = |file: &&PathBuf| matcher.is_match(file.strip_prefix(base).unwrap_or(file));
    let found = present.iter().filter(matches).filter(|file| has_extension(file, extensions)).cloned().collect_vec();
    if found.is_empty() {
        let error = match present.iter().find(matches) {
            Some(_) => Error::new(format!("{} has no file of a kind that can be read", pattern.display()))
                .with_help(format!("the names must end in .{}", extensions.join(", ."))),
            None => Error::new(format!("no file matches {}", pattern.display())).with_help(match present.first() {
                Some(file) => format!("{} holds other files, such as {}", or_here(base).display(), file.display()),
                None => format!("{} has no files at that depth; `**` searches subfolders", or_here(base).display()),
            }),
        };
        return Err(error);
    }
    Ok(found)
}

/// The folder in which a pattern starts. It is no pattern itself, so brackets in its name do no harm.
pub fn base(pattern: &Path) -> &Path {
    pattern.ancestors().find(|folder| or_here(folder).is_dir()).unwrap_or(Path::new(""))
}

pub fn or_here(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

/// The files up to `depth` levels under a folder, sorted, without hidden ones. Links are followed once.
fn walk(base: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut visited = BTreeSet::new();
    let mut pending = vec![(base.to_owned(), depth)];
    while let Some((folder, depth)) = pending.pop() {
        if depth == 0 || !visited.insert(fs::canonicalize(or_here(&folder)).in_file(&folder)?) {
            continue;
        }
        let children: Vec<_> = fs::read_dir(or_here(&folder)).and_then(Iterator::collect).in_file(&folder)?;
        for name in children.iter().map(fs::DirEntry::file_name).sorted() {
            let path = folder.join(&name);
            if name.as_encoded_bytes().starts_with(b".") {
                continue;
            }
            if path.is_dir() { pending.push((path, depth - 1)) } else { files.push(path) }
        }
    }
    files.sort();
    Ok(files)
}

fn missing(path: &Path) -> Error {
    Error::new(format!("{} does not exist", path.display())).with_help("a path is relative to the file that holds it")
}

/// Opens a file, and says so when it is missing or a folder.
pub fn open(path: &Path) -> Result<fs::File> {
    if path.is_dir() {
        bail!("{} is a folder, where a file is needed", path.display());
    }
    match fs::File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(missing(path)),
        opened => opened.in_file(path),
    }
}

/// Refuses the stand-in that a clone without Git LFS leaves for a file.
pub fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let message = format!("{} is a Git LFS pointer, not the file itself", path.display());
        return Err(Error::new(message).with_help("run `git lfs pull`"));
    }
    Ok(())
}

pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = open(path)?;
    let size = file.metadata().in_file(path)?.len();
    let mut bytes = Vec::new();
    if size <= limit {
        bytes.reserve(size as usize);
        file.take(limit + 1).read_to_end(&mut bytes).in_file(path)?;
    }
    if size.max(bytes.len() as u64) > limit {
        bail!("{} is larger than the limit of {} MiB", path.display(), limit >> 20);
    }
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

/// A text file of at most `limit` bytes, with every line ending as `\n`.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() };
    if let Some(offset) = text.find(|found| found == '\0' || malformed && found == char::REPLACEMENT_CHARACTER) {
        let line = text[..offset].split('\n').count();
        return Err(
            Error::new(format!("{} is not UTF-8 text", at_line(path, line))).with_help("save the file as UTF-8")
        );
    }
    Ok(text)
}

/// A text file with a sample or a row on each line. They are counted first, since each costs far more than its bytes.
pub fn read_lines(path: &Path) -> Result<String> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    if text.lines().filter(|line| !line.trim().is_empty()).nth(MAX_SAMPLES).is_some() {
        bail!("{} has too many lines; the limit is {MAX_SAMPLES}", path.display());
    }
    Ok(text)
}

/// Names a line, counted from 1, in messages.
pub fn at_line(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}

/// A path that a file in `folder` holds. Backslashes separate folders on every system.
pub fn relative_to(folder: &Path, written: &Path) -> PathBuf {
    match written.to_str() {
        Some(text) if std::path::MAIN_SEPARATOR == '/' => folder.join(text.replace('\\', "/")),
        _ => folder.join(written),
    }
}
