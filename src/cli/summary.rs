//! What `run`, `build`, `check` and `plan` say about a pipeline.

use std::path::Path;

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use serde_json::{Value, json};

use super::terminal::{QUIET, STRONG, shown, table};
use crate::config::Pipeline;
use crate::evaluate::Accuracy;
use crate::pipeline::{Outcome, Verdict};
use crate::record::{Files, NodeRecord, Record};
use crate::report::words::{self, bytes, counted, percent, printable};
use crate::report::{float_groups, grouped};

const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();

fn heading(file: &Path, style: Style, verdict: &str) -> String {
    format!("{STRONG}{}{STRONG:#}: {style}{verdict}{style:#}\n", shown(file))
}

pub fn failure(file: &Path) -> String {
    heading(file, BAD, "could not run")
}

/// Lines under labels. The lines may hold users' text.
struct Sheet {
    text: String,
    limit: usize,
    reader: Reader,
}

/// Who gets a summary.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Command,
    /// It has no `--all`, and may have no pipeline file to paste into.
    Python,
}

impl Sheet {
    fn add(&mut self, label: &str, lines: impl IntoIterator<Item = String>) {
        for (index, line) in lines.into_iter().enumerate() {
            self.text += &format!("  {QUIET}{:9}{QUIET:#} {}\n", if index == 0 { label } else { "" }, printable(&line));
        }
    }

    /// The first few items, and how many are left.
    fn few(&self, items: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut items = items.into_iter();
        let mut first = items.by_ref().take(self.limit).collect_vec();
        let place = if self.reader == Reader::Command { "--all" } else { "summary" };
        first.extend(
            Some(items.count()).filter(|&left| left > 0).map(|left| format!("and {left} more (see `{place}`)")),
        );
        first
    }

    fn add_floats(&mut self, record: &Record) {
        let names_each = if self.limit == usize::MAX { usize::MAX } else { 2 };
        let groups = self.few(float_groups(record).iter().map(|(reason, nodes)| {
            let names = nodes.iter().take(names_each).map(|node| &node.name).join(", ");
            let others = if nodes.len() > names_each {
                format!(" and {} more", nodes.len() - names_each)
            } else {
                String::new()
            };
            format!("{names}{others}: {reason}")
        }));
        self.add("float", if groups.is_empty() { vec!["nothing stays float".to_owned()] } else { groups });
    }
}

pub fn outcome(file: &Path, pipeline: &Pipeline, outcome: &Outcome, limit: usize, reader: Reader) -> String {
    let export = &pipeline.export;
    let mut sheet = Sheet { text: String::new(), limit, reader };
    let fate =
        |path: &Path, changed: &bool| [format!("{}{}", path.display(), if *changed { "" } else { " (unchanged)" })];
    match &outcome.verdict {
        Verdict::Matches => return heading(file, GOOD, "the snapshot matches"),
        Verdict::Unrecorded(_) => return heading(file, BAD, "no snapshot and recipe to compare with"),
        Verdict::Inconsistent(_) => return heading(file, BAD, "the files do not belong together"),
        Verdict::Differs(diff, _) => {
            let advice = format!("\n  If this is meant, `quantline run` updates {}\n", shown(&export.snapshot));
            return heading(file, BAD, "the snapshot would change") + &diff.text(limit) + &advice;
        }
        Verdict::Refused(_) => sheet.text = heading(file, BAD, "refused, so nothing was written"),
        Verdict::Measured => sheet.text = heading(file, GOOD, "quantized"),
        Verdict::Built { network_changed } => {
            sheet.text = heading(file, GOOD, "built from its recipe");
            sheet.add("network", fate(&export.path, network_changed));
        }
        Verdict::Written { network_changed, recipe_changed, snapshot_changed } => {
            sheet.text = heading(file, GOOD, "done");
            sheet.add("network", fate(&export.path, network_changed));
            sheet.add("recipe", fate(&export.recipe, recipe_changed));
            sheet.add("snapshot", fate(&export.snapshot, snapshot_changed));
            sheet.add("report", export.report.iter().map(|path| path.display().to_string()));
        }
    }
    if let Some(record) = &outcome.record {
        let size = |files: &Files| {
            format!(
                "{} → {} ({})",
                bytes(files.float_bytes),
                bytes(files.bytes),
                percent(files.bytes as f64 / files.float_bytes as f64)
            )
        };
        sheet.add("size", record.files.iter().map(size));
        if !matches!(outcome.verdict, Verdict::Built { .. }) {
            add_findings(&mut sheet, record);
        }
    }
    let stages = outcome.times.iter().map(|(stage, time)| format!("{stage} {:.2}", time.as_secs_f64())).join(", ");
    let total: f64 = outcome.times.iter().map(|(_, time)| time.as_secs_f64()).sum();
    sheet.add("time", [format!("{total:.2} s{} ({stages})", if outcome.cached { " from the cache" } else { "" })]);
    sheet.text
}

