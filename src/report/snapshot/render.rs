//! Writes a record as a snapshot's text.

use std::collections::HashSet;

use itertools::Itertools;

use super::{HEADER, Section, VERSION};
use crate::evaluate::{Figure, OutputAccuracy, Unit};
use crate::record::{RangeOrigin, RangeRecord, Record, Role, TensorRecord};
use crate::report::words;
use crate::report::words::{printable, rounded, shortest};
use crate::scheme::Range;

/// Puts lines, which are in the order of their sections, under the header and the headings.
pub(super) fn document<'a>(lines: impl Iterator<Item = (Section, &'a str)>) -> String {
    let mut text = format!("{HEADER}{VERSION}\n");
    text += "# Written by `quantline run`. A figure after `~` is measured, and compares within a tolerance.\n";
    let mut lines = lines.peekable();
    for (section, heading) in Section::HEADINGS {
        let mut own = lines.peeking_take_while(|(owner, _)| *owner == section).peekable();
        if own.peek().is_some() || !matches!(section, Section::Notes | Section::Raised) {
            text.extend(["\n", heading, "\n"]);
            text.extend(own.flat_map(|(_, line)| [line, "\n"]));
        }
    }
    text
}

pub(super) fn lines(record: &Record) -> String {
    // No override changes these names, so none shifts the columns of every line.
    let names = record.ranges.iter().map(|range| &range.tensor).chain(record.nodes.iter().map(|node| &node.name));
    let name_width = names.map(|name| word(name).chars().count()).max().unwrap_or_default().clamp(16, 56);
    let named = |name: &str| (word(name), name_width);
    let mut lines = Vec::new();

    for input in record.files.iter().flat_map(|files| &files.inputs) {
        let samples = input.samples.map(|count| format!("samples={count}")).unwrap_or_default();
        let cells = [(words::variant(&input.role), 12), (format!("blake3={}", input.hash), 0), (samples, 0)];
        lines.push((Section::Inputs, row(cells, "")));
    }
    for (key, value) in &record.settings {
        lines.push((Section::Settings, printable(&format!("{key} = {value}")).into_owned()));
    }
    lines.extend(summary(record).into_iter().map(|line| (Section::Summary, line)));
    let notes = record.notes.iter().filter(|note| !note.trim().is_empty());
    lines.extend(notes.map(|note| (Section::Notes, format!("- {}", printable(note)))));
    for raised in &record.raised {
        let pin = raised.pin.lines().map(|line| format!("\n    {}", printable(line))).join("");
        lines.push((Section::Raised, row([(word(&raised.node), 0)], &raised.reason) + &pin));
    }
    for rewrite in &record.rewrites {
        let whole = rewrite.nodes.is_empty().then_some("(network)");
        let nodes = rewrite.nodes.iter().map(String::as_str).chain(whole);
        lines.extend(nodes.map(|node| (Section::Optimize, row([named(node), (word(&rewrite.pass), 0)], ""))));
    }
    for range in &record.ranges {
        let cells = [named(&range.tensor), (span("range", range.range, is_fixed(range)), 22)];
        lines.push((Section::Refine, row(cells, &range.origin.to_string())));
    }
    for node in &record.nodes {
        let (own, total) = (decibels("own", node.own_db), decibels("total", node.accumulated_db));
        let cells = [named(&node.name), (word(&node.op), 18), (node.compute.to_string(), 9), own, total];
        lines.push((Section::Nodes, row(cells, &node.reason)));
    }
    let fixed = fixed_ranges(record);
    for tensor in &record.tensors {
        let cells = [named(&tensor.name)].into_iter().chain(tensor_cells(tensor, &fixed));
        lines.push((Section::Tensors, row(cells, &tensor.reason)));
    }
    if let Some(files) = &record.files {
        lines.push((Section::Export, format!("format   {}", words::variant(&files.format))));
        lines.push((Section::Export, format!("network  blake3={}", files.hash)));
    }
    document(lines.iter().map(|(section, line)| (*section, line.as_str())))
}

fn summary(record: &Record) -> Vec<String> {
    let size =
        record.files.iter().map(|files| format!("size      float-bytes={}  bytes~{}", files.float_bytes, files.bytes));
    let float_nodes = record.nodes.iter().filter(|node| node.stays_float).count();
    let mut lines =
        size.chain([format!("integer   share~{:.3}  float-nodes={float_nodes}", record.integer_share)]).collect_vec();
    lines.extend(
        record
            .speeds
            .iter()
            .map(|speed| format!("speed     {}  times-float~{:.2}  # estimated", word(&speed.on), speed.speedup)),
    );
    lines.extend(record.padding_mask.iter().map(|mask| format!("padding   {}", word(mask))));
    lines.extend(record.scores.iter().map(|scores| {
        let [float, quantized] = [scores.float, scores.quantized].map(|score| rounded(score, 6));
        format!("metric    samples={}  float~{float}  quantized~{quantized}", scores.samples)
    }));
    let Some(accuracy) = &record.accuracy else {
        lines.push("accuracy  not-measured".to_owned());
        return lines;
    };
    let held_out = if accuracy.held_out { "held-out" } else { "not-held-out" };
    lines.push(format!("accuracy  {held_out}  source={}", words::variant(&accuracy.source)));
    lines.extend(accuracy.outputs.iter().map(output_line));
    lines
}

