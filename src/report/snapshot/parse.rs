//! Reads a snapshot's text.

use std::io::Read;
use std::path::Path;

use super::{Cell, HEADER, Line, Section, Snapshot, VERSION};
use crate::error::{Error, Result};

/// Fails on a snapshot of a later format, which this program must neither judge nor overwrite.
pub fn refuse_newer(content: &[u8], file: &str) -> Result<()> {
    match version(&decode(content)) {
        Some(version) if version > VERSION => Err(Error::new(format!(
            "{file} is a snapshot of format {version}, and this quantline reads formats up to {VERSION}"
        ))
        .with_help("install a newer quantline, or delete the snapshot and run the pipeline again")),
        _ => Ok(()),
    }
}

/// By its name or its first line. A pipe, as from `<(git show ...)`, can be read only once, and is taken for one.
pub fn is_snapshot(file: &Path) -> bool {
    if file.metadata().is_ok_and(|about| !about.is_file() && !about.is_dir()) {
        return true;
    }
    let mut start = Vec::new();
    _ = std::fs::File::open(file).and_then(|file| file.take(64).read_to_end(&mut start));
    file.extension().is_some_and(|extension| extension == "snap") || decode(&start).starts_with(HEADER)
}

fn decode(content: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(content).0
}

fn version(text: &str) -> Option<u32> {
    text.lines().next()?.strip_prefix(HEADER)?.trim().parse().ok().filter(|&version| version > 0)
}

impl Snapshot {
    /// `file` names the content in messages.
    pub fn parse(content: &[u8], file: &str) -> Result<Self> {
        refuse_newer(content, file)?;
        let text = decode(content);
        if version(&text).is_none() {
            return Err(Error::new(format!("{file} is not a snapshot: its first line is not `{HEADER}{VERSION}`"))
                .with_help(
                    "`quantline run` writes a pipeline's snapshot, by default beside it with the extension .snap",
                ));
        }
        let damaged = |cause: String| {
            Error::new(format!("{file} is damaged: {cause}"))
                .with_help("`quantline run` on its pipeline writes it anew")
        };
        let mut section = None;
        let mut lines = Vec::new();
        for (line, number) in text.lines().zip(1..).skip(1) {
            take(line.trim_end(), &mut section, &mut lines)
                .map_err(|fault| damaged(format!("line {number} {fault}")))?;
        }
        if lines.last().is_none_or(|last| last.section != Section::Export) {
            return Err(damaged("it ends before its [export] section".to_owned()));
        }
        if version(&text) == Some(1) {
            lines.iter_mut().for_each(count_overrides_from_zero);
        }
        let has_gptq =
            lines.iter().any(|line| line.name == "quantize.compensated-rounding" && line.words().eq(["true"]));
        lines.iter_mut().for_each(|line| line.follows_gptq = has_gptq);
        Ok(Self { lines })
    }
}

/// Format 1 counts them from 1: `override.1.nodes` among the settings, and `override 1` in a reason.
fn count_overrides_from_zero(line: &mut Line) {
    let renumbered = |text: &str, before: &str| {
        let (start, rest) = text.split_once(before)?;
        let digits = rest.find(|found: char| !found.is_ascii_digit()).unwrap_or(rest.len());
        Some(format!("{start}override.{}{}", rest[..digits].parse::<usize>().ok()?.checked_sub(1)?, &rest[digits..]))
    };
    let (part, before) = match line.section {
        Section::Settings => (&mut line.name, "override."),
        _ => (&mut line.remark, "override "),
    };
    if let Some(new) = renumbered(part, before) {
        line.text = renumbered(&line.text, before).unwrap_or_else(|| line.text.clone());
        *part = new;
    }
}

type Fault = &'static str;

fn take(text: &str, current: &mut Option<Section>, lines: &mut Vec<Line>) -> Result<(), Fault> {
    if text.is_empty() || text.starts_with('#') {
        return Ok(());
    }
    if ["<<<<<<<", "=======", ">>>>>>>", "|||||||"].iter().any(|marker| text.starts_with(marker)) {
        return Err("is a merge conflict marker");
    }
    if text.starts_with('[') {
        let (section, _) =
            Section::HEADINGS.iter().find(|(_, heading)| *heading == text).ok_or("is no known heading")?;
        return if current.replace(*section) < Some(*section) { Ok(()) } else { Err("is a heading out of order") };
    }
    let section = current.ok_or("comes before the first heading")?;
    let exact = |key: &str, value: &str| Cell { key: key.to_owned(), value: value.to_owned(), measured: false };
    let mut line = Line {
        section,
        name: String::new(),
        cells: Vec::new(),
        remark: String::new(),
        follows_gptq: false,
        text: text.to_owned(),
    };
    match section {
        Section::Raised if text.starts_with(char::is_whitespace) => {
            let raised = lines.last_mut().filter(|line| line.section == section).ok_or("pins no node")?;
            raised.cells.push(exact("pin", text.trim()));
            raised.text.extend(["\n", text]);
            return Ok(());
        }
        Section::Notes => text.strip_prefix("- ").ok_or("is a note without its dash")?.clone_into(&mut line.remark),
        Section::Settings => {
            let (key, value) = text.split_once('=').ok_or("is a setting without a value")?;
            (line.name, line.cells) = (key.trim().to_owned(), vec![exact("", value.trim())]);
        }
        _ => {
            let mut rest = text.trim_start();
            line.name = word(&mut rest)?;
            while !rest.is_empty() && !rest.starts_with('#') {
                line.cells.push(cell(&mut rest)?);
            }
            rest.strip_prefix('#').unwrap_or_default().trim().clone_into(&mut line.remark);
        }
    }
    lines.push(line);
    Ok(())
}

fn cell(rest: &mut &str) -> Result<Cell, Fault> {
    let quoted = rest.starts_with('"');
    let word = word(rest)?;
    Ok(match word.find(['=', '~']).filter(|_| !quoted) {
        Some(0) => return Err("has a value without a key"),
        Some(at) => {
            Cell { key: word[..at].to_owned(), value: word[at + 1..].to_owned(), measured: word[at..].starts_with('~') }
        }
        None => Cell { key: String::new(), value: word, measured: false },
    })
}

/// Takes one word, bare or quoted as in JSON, and the spaces after it.
fn word(rest: &mut &str) -> Result<String, Fault> {
    let (word, length) = if rest.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        (strings.next().and_then(Result::ok).ok_or("has a name with broken quoting")?, strings.byte_offset())
    } else {
        let bare = rest.split(char::is_whitespace).next().unwrap_or_default();
        (bare.to_owned(), bare.len())
    };
    *rest = rest[length..].trim_start();
    Ok(word)
}
