//! The snapshot: the text that records a run, and the lines that it is read back as.

mod parse;
mod render;
#[cfg(test)]
mod tests;
pub(super) mod tolerance;

use std::collections::{HashMap, VecDeque};

use serde::Serialize;

use crate::error::Result;
use crate::record::Record;
pub use parse::{is_snapshot, refuse_newer};

const HEADER: &str = "quantline snapshot ";
const VERSION: u32 = 2;

/// The parts of a snapshot, in the order in which they are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Section {
    Inputs,
    Settings,
    Summary,
    Notes,
    Raised,
    Optimize,
    Refine,
    Nodes,
    Tensors,
    Export,
}

impl Section {
    const HEADINGS: [(Self, &str); 10] = [
        (Self::Inputs, "[inputs]"),
        (Self::Settings, "[settings]"),
        (Self::Summary, "[summary]"),
        (Self::Notes, "[notes]"),
        (Self::Raised, "[raised]"),
        (Self::Optimize, "[optimize]"),
        (Self::Refine, "[refine]"),
        (Self::Nodes, "[quantize.nodes]"),
        (Self::Tensors, "[quantize.tensors]"),
        (Self::Export, "[export]"),
    ];
}

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub(super) lines: Vec<Line>,
}

/// One fact: about an input, a setting, a node or a tensor.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Line {
    pub section: Section,
    pub name: String,
    pub cells: Vec<Cell>,
    /// The reason, or the whole of a note.
    pub remark: String,
    /// It is of a network whose weights GPTQ rounded.
    follows_gptq: bool,
    /// As written.
    text: String,
}

/// `key=value`, `key~value`, or a bare word, which has no key.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Cell {
    pub key: String,
    pub value: String,
    pub measured: bool,
}

/// The lines of two snapshots that are about the same thing. At least one is there.
pub(super) type Pair<'a> = (Option<&'a Line>, Option<&'a Line>);

impl Snapshot {
    pub fn of(record: &Record) -> Result<Self> {
        Self::parse(render::lines(record).as_bytes(), "the new snapshot")
    }

    /// The hash of the network that it describes. Format 1 has none.
    pub fn network_hash(&self) -> Option<&String> {
        Some(&self.lines.iter().find(|line| line.is_network_hash())?.cell("blake3")?.value)
    }

    /// Only what a recipe can confirm: inputs, settings, decisions, scales and size.
    pub fn without_measurements(mut self) -> Self {
        let is_measured = |line: &Line| match line.section {
            Section::Summary => line.name != "size",
            section => matches!(section, Section::Notes | Section::Raised | Section::Refine),
        };
        self.lines.retain(|line| !is_measured(line));
        self.lines
            .iter_mut()
            .for_each(|line| line.cells.retain(|cell| !["own", "total", "range"].contains(&cell.key.as_str())));
        self
    }

    pub fn matches(&self, earlier: &Self) -> bool {
        self.pairs(earlier).into_iter().all(tolerance::holds)
    }

    /// The file's content. Over an `earlier` snapshot of the same inputs, the stages' lines that still
    /// match stay as they were, so that noise does not bury a change in a pull request.
    pub fn text(&self, earlier: Option<&Self>) -> String {
        let mut pairs = earlier.map_or_else(Vec::new, |earlier| self.pairs(earlier));
        let is_input = |pair: &Pair| pair.0.or(pair.1).is_some_and(|line| line.section == Section::Inputs);
        if !pairs.iter().copied().filter(is_input).all(tolerance::holds) {
            pairs.clear();
        }
        let chosen = self.lines.iter().enumerate().map(|(index, line)| match pairs.get(index) {
            Some(&pair @ (Some(kept), _))
                if line.section > Section::Raised && !line.is_network_hash() && tolerance::holds(pair) =>
            {
                kept
            }
            _ => line,
        });
        render::document(chosen.map(|line| (line.section, line.text.as_str())))
    }

    /// Each of this snapshot's lines after its counterpart, and then the earlier lines that have none.
    pub(super) fn pairs<'a>(&'a self, earlier: &'a Self) -> Vec<Pair<'a>> {
        let mut counterparts = vec![None; self.lines.len()];
        let mut taken = vec![false; earlier.lines.len()];
        // A tensor may have several lines. Those that kept their type are paired first.
        for by_words in [true, false] {
            let mut waiting: HashMap<_, VecDeque<_>> = HashMap::new();
            for (index, line) in earlier.lines.iter().enumerate().filter(|(index, _)| !taken[*index]) {
                waiting.entry(line.subject(by_words)).or_default().push_back(index);
            }
            for (line, counterpart) in self.lines.iter().zip(&mut counterparts).filter(|(_, found)| found.is_none()) {
                if let Some(index) = waiting.get_mut(&line.subject(by_words)).and_then(VecDeque::pop_front) {
                    (*counterpart, taken[index]) = (Some(&earlier.lines[index]), true);
                }
            }
        }
        let gone = earlier.lines.iter().zip(taken).filter(|(_, taken)| !taken).map(|(line, _)| (Some(line), None));
        counterparts.into_iter().zip(self.lines.iter().map(Some)).chain(gone).collect()
    }
}

impl Cell {
    /// The value without its unit and uncertainty.
    pub fn figure(&self) -> &str {
        self.value.split('±').next().unwrap_or_default().trim_end_matches("dB")
    }
}

impl Line {
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().filter(|cell| cell.key.is_empty()).map(|cell| cell.value.as_str())
    }

    pub fn cell(&self, key: &str) -> Option<&Cell> {
        self.cells.iter().find(|cell| cell.key == key)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.cell(key)?.figure().parse().ok()
    }

    /// That hash differs between CPUs. It ties the snapshot to its recipe, and is not compared between snapshots.
    pub fn is_network_hash(&self) -> bool {
        self.section == Section::Export && self.name == "network"
    }

    fn subject(&self, by_words: bool) -> (Section, String, Vec<&str>) {
        let name = match self.section {
            Section::Notes => self.remark.replace(|c: char| c.is_ascii_digit() || ".-".contains(c), ""),
            _ => self.name.clone(),
        };
        (self.section, name, self.words().filter(|_| by_words).collect())
    }
}
