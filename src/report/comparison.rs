//! Several snapshots side by side, as text, Markdown and JSON.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::snapshot::{Line, Section, Snapshot};
use super::words::{bytes, code, counted, percent, printable, rounded};

/// The figures of an output that are shown: each one's key in a snapshot, and its label.
const SHOWN: [(&str, &str); 8] = [
    ("sqnr", "SQNR"),
    ("worst-channel", "worst channel"),
    ("after-sigmoid", "SQNR after a sigmoid"),
    ("cosine", "cosine"),
    ("agreement", "agreement"),
    ("top1", "top-1"),
    ("kl", "KL divergence"),
    ("perplexity", "perplexity"),
];

#[derive(Serialize)]
pub struct Comparison {
    candidates: Vec<Candidate>,
    /// Why figures should not be compared, or a candidate not chosen.
    notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Candidate {
    name: String,
    /// Why `run` would not write it.
    refused: Option<String>,
    bytes: Option<u64>,
    float_bytes: Option<u64>,
    integer_share: Option<f64>,
    /// Times the float network's, on each kind of CPU.
    speed: BTreeMap<String, f64>,
    metric: BTreeMap<String, f64>,
    outputs: Vec<Output>,
    settings: BTreeMap<String, String>,
    /// The hash of the network and of each set of samples.
    inputs: BTreeMap<String, String>,
    /// Where the samples that judged it came from.
    #[serde(skip)]
    source: Option<String>,
}

#[derive(Serialize)]
struct Output {
    name: String,
    kind: Option<String>,
    sqnr_db: Option<f64>,
    figures: BTreeMap<String, f64>,
}

/// A label, the user's name that goes with it, and a cell for each candidate.
struct Row {
    label: &'static str,
    subject: String,
    cells: Vec<Option<String>>,
}

fn figures(line: &Line) -> BTreeMap<String, f64> {
    line.cells
        .iter()
        .filter_map(|cell| Some((cell.key.clone(), line.number(&cell.key)?)))
        .filter(|(key, _)| !key.is_empty())
        .collect()
}

impl Candidate {
    pub fn new(name: &str, snapshot: &Snapshot, refused: Option<String>) -> Self {
        let section = |section| snapshot.lines.iter().filter(move |line| line.section == section);
        let summary = |name: &'static str| section(Section::Summary).filter(move |line| line.name == name);
        let number = |name, key| summary(name).next()?.number(key);
        let word = |line: &Line| line.words().next().unwrap_or_default().to_owned();
        let value = |line: &Line, key| Some(line.cell(key)?.value.clone());
        let output = |line: &Line| Output {
            name: word(line),
            kind: value(line, "kind"),
            sqnr_db: line.number("sqnr"),
            figures: figures(line),
        };
        Self {
            name: name.to_owned(),
            refused,
            bytes: number("size", "bytes").map(|bytes| bytes as u64),
            float_bytes: number("size", "float-bytes").map(|bytes| bytes as u64),
            integer_share: number("integer", "share"),
            speed: summary("speed").filter_map(|line| Some((word(line), line.number("times-float")?))).collect(),
            metric: summary("metric").flat_map(figures).collect(),
            outputs: summary("output").map(output).collect(),
            settings: section(Section::Settings).map(|line| (line.name.clone(), word(line))).collect(),
            inputs: section(Section::Inputs)
                .filter_map(|line| Some((line.name.clone(), value(line, "blake3")?)))
                .collect(),
            source: summary("accuracy").next().and_then(|line| value(line, "source")),
        }
    }

    fn figure(&self, output: &str, key: &str) -> Option<String> {
        let output = self.outputs.iter().find(|own| own.name == output)?;
        let value = *output.figures.get(key)?;
        Some(match key {
            "cosine" => (output.kind.as_deref() == Some("embedding")).then(|| format!("{value:.5}"))?,
            "agreement" | "top1" => percent(value),
            "kl" | "perplexity" => rounded(value, 4),
            _ => format!("{value:.1} dB"),
        })
    }

    /// Equal for candidates that the same samples judged.
    fn judged_on(&self) -> Option<(&String, Option<&String>, u64)> {
        let (set, samples) = (
            self.inputs.get("evaluation").or(self.inputs.get("calibration"))?,
            self.outputs.first()?.figures.get("samples"),
        );
        Some((set, self.source.as_ref(), samples.map_or(0, |&count| count as u64)))
    }
}

impl Comparison {
    pub fn of(candidates: Vec<Candidate>) -> Self {
        let refusal = |one: &Candidate| Some(format!("`run` refuses {}: {}.", one.name, one.refused.as_ref()?));
        let mut notes = candidates.iter().filter_map(refusal).collect_vec();
        if !candidates.iter().filter_map(|one| one.inputs.get("network")).all_equal() {
            notes.push("They come from different float networks, and each is measured against its own.".into());
        }
        if !candidates.iter().filter_map(Candidate::judged_on).all_equal() {
            notes.push(
                "Different samples judged them. For a fair comparison, give all the same evaluation samples.".into(),
            );
        }
        Self { candidates, notes }
    }

