//! What `run`, `check` and `plan` say about a pipeline.

use std::path::Path;

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use serde_json::{Value, json};

use super::terminal::{QUIET, STRONG, shown, table};
use crate::config::Pipeline;
use crate::pipeline::{Outcome, Verdict};
use crate::record::{NodeRecord, Record};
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
        first.extend(Some(items.count()).filter(|&left| left > 0).map(|left| format!("and {left} more (see `--all`)")));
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

pub fn outcome(file: &Path, pipeline: &Pipeline, outcome: &Outcome, limit: usize) -> String {
    let export = &pipeline.export;
    let mut sheet = Sheet { text: String::new(), limit };
    match &outcome.verdict {
        Verdict::Matches => return heading(file, GOOD, "the snapshot matches"),
        Verdict::Unrecorded(_) => return heading(file, BAD, "no snapshot to compare with"),
        Verdict::Differs(diff) => {
            let advice = format!("\n  If this is meant, `quantline run` updates {}\n", shown(&export.snapshot));
            return heading(file, BAD, "the snapshot would change") + &diff.text(limit) + &advice;
        }
        Verdict::Refused(_) => sheet.text = heading(file, BAD, "not accurate enough, so nothing was written"),
        Verdict::Written { network_changed, snapshot_changed } => {
            sheet.text = heading(file, GOOD, "done");
            let fate =
                |path: &Path, changed| format!("{}{}", path.display(), if changed { "" } else { " (unchanged)" });
            sheet.add("network", [fate(&export.path, *network_changed)]);
            sheet.add("snapshot", [fate(&export.snapshot, *snapshot_changed)]);
            sheet.add("report", export.report.iter().map(|path| path.display().to_string()));
        }
    }
    let ([before, after], record) = (outcome.account.size, &outcome.account.record);
    sheet.add("size", [format!("{} → {} ({})", bytes(before), bytes(after), percent(after as f64 / before as f64))]);
    let outputs = record.accuracy.iter().flat_map(|accuracy| &accuracy.outputs);
    let figures = sheet.few(outputs.map(|output| format!("{}: {}", output.name, words::figures(output))));
    sheet.add("accuracy", figures.into_iter().chain([words::measured_on(record.accuracy.as_ref())]));
    sheet.add("integer", [integer_share(record)]);
    sheet.add_floats(record);
    // A refusal's own message names the nodes at fault.
    if record.shortfall.is_none() && !record.raised.is_empty() {
        sheet
            .add("raised", sheet.few(record.raised.iter().map(|raised| format!("{}: {}", raised.node, raised.reason))));
        let pins = sheet.few(record.raised.iter().map(|raised| raised.pin.clone()));
        sheet.add("to pin", ["add to the pipeline file:".to_owned()]);
        sheet.add("", pins.iter().flat_map(|pin| pin.lines()).map(str::to_owned));
    }
    sheet.add("notes", sheet.few(record.notes.iter().cloned()));
    let stages = outcome.times.iter().map(|(stage, time)| format!("{stage} {:.2}", time.as_secs_f64())).join(", ");
    let total: f64 = outcome.times.iter().map(|(_, time)| time.as_secs_f64()).sum();
    sheet.add("time", [format!("{total:.2} s{} ({stages})", if outcome.cached { " from the cache" } else { "" })]);
    sheet.text
}

fn integer_share(record: &Record) -> String {
    format!("{} of the weighted layers' work", percent(record.integer_share))
}

fn tally<'a>(kinds: impl Iterator<Item = &'a str>) -> String {
    grouped(kinds, |kind| *kind).iter().map(|(kind, all)| format!("{} {kind}", all.len())).join(", ")
}

pub fn plan(file: &Path, record: &Record, limit: usize) -> String {
    let mut sheet =
        Sheet { text: heading(file, STRONG, &format!("a plan for {}", counted(record.nodes.len(), "node"))), limit };
    let shaping = record.settings.iter().filter(|(key, _)| !key.starts_with("optimize."));
    sheet.add("settings", shaping.map(|(key, value)| format!("{key} = {value}")));
    sheet.add(
        "optimize",
        record.rewrites.iter().map(|rewrite| match rewrite.nodes.len() {
            0 => rewrite.pass.clone(),
            count => format!("{}: {}", rewrite.pass, counted(count, "node")),
        }),
    );
    let computes = grouped(&record.nodes, |node| node.compute.as_str());
    let ops = |nodes: &[&NodeRecord]| tally(nodes.iter().map(|node| node.op.as_str()));
    sheet.add("nodes", computes.iter().map(|(compute, nodes)| format!("{compute}: {}", ops(nodes))));
    let roles =
        record.tensors.iter().map(|tensor| (words::variant(&tensor.role), tensor.storage.as_str())).collect_vec();
    let stored = |tensors: &[&(String, &str)]| tally(tensors.iter().map(|(_, storage)| *storage));
    sheet.add(
        "tensors",
        grouped(&roles, |(role, _)| role.as_str()).iter().map(|(role, all)| format!("{role}: {}", stored(all))),
    );
    sheet.add("integer", [integer_share(record)]);
    sheet.add_floats(record);
    sheet.add("notes", sheet.few(record.notes.iter().cloned()));
    let nodes = record.nodes.iter().map(|node| [&node.name, &node.op, &node.compute, &node.reason].map(String::clone));
    sheet.text + "\n" + &table(nodes)
}

pub fn plan_json(record: &Record) -> Value {
    let node = |node: &NodeRecord| {
        let NodeRecord { name, op, compute, reason, stays_float, .. } = node;
        json!({ "name": name, "op": op, "compute": compute, "reason": reason, "stays_float": stays_float })
    };
    let tensors = record.tensors.iter().map(|tensor| {
        json!({ "name": tensor.name, "role": tensor.role, "storage": tensor.storage, "reason": tensor.reason })
    });
    json!({
        "settings": record.settings.iter().cloned().collect::<Value>(),
        "rewrites": record.rewrites,
        "nodes": record.nodes.iter().map(node).collect::<Value>(),
        "tensors": tensors.collect::<Value>(),
        "integer_share": record.integer_share,
        "notes": record.notes,
    })
}