fn add_findings(sheet: &mut Sheet, record: &Record) {
    let outputs = record.accuracy.iter().flat_map(Accuracy::worst_first);
    let figures = sheet.few(outputs.map(|output| format!("{}: {}", output.name, words::figures(output))));
    let padding = record.padding_mask.iter().map(|mask| format!("without the padding that `{mask}` marks"));
    sheet.add("metric", record.scores.iter().map(words::scores));
    sheet.add("accuracy", figures.into_iter().chain([words::measured_on(record.accuracy.as_ref())]).chain(padding));
    sheet.add("speed", record.speeds.iter().map(words::speed));
    sheet.add("integer", [integer_share(record)]);
    sheet.add_floats(record);
    // A refusal's own message names the nodes at fault.
    if record.shortfall.is_none() && !record.raised.is_empty() {
        let reasons = grouped(&record.raised, |raised| raised.reason.as_str());
        sheet
            .add("raised", reasons.iter().map(|(reason, nodes)| format!("{}; {reason}", counted(nodes.len(), "node"))));
        if sheet.reader == Reader::Command {
            let pins = sheet.few(record.raised.iter().map(|raised| raised.pin.clone()));
            sheet.add("to pin", ["add to the pipeline file:".to_owned()]);
            sheet.add("", pins.iter().flat_map(|pin| pin.lines()).map(str::to_owned));
        }
    }
    sheet.add("notes", sheet.few(record.notes.iter().cloned()));
}

fn integer_share(record: &Record) -> String {
    format!("{} of the weighted layers' work", percent(record.integer_share))
}

fn tally(kinds: impl Iterator<Item = String>) -> String {
    grouped(&kinds.collect_vec(), |kind| kind.as_str())
        .iter()
        .map(|(kind, all)| format!("{} {kind}", all.len()))
        .join(", ")
}

pub fn plan(file: &Path, record: &Record, limit: usize) -> String {
    let mut sheet = Sheet {
        text: heading(file, STRONG, &format!("a plan for {}", counted(record.nodes.len(), "node"))),
        limit,
        reader: Reader::Command,
    };
    let shaping = record.settings.iter().filter(|(key, _)| !key.starts_with("optimize."));
    sheet.add("settings", shaping.map(|(key, value)| format!("{key} = {value}")));
    sheet.add(
        "optimize",
        record.rewrites.iter().map(|rewrite| match rewrite.nodes.len() {
            0 => rewrite.pass.clone(),
            count => format!("{}: {}", rewrite.pass, counted(count, "node")),
        }),
    );
    let nodes = record.nodes.iter().map(|node| (node.compute.to_string(), node.op.clone())).collect_vec();
    let computes = grouped(&nodes, |(compute, _)| compute.as_str());
    let ops = |nodes: &[&(String, String)]| tally(nodes.iter().map(|(_, op)| op.clone()));
    sheet.add("nodes", computes.iter().map(|(compute, nodes)| format!("{compute}: {}", ops(nodes))));
    let roles =
        record.tensors.iter().map(|tensor| (words::variant(&tensor.role), tensor.storage.to_string())).collect_vec();
    let stored = |tensors: &[&(String, String)]| tally(tensors.iter().map(|(_, storage)| storage.clone()));
    sheet.add(
        "tensors",
        grouped(&roles, |(role, _)| role.as_str()).iter().map(|(role, all)| format!("{role}: {}", stored(all))),
    );
    sheet.add("speed", record.speeds.iter().map(words::speed));
    sheet.add("integer", [integer_share(record)]);
    sheet.add_floats(record);
    sheet.add("notes", sheet.few(record.notes.iter().cloned()));
    let nodes = record
        .nodes
        .iter()
        .map(|node| [&node.name, &node.op, &node.compute.to_string(), &node.reason].map(String::clone));
    sheet.text + "\n" + &table(nodes)
}

pub fn plan_json(record: &Record) -> Value {
    let node = |node: &NodeRecord| {
        let NodeRecord { name, op, compute, reason, stays_float, .. } = node;
        json!({ "name": name, "op": op, "compute": compute.to_string(), "reason": reason, "stays_float": stays_float })
    };
    let tensors = record.tensors.iter().map(|tensor| {
        json!({ "name": tensor.name, "role": tensor.role, "storage": tensor.storage.to_string(), "reason": tensor.reason })
    });
    json!({
        "settings": record.settings.iter().cloned().collect::<Value>(),
        "rewrites": record.rewrites,
        "nodes": record.nodes.iter().map(node).collect::<Value>(),
        "tensors": tensors.collect::<Value>(),
        "integer_share": record.integer_share,
        "speed": record.speeds,
        "notes": record.notes,
    })
}
