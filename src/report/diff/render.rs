//! A difference as coloured text and as Markdown.

use anstyle::{AnsiColor, Style};

use super::{Change, Diff, Figure, Unit};
use crate::report::snapshot::Section;
use crate::report::words::{self, code, counted, printable};

const OLD: Style = AnsiColor::Red.on_default();
const NEW: Style = AnsiColor::Green.on_default();
const QUIET: Style = Style::new().dimmed();

impl Diff {
    /// Indented lines, with at most `limit` changes of each kind.
    pub fn text(&self, limit: usize) -> String {
        let mut text = String::new();
        let figures = self.shown_figures(limit);
        let width = figures.iter().map(|figure| printable(&figure.name).chars().count()).max().unwrap_or_default();
        for figure in figures {
            let (name, [before, after, change]) = (printable(&figure.name), figure.columns());
            let style = match figure.is_better() {
                _ if !figure.changed => QUIET,
                Some(true) => NEW.bold(),
                _ => OLD.bold(),
            };
            text += &match before == after {
                true => format!("  {name:width$}  {after}\n"),
                false => format!("  {name:width$}  {before} → {after}  {style}{change}{style:#}\n"),
            };
        }
        for (_, changes) in self.groups() {
            text += "\n";
            text.extend(changes.iter().take(limit).map(|change| change.text()));
            if changes.len() > limit {
                text += &format!("  {QUIET}and {}; `--all` shows them{QUIET:#}\n", more(&changes, limit));
            }
        }
        text
    }

    pub fn markdown(&self, limit: usize) -> String {
        let mut text = "| | Before | After | Change |\n|---|--:|--:|--:|\n".to_owned();
        for figure in self.shown_figures(limit) {
            let [before, after, change] = figure.columns();
            let joint = if figure.unit == Unit::Times { " on " } else { " of " };
            let name = figure.name.split_once(joint).map(|(label, subject)| format!("{label}{joint}{}", code(subject)));
            let change = if figure.changed && !change.is_empty() { format!("**{change}**") } else { change };
            text += &format!("| {} | {before} | {after} | {change} |\n", name.as_ref().unwrap_or(&figure.name));
        }
        if self.changes.is_empty() {
            text += "\nThe snapshots match.\n";
        }
        for (title, changes) in self.groups() {
            text += &format!("\n**{title}**\n\n| | Name | Before | After |\n|---|---|---|---|\n");
            for change in changes.iter().take(limit) {
                let [before, after] =
                    [&change.before, &change.after].map(|side| side.as_deref().map_or("–".into(), code));
                text += &format!("| {} | {} | {before} | {after} |\n", change.kind(), code(&change.name));
            }
            if changes.len() > limit {
                text += &format!("\nAnd {}.\n", more(&changes, limit));
            }
        }
        text
    }

    /// Size and integer share come last and are always shown.
    fn shown_figures(&self, limit: usize) -> Vec<&Figure> {
        let is_shown = |&(index, _): &(usize, _)| index < limit || index + 2 >= self.figures.len();
        self.figures.iter().enumerate().filter(is_shown).map(|(_, figure)| figure).collect()
    }

    fn groups(&self) -> impl Iterator<Item = (&str, Vec<&Change>)> {
        // The figures already tell of the summary's changes, unless none of them moved.
        let told = self.figures.iter().any(|figure| figure.changed);
        let untold = self.changes.iter().filter(|change| !(told && change.section == Section::Summary));
        let (layers, whole): (Vec<_>, Vec<_>) = untold.partition(|change| change.is_layer());
        [("What changed", whole), ("Layers that changed most", layers)].into_iter().filter(|(_, all)| !all.is_empty())
    }
}

fn more(changes: &[&Change], limit: usize) -> String {
    counted(changes.len() - limit, "more change")
}

impl Figure {
    fn is_better(&self) -> Option<bool> {
        Some((self.after? > self.before?) != (self.unit == Unit::Bytes))
    }

    /// Before, after and the change.
    fn columns(&self) -> [String; 3] {
        let show = |value: Option<f64>| match (value, self.unit) {
            (None, _) => "not measured".to_owned(),
            (Some(db), Unit::Decibels) => format!("{db:.1} dB"),
            (Some(score), Unit::Plain) => words::rounded(score, 4),
            (Some(times), Unit::Times) => format!("{times:.2}×"),
            (Some(share), Unit::Share) => words::percent(share),
            (Some(bytes), Unit::Bytes) => words::bytes(bytes as u64),
        };
        let [before, after] = [self.before, self.after].map(show);
        let change = self.before.zip(self.after).filter(|_| before != after).map(|(a, b)| match self.unit {
            Unit::Decibels => format!("{:+.1} dB", b - a),
            Unit::Plain => format!("{}{}", if b > a { "+" } else { "" }, words::rounded(b - a, 2)),
            Unit::Share => format!("{:+.1} points", (b - a) * 100.0),
            Unit::Bytes | Unit::Times => format!("{:+.1}%", (b / a - 1.0) * 100.0),
        });
        [before, after, change.unwrap_or_default()]
    }
}

impl Change {
    fn kind(&self) -> &str {
        match self.section {
            Section::Inputs => "input",
            Section::Settings => "setting",
            Section::Summary => "summary",
            Section::Notes => "note",
            Section::Raised => "raised",
            Section::Optimize => "rewrite",
            Section::Refine => "range",
            Section::Nodes => "node",
            Section::Tensors => "tensor",
            Section::Export => "export",
        }
    }

    fn text(&self) -> String {
        let side = |text: &'_ str| if text.is_empty() { "nothing".to_owned() } else { text.to_owned() };
        let (sign, parts) = match (&self.before, &self.after) {
            (Some(a), Some(b)) => ("~".to_owned(), format!("{OLD}{}{OLD:#} → {NEW}{}{NEW:#}", side(a), side(b))),
            (Some(gone), None) => (format!("{OLD}-{OLD:#}"), format!("{OLD}{gone}{OLD:#}")),
            (None, new) => (format!("{NEW}+{NEW:#}"), format!("{NEW}{}{NEW:#}", new.as_deref().unwrap_or_default())),
        };
        let name = if self.name.is_empty() { String::new() } else { format!("{}  ", printable(&self.name)) };
        format!("  {sign} {QUIET}{:7}{QUIET:#} {name}{parts}\n", self.kind())
    }
}
