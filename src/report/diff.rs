//! How two snapshots differ, most important first.

mod render;

use itertools::Itertools;
use serde::Serialize;

use super::snapshot::{Cell, Line, Pair, Section, Snapshot, tolerance};
use super::words;

#[derive(Debug, Serialize)]
pub struct Diff {
    /// Accuracy, size and integer share, whether or not they changed.
    pub figures: Vec<Figure>,
    /// The lines that do not match: causes, then decisions, then measurements, the largest first.
    pub changes: Vec<Change>,
}

#[derive(Debug, Serialize)]
pub struct Figure {
    pub name: String,
    pub before: Option<f64>,
    pub after: Option<f64>,
    /// Whether it moved by more than its tolerance.
    pub changed: bool,
    #[serde(skip)]
    unit: Unit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Unit {
    Decibels,
    Share,
    Bytes,
    Times,
    Plain,
}

/// The parts of one line that do not match. A line that was added has no `before`, one that was removed no `after`.
#[derive(Debug, Serialize)]
pub struct Change {
    pub section: Section,
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
    #[serde(skip)]
    decides: bool,
    #[serde(skip)]
    shift_db: f64,
}

impl Diff {
    pub fn between(earlier: &Snapshot, later: &Snapshot) -> Self {
        let pairs = later.pairs(earlier);
        let mut changes: Vec<_> = pairs.iter().filter(|&&pair| !tolerance::holds(pair)).filter_map(change).collect();
        changes.sort_by(|a, b| a.rank().cmp(&b.rank()).then(b.shift_db.total_cmp(&a.shift_db)));
        Self { figures: figures(&pairs), changes }
    }
}

impl Change {
    fn is_layer(&self) -> bool {
        self.rank() > 3
    }

    fn rank(&self) -> u8 {
        match self.section {
            Section::Inputs | Section::Settings | Section::Export => 0,
            Section::Summary => 1,
            Section::Raised => 2,
            Section::Notes => 3,
            Section::Nodes if self.decides => 4,
            Section::Tensors | Section::Refine if self.decides => 5,
            Section::Optimize => 6,
            Section::Nodes | Section::Tensors => 7,
            Section::Refine => 8,
        }
    }
}

/// The summary's cells that are shown side by side: line, key, label and unit.
const FIGURES: [(&str, &str, &str, Unit); 7] = [
    ("metric", "quantized", "metric", Unit::Plain),
    ("output", "sqnr", "SQNR", Unit::Decibels),
    ("output", "agreement", "agreement", Unit::Share),
    ("output", "top1", "top-1", Unit::Share),
    ("speed", "times-float", "estimated speed", Unit::Times),
    ("size", "bytes", "size", Unit::Bytes),
    ("integer", "share", "integer share", Unit::Share),
];

fn figures(pairs: &[Pair]) -> Vec<Figure> {
    let summary = pairs.iter().filter_map(|&(a, b)| Some((a, b, b.or(a).filter(|l| l.section == Section::Summary)?)));
    let mut figures = Vec::new();
    for (before, after, line) in
        summary.sorted_by_key(|(_, _, line)| (line.name != "metric", line.name != "output", line.name != "speed"))
    {
        for (_, key, label, unit) in FIGURES.iter().filter(|(name, ..)| *name == line.name) {
            let changed = match [before, after].map(|side| side?.cell(key)) {
                [None, None] => continue,
                [Some(a), Some(b)] => !tolerance::same_cell(a, b, line),
                _ => true,
            };
            let name = line.words().next().map_or(label.to_string(), |word| {
                format!("{label} {} {word}", if line.name == "speed" { "on" } else { "of" })
            });
            let [before, after] = [before, after].map(|side| side?.number(key));
            figures.push(Figure { name, before, after, changed, unit: *unit });
        }
    }
    figures
}

fn change(&(before, after): &Pair) -> Option<Change> {
    let line = after.or(before)?;
    let (old, new) = (before.map(|own| parts(own, after)), after.map(|own| parts(own, before)));
    let decides = before.zip(after).is_none_or(|(a, b)| {
        let exact = |own: &'_ Line| own.cells.iter().filter(|cell| !cell.measured).cloned().collect_vec();
        exact(a) != exact(b) || !tolerance::same_remark(&a.remark, &b.remark)
    });
    let shift = |key| Some((before?.number(key)? - after?.number(key)?).abs());
    // A layer's own error says where a change is; the accumulated error only follows.
    let shift_db = shift("own").unwrap_or_default() + 0.1 * shift("total").unwrap_or_default();
    let name = match line.words().next() {
        Some(output) if line.section == Section::Summary && line.name == "output" => format!("output {output}"),
        _ => line.name.clone(),
    };
    Some(Change { section: line.section, name, before: old, after: new, decides, shift_db })
}

/// What `own` says and `other` does not.
fn parts(own: &Line, other: Option<&Line>) -> String {
    let shared =
        |cell: &Cell| other.is_some_and(|other| other.cells.iter().any(|x| tolerance::same_cell(cell, x, own)));
    // Where a tensor came, went or changed its type, its range and scale would only crowd that out.
    let retyped = own.section == Section::Tensors && other.is_none_or(|other| other.words().ne(own.words()));
    let crowds = |key: &str| key == "pin" || retyped && matches!(key, "range" | "scale" | "offset");
    let cells =
        own.cells.iter().filter(|cell| !shared(cell) && !crowds(&cell.key)).map(|cell| match cell.key.as_str() {
            "" => cell.value.clone(),
            "blake3" => format!("content {}", cell.value.chars().take(12).collect::<String>()),
            key => format!("{key} {}", cell.value),
        });
    let mut text = cells.collect_vec().join(", ");
    if !own.remark.is_empty() && other.is_none_or(|other| !tolerance::same_remark(&own.remark, &other.remark)) {
        text = if text.is_empty() { own.remark.clone() } else { format!("{text} ({})", own.remark) };
    }
    words::printable(&text).into_owned()
}
