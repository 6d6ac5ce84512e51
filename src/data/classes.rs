//! Turns the names of classes into their indices.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use itertools::Itertools;
use serde::Deserialize;

use super::entry::Entry;
use super::files::{has_extension, read_lines};
use super::table::{excerpt, whole_number};
use crate::error::{Error, InFile, Result};

const NAME_THEM: &str =
    "add `classes = \"classes.txt\"`, a file with each class's name on a line, in the network's order";

/// The index of each name. Without a file of `classes`, whole numbers are indices, and other names count in sorted
/// order, as in torchvision's `ImageFolder`.
pub fn indices(names: &[String], classes: Option<&Path>, entry: &Entry) -> Result<BTreeMap<String, i64>> {
    let names = names.iter().sorted().dedup().collect_vec();
    if let Some(file) = classes {
        let known = by_name(&read(file)?);
        let index = |name: &String| match known.get(&folded(name)).map(Vec::as_slice) {
            Some(&[index]) => Ok(index),
            Some(several) => {
                Err(Error::new(format!("{} names the classes {several:?} {}", file.display(), excerpt(name)))
                    .with_help("give each class a name of its own"))
            }
            None => whole_number(name).ok_or_else(|| {
                Error::new(format!("{} has no class {}", file.display(), excerpt(name)))
                    .with_help("spell each label as that file does")
            }),
        };
        return names.into_iter().map(|name| Ok((name.clone(), index(name)?))).collect();
    }
    let (numbers, words): (Vec<_>, Vec<_>) = names.iter().copied().partition(|name| whole_number(name).is_some());
    match (&numbers[..], &words[..]) {
        (_, []) => Ok(numbers.into_iter().filter_map(|name| Some((name.clone(), whole_number(name)?))).collect()),
        ([number, ..], [word, ..]) => {
            Err(Error::new(format!("the label {} is an index, but {} is a name", excerpt(number), excerpt(word)))
                .with_help(format!("write indices throughout, or {NAME_THEM}")))
        }
        // One absent class would shift all after it.
        _ if !entry.output_sizes.is_empty() && !entry.output_sizes.contains(&words.len()) => {
            let message = format!("the labels name {} classes, and no output has that many scores", words.len());
            Err(Error::new(message).with_help(NAME_THEM))
        }
        _ => Ok(words.into_iter().cloned().zip(0..).collect()),
    }
}

fn folded(name: &str) -> String {
    name.trim().to_lowercase().replace('_', " ")
}

/// The classes that go by each name. Failing a whole line, a name may be a part of one such as
/// `n01440764 tench, Tinca tinca`.
fn by_name(classes: &[(i64, String)]) -> HashMap<String, Vec<i64>> {
    let parts = classes.iter().flat_map(|(index, line)| {
        let (id, rest) = line.split_once(' ').filter(|(id, _)| id.ends_with(char::is_numeric)).unwrap_or(("", line));
        rest.split(',').chain([id]).map(folded).unique().map(|part| (part, *index))
    });
    let mut known = parts.into_group_map();
    known.extend(classes.iter().map(|(index, line)| (folded(line), *index)).into_group_map());
    known
}

/// A text file with a name on each line, or Hugging Face's `config.json`.
fn read(file: &Path) -> Result<Vec<(i64, String)>> {
    #[derive(Deserialize)]
    struct Config {
        id2label: BTreeMap<u32, String>,
    }
    let text = read_lines(file)?;
    if has_extension(file, &["json"]) {
        let config: Config = serde_json::from_str(&text).in_file(file)?;
        return Ok(config.id2label.into_iter().map(|(index, name)| (index.into(), name)).collect());
    }
    Ok((0..).zip(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned)).collect())
}