fn output_line(output: &OutputAccuracy) -> String {
    let cell = |&Figure { metric, value, uncertainty }: &Figure| match metric.describe() {
        (key, _, Unit::Decibels) => format!("{key}~{value:.1}dB±{uncertainty:.1}"),
        (key, _, Unit::Similarity) => format!("{key}~{value:.5}"),
        (key, _, Unit::Divergence | Unit::Perplexity) => {
            format!("{key}~{}±{}", rounded(value, 4), rounded(uncertainty, 2))
        }
        (key, _, Unit::Share | Unit::LostShare) => format!("{key}~{value:.4}±{uncertainty:.4}"),
    };
    let OutputAccuracy { name, kind, samples, lost_channels, .. } = output;
    let (figures, remark) =
        (output.figures.iter().map(cell).join("  "), if output.inferred { "  # kind inferred" } else { "" });
    format!(
        "output    {}  kind={kind}  samples={samples}  {figures}  lost-channels~{lost_channels}{remark}",
        word(name)
    )
}

/// Whether a range was set rather than measured.
fn is_fixed(range: &RangeRecord) -> bool {
    range.origin != RangeOrigin::Measured
}

/// By value, which also finds the tensors that share a scale with one whose range was set.
fn fixed_ranges(record: &Record) -> HashSet<[u32; 2]> {
    record.ranges.iter().filter(|range| is_fixed(range)).map(|range| coded_span(range.range)).collect()
}

fn coded_span(range: Range) -> [u32; 2] {
    [range.min.min(0.0), range.max.max(0.0)].map(|end| end.abs().to_bits())
}

fn tensor_cells(tensor: &TensorRecord, fixed: &HashSet<[u32; 2]>) -> [(String, usize); 7] {
    // A bias takes its scale from its layer, and what correction adds to it is mostly noise.
    let range = tensor.range.filter(|_| tensor.role != Role::Bias);
    let exact = tensor.role == Role::Activation && range.is_some_and(|range| fixed.contains(&coded_span(range)));
    let scale = tensor.scale.map(|scale| match scale.min == scale.max {
        true => format!("scale{}{}", sign(exact), figure(scale.min, exact)),
        false => span("scale", scale, exact),
    });
    [
        (words::variant(&tensor.role), 10),
        (tensor.storage.to_string(), 12),
        (range.map(|range| span("range", range, exact)).unwrap_or_default(), 19),
        (scale.unwrap_or_default(), 22),
        (tensor.offset.map(|offset| format!("offset{}{offset}", sign(exact))).unwrap_or_default(), 10),
        decibels("own", tensor.own_db),
        decibels("total", tensor.accumulated_db),
    ]
}

fn sign(exact: bool) -> char {
    if exact { '=' } else { '~' }
}

fn figure(number: f32, exact: bool) -> String {
    if exact { shortest(number) } else { rounded(number.into(), 3) }
}

fn span(key: &str, range: Range, exact: bool) -> String {
    format!("{key}{}{}..{}", sign(exact), figure(range.min, exact), figure(range.max, exact))
}

fn decibels(key: &str, db: Option<f64>) -> (String, usize) {
    (db.map(|db| format!("{key}~{}dB", db.round() as i64)).unwrap_or_default(), key.len() + 5)
}

/// Pads each cell to its width. After one that is too long, the next ones regain their columns where they can.
fn row(cells: impl IntoIterator<Item = (String, usize)>, remark: &str) -> String {
    let (mut text, mut column) = (String::new(), 0);
    for (cell, width) in cells {
        column += width + 2;
        text += &cell;
        let gap = column.saturating_sub(text.chars().count()).max(if cell.is_empty() { 0 } else { 2 });
        text.extend(std::iter::repeat_n(' ', gap));
    }
    if remark.trim().is_empty() { text.trim_end().to_owned() } else { format!("{text}# {}", printable(remark)) }
}

/// A name as one word: bare where that cannot be misread, otherwise a JSON string.
fn word(name: &str) -> String {
    let misread = |c: char| c.is_whitespace() || "\"=~".contains(c);
    if name.is_empty()
        || name.starts_with(['#', '[', '<', '>', '|'])
        || name.contains(misread)
        || printable(name) != name
    {
        return printable(&serde_json::Value::from(name).to_string()).into_owned();
    }
    name.to_owned()
}