    /// The figures, and then the settings that differ. `limit` bounds the outputs and the settings.
    fn rows(&self, limit: usize) -> ([Vec<Row>; 2], Option<String>) {
        let all = &self.candidates;
        let row = |label, subject: &str, cell: &dyn Fn(&Candidate) -> Option<String>| Row {
            label,
            subject: subject.to_owned(),
            cells: all.iter().map(cell).collect(),
        };
        let size = |one: &Candidate| {
            Some(format!("{} ({})", bytes(one.bytes?), percent(one.bytes? as f64 / one.float_bytes? as f64)))
        };
        let score = |one: &Candidate, key| Some(rounded(*one.metric.get(key)?, 4));
        let mut figures = vec![
            row("result", "", &|one| one.refused.as_ref().map(|_| "refused".to_owned())),
            row("size", "", &size),
            row("metric", "", &|one| score(one, "quantized")),
            row("metric in float", "", &|one| score(one, "float")),
        ];
        let outputs = all.iter().flat_map(|one| &one.outputs).map(|output| &output.name).unique().collect_vec();
        for (output, (key, label)) in outputs.iter().take(limit).cartesian_product(SHOWN) {
            figures.push(row(label, output, &|one| one.figure(output, key)));
        }
        for cpu in all.iter().flat_map(|one| one.speed.keys()).unique() {
            figures.push(row("estimated speed", cpu, &|one| Some(format!("{:.2}×", one.speed.get(cpu)?))));
        }
        figures.push(row("in integer kernels", "", &|one| one.integer_share.map(percent)));
        figures.retain(|row| row.cells.iter().any(Option::is_some));

        let keys = all.iter().flat_map(|one| one.settings.keys()).sorted().dedup();
        let settings = keys.map(|key| row("", key, &|one| one.settings.get(key).cloned()));
        let mut settings = settings.filter(|row| !row.cells.iter().all_equal()).collect_vec();
        let left = [(outputs.len(), "more output"), (settings.len(), "more setting")]
            .into_iter()
            .filter(|(count, _)| *count > limit);
        let left = left.map(|(count, noun)| counted(count - limit, noun)).join(" and ");
        settings.truncate(limit);
        ([figures, settings], (!left.is_empty()).then(|| format!("`--all` shows {left}.")))
    }

    pub fn text(&self, limit: usize) -> String {
        let (groups, left) = self.rows(limit);
        let cells = |row: &Row| {
            let cells = row.cells.iter().map(|cell| cell.clone().unwrap_or("–".into()));
            [row.title(&row.subject)].into_iter().chain(cells).collect_vec()
        };
        let names = [String::new()].into_iter().chain(self.candidates.iter().map(|one| one.name.clone())).collect_vec();
        let gap = (!groups[1].is_empty()).then(Vec::new);
        let lines =
            [names].into_iter().chain(groups[0].iter().map(cells)).chain(gap).chain(groups[1].iter().map(cells));
        let lines = lines.map(|line| line.iter().map(|cell| printable(cell).into_owned()).collect_vec()).collect_vec();
        let width =
            |column| lines.iter().filter_map(|line| line.get(column)).map(|cell: &String| cell.chars().count()).max();
        let widths = (0..=self.candidates.len()).filter_map(width).collect_vec();
        let padded =
            |(column, (cell, &width))| if column == 0 { format!("{cell:width$}") } else { format!("{cell:>width$}") };
        let table = lines.iter().map(|line| line.iter().zip(&widths).enumerate().map(padded).join("   ") + "\n");
        table.chain(self.notes.iter().chain(&left).map(|note| format!("\n{}\n", printable(note)))).collect()
    }

    pub fn markdown(&self, limit: usize) -> String {
        let ([figures, settings], left) = self.rows(limit);
        let names = self.candidates.iter().map(|one| code(&one.name)).join(" | ");
        let mut text = format!("| | {names} |\n|---|{}\n", "--:|".repeat(self.candidates.len()));
        for (rows, shown) in [(figures, str::to_owned as fn(&str) -> String), (settings, code)] {
            for row in rows {
                let cells = row.cells.iter().map(|cell| cell.as_deref().map_or("–".into(), shown)).join(" | ");
                text += &format!("| {} | {cells} |\n", row.title(&code(&row.subject)));
            }
        }
        // The refusals come first, and hold users' names.
        let refusals = self.candidates.iter().filter(|one| one.refused.is_some()).count();
        let notes = self.notes.iter().chain(&left).enumerate();
        text.extend(
            notes.map(|(index, note)| format!("\n{}\n", if index < refusals { code(note) } else { note.clone() })),
        );
        text
    }
}

impl Row {
    fn title(&self, subject: &str) -> String {
        [self.label, subject].iter().filter(|part| !part.is_empty()).join(", ")
    }
}
