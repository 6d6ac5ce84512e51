//! The report: one self-contained page, complete without its script, which only sorts and searches.

mod charts;

use std::fmt::Display;

use itertools::Itertools;

use super::float_groups;
use super::words::{self, bytes, counted, percent, printable, rounded};
use crate::evaluate::{Accuracy, Metric};
use crate::record::{Advice, NodeRecord, Record, TensorRecord};
use crate::scheme::Range;

/// Rows of the table that are laid out before the reader asks for more.
const FIRST_ROWS: usize = 100;
/// Entries in each list of the noisiest or largest layers.
const LISTED: usize = 8;

/// Users' text, fit for an element or a double-quoted attribute.
fn text(raw: &str) -> String {
    html_escape::encode_double_quoted_attribute(&printable(raw)).into_owned()
}

/// A note or a reason, with what it has between backticks set as code.
fn prose(raw: &str) -> String {
    let part = |(index, part)| if index % 2 == 0 { text(part) } else { format!("<code>{}</code>", text(part)) };
    if raw.matches('`').count().is_multiple_of(2) { raw.split('`').enumerate().map(part).collect() } else { text(raw) }
}

/// A name that, when pressed, is looked up in the table.
fn link(name: &str) -> String {
    format!(r##"<a class="name" href="#tensors" title="{0}">{0}</a>"##, text(name))
}

fn section(title: &str, lead: &str, body: &str) -> String {
    format!("<section>\n<h2>{title}</h2>\n<p class=\"lead\">{lead}</p>\n{body}</section>\n")
}

/// `title` is the name of the float network's file.
pub fn page(title: &str, record: &Record) -> String {
    let title = text(title);
    let chosen = ["target", "scheme", "effort"].into_iter().filter_map(|key| {
        let (_, value) = record.settings.iter().find(|(own, _)| own.strip_prefix("quantize.") == Some(key))?;
        Some(format!("<li>{key} <b>{}</b></li>", text(value.trim_matches('"'))))
    });
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title} · quantline report</title>
<style>
{style}</style>
<noscript><style>tr[hidden] {{ display: table-row }} #search, #count, #more {{ display: none }}</style></noscript>
</head>
<body>
<header><div><p class="brand">quantline report</p><h1>{title}</h1></div><ul class="chips">{chosen}</ul></header>
<main>
{summary}{errors}{advice}<div class="halves">{sizes}{floats}</div>
{tensors}{settings}</main>
<script>
{script}</script>
</body>
</html>
"#,
        style = include_str!("html/page.css"),
        script = include_str!("html/page.js"),
        chosen = chosen.format(""),
        summary = summary(record),
        errors = errors(record),
        advice = advice(record),
        sizes = sizes(record),
        floats = floats(record),
        tensors = tensors(record),
        settings = settings(record),
    )
}

fn summary(record: &Record) -> String {
    let card = |label: &str, figure: &str, detail: &str| {
        format!("<div class=\"card\"><dt>{label}</dt><dd><b>{figure}</b><span>{detail}</span></dd></div>\n")
    };
    let outputs = record.accuracy.as_ref().map_or_else(Vec::new, Accuracy::worst_first);
    let samples = words::measured_on(record.accuracy.as_ref());
    let mut cards = match outputs.first().and_then(|worst| worst.figure(Metric::Sqnr)) {
        Some(worst) => {
            let label = if outputs.len() > 1 { "SQNR of the worst output" } else { "SQNR against float" };
            card(label, &format!("{:.1} dB", worst.value), &format!("± {:.1}, {samples}", worst.uncertainty))
        }
        None => card("Accuracy", "Not measured", "there was nothing to compare"),
    };
    if let Some((output, share)) = outputs.iter().find_map(|output| Some((output, output.agreement?))) {
        let top1 = output.top1.map(|[float, own]| format!("top-1 {} → {}", percent(float), percent(own)));
        cards += &card("Agreement with float", &percent(share), &top1.unwrap_or("same top class".to_owned()));
    }
    if let Some(scores) = &record.scores {
        cards +=
            &card("Your metric", &rounded(scores.quantized, 4), &format!("float has {}", rounded(scores.float, 4)));
    }
    if let Some(files) = &record.files {
        let share = percent(files.bytes as f64 / files.float_bytes as f64);
        cards += &card("Size", &bytes(files.bytes), &format!("{share} of {}", bytes(files.float_bytes)));
    }
    if let Some(speed) = record.speeds.first() {
        cards +=
            &card("Estimated speed", &format!("{:.2}×", speed.speedup), &format!("of float, on {}", text(&speed.on)));
    }
    cards += &card("In integer kernels", &percent(record.integer_share), "of the weighted layers’ work");

    let each = outputs
        .iter()
        .map(|output| format!("<li><code>{}</code>: {}</li>\n", text(&output.name), words::figures(output)));
    let notes: String = each
        .chain(
            record
                .speeds
                .iter()
                .skip(1)
                .map(words::speed)
                .chain(record.notes.iter().cloned())
                .map(|note| format!("<li>{}</li>\n", prose(&note))),
        )
        .collect();
    format!("<dl class=\"cards\">\n{cards}</dl>\n<ul class=\"notes\">{notes}</ul>\n")
}

fn errors(record: &Record) -> String {
    let layers = record.nodes.iter().filter(|node| node.own_db.or(node.accumulated_db).is_some()).collect_vec();
    if layers.is_empty() {
        return section("Error by layer", "Not measured: the pipeline names no samples.", "");
    }
    let item = |node: &NodeRecord, detail: String, figure: String| {
        format!("<li>{}<span class=\"op\">{detail}</span><b>{figure}</b></li>\n", link(&node.name))
    };
    let shares = record.nodes.iter().filter_map(|node| Some((node, node.error_share?)));
    let by_share = shares.sorted_by(|a, b| b.1.total_cmp(&a.1)).take(LISTED).map(|(node, share)| {
        item(
            node,
            node.time_share.map_or_else(|| text(&node.op), |time| format!("{} of time", percent(time))),
            percent(share),
        )
    });
    // Without sensitivities, as at `fast` effort, a layer's own noise is the only guide.
    let own = layers.iter().filter_map(|node| Some((node, node.own_db?)));
    let by_noise = own
        .sorted_by(|a, b| a.1.total_cmp(&b.1))
        .take(LISTED)
        .map(|(node, db)| item(node, text(&node.op), format!("{db:.1} dB")));
    let (title, ranking) = match by_share.collect::<String>() {
        ranking if ranking.is_empty() => ("Noisiest layers", by_noise.collect()),
        ranking => ("Share of the outputs’ error", ranking),
    };
    let body = format!(
        "<div class=\"split\">{}<div><h3>{title}</h3><ol class=\"ranking\">\n{ranking}</ol></div></div>\n",
        charts::errors(&layers)
    );
    let lead = "Signal to noise in graph order; higher on the chart is noisier. \
        <span class=\"key own\">Own</span> is what a layer’s rounding adds, \
        <span class=\"key total\">accumulated</span> is its output against the float network’s.";
    section("Error by layer", lead, &body)
}

fn advice(record: &Record) -> String {
    let item = |advice: &Advice| {
        let time = advice.added_time.map(|share| format!(", {:+.1}% time", 100.0 * share)).unwrap_or_default();
        let size = if advice.added_bytes > 0 { format!(", +{}", bytes(advice.added_bytes)) } else { String::new() };
        let table = advice.table.lines().map(text).join("\n");
        format!("<li><b>{:+.1} dB</b>{time}{size}<pre>{table}</pre></li>\n", advice.gain_db)
    };
    if record.advice.is_empty() {
        return String::new();
    }
    let lead = "Overrides to paste into the pipeline file, each with its predicted effect.";
    section(
        "For more accuracy",
        lead,
        &format!("<ol class=\"advice\">\n{}</ol>\n", record.advice.iter().map(item).format("")),
    )
}

fn sizes(record: &Record) -> String {
    let layers = record.nodes.iter().filter(|node| node.float_bytes > 0);
    let layers = layers.sorted_by_key(|node| std::cmp::Reverse([node.bytes, node.float_bytes])).collect_vec();
    let largest = layers.iter().map(|node| node.float_bytes).max().unwrap_or(1) as f64;
    let item = |node: &&NodeRecord| {
        let [before, after] = [node.float_bytes, node.bytes].map(|size| 100.0 * size as f64 / largest);
        format!(
            "<li>{}<span class=\"meter\"><i style=\"width:{before:.1}%\"></i><i style=\"width:{after:.1}%\"></i></span>\
            <span class=\"op\">{} →</span><b>{}</b></li>\n",
            link(&node.name),
            bytes(node.float_bytes),
            bytes(node.bytes)
        )
    };
    let lead = "Constants as <span class=\"key before\">float</span> and <span class=\"key total\">quantized</span>, largest first.";
    section("Size by layer", lead, &folded("ranking sizes", &layers.iter().map(item).collect_vec(), "smaller layer"))
}

/// A list whose tail opens on request.
fn folded(class: &str, items: &[String], noun: &str) -> String {
    let list = |items: &[String]| format!("<ol class=\"{class}\">\n{}</ol>\n", items.concat());
    match items.split_at_checked(LISTED) {
        Some((first, rest)) if !rest.is_empty() => {
            format!(
                "{}<details><summary>{}</summary>{}</details>\n",
                list(first),
                counted(rest.len(), noun),
                list(rest)
            )
        }
        _ => list(items),
    }
}

fn floats(record: &Record) -> String {
    let groups = float_groups(record);
    let group = |(reason, nodes): &(&str, Vec<&NodeRecord>)| {
        let names = nodes.iter().map(|node| format!("<li><code>{}</code> {}</li>", text(&node.name), text(&node.op)));
        format!(
            "<li><details{}><summary>{} <span class=\"op\">{}</span></summary><ul>{}</ul></details></li>\n",
            if nodes.len() <= 3 { " open" } else { "" },
            prose(reason),
            counted(nodes.len(), "node"),
            names.format("")
        )
    };
    let mut body = folded("reasons", &groups.iter().map(group).collect_vec(), "more reason");
    if !record.raised.is_empty() {
        let pins = record.raised.iter().map(|raised| raised.pin.lines().map(text).join("\n"));
        body += &format!("<h3>Raised for accuracy, as overrides to paste</h3><pre>{}</pre>\n", pins.format("\n\n"));
    }
    let lead = match groups.iter().map(|(_, nodes)| nodes.len()).sum() {
        0 => "Nothing stays float.".to_owned(),
        count => format!("{count} of {}, by reason.", counted(record.nodes.len(), "node")),
    };
    section("What stays float", &lead, &body)
}

fn tensors(record: &Record) -> String {
    let columns = [("#", true), ("Tensor", false), ("Type", false), ("Values and range", true), ("Scale", true)];
    let columns =
        columns.into_iter().chain([("Offset", true), ("Own dB", true), ("Accum. dB", true), ("Reason", false)]);
    let heads = columns.map(|(title, numeric)| {
        format!("<th{}><button>{title}</button></th>", if numeric { " class=\"number\"" } else { "" })
    });
    format!(
        "<section id=\"tensors\">\n<div class=\"tools\"><div><h2>Tensors</h2>\
        <p class=\"lead\">Histograms have a logarithmic height; the shaded part is the chosen range.</p></div>\
        <output id=\"count\"></output>\
        <input id=\"search\" type=\"search\" placeholder=\"Search names, types, reasons\" aria-label=\"Search tensors\"></div>\n\
        <div class=\"scroll\"><table><thead><tr>{}</tr></thead>\n<tbody data-page=\"{FIRST_ROWS}\">\n{}</tbody></table></div>\n\
        <button id=\"more\" hidden>Show more</button></section>\n",
        heads.format(""),
        record.tensors.iter().enumerate().map(|(index, tensor)| row(index, tensor)).format("")
    )
}

fn row(index: usize, tensor: &TensorRecord) -> String {
    fn number(value: Option<impl Display>, shown: Option<String>) -> String {
        let cell = |(value, shown)| format!("<td class=\"number\" data-sort=\"{value}\">{shown}</td>");
        value.zip(shown).map_or("<td></td>".to_owned(), cell)
    }
    let span = |range: Range| [range.min, range.max].map(|end| rounded(end.into(), 3)).iter().dedup().join(" … ");
    let decibels = |db: Option<f64>| number(db.map(|db| db as f32), db.map(|db| format!("{db:.1}")));
    let histogram = tensor.histogram.as_ref().map(|bars| charts::histogram(bars, tensor.range)).unwrap_or_default();
    let width = tensor.range.map(|range| f64::from(range.max) - f64::from(range.min));
    let cells = [
        number(Some(index), Some((index + 1).to_string())),
        format!("<td><code>{}</code><small>{}</small></td>", text(&tensor.name), text(&tensor.node)),
        format!("<td>{}<small>{}</small></td>", tensor.storage, words::variant(&tensor.role)),
        number(
            width.map(|width| width as f32),
            tensor.range.map(|range| format!("{histogram}<small>{}</small>", span(range))),
        ),
        number(tensor.scale.map(|scale| scale.max), tensor.scale.map(span)),
        number(tensor.offset, tensor.offset.map(|offset| offset.to_string())),
        decibels(tensor.own_db),
        decibels(tensor.accumulated_db),
        format!("<td>{}</td>", prose(&tensor.reason)),
    ];
    format!("<tr{}>{}</tr>\n", if index < FIRST_ROWS { "" } else { " hidden" }, cells.concat())
}

fn settings(record: &Record) -> String {
    let inputs = record
        .files
        .iter()
        .flat_map(|files| &files.inputs)
        .map(|input| format!("# {}: BLAKE3 {}", words::variant(&input.role), input.hash));
    let settings = record.settings.iter().map(|(key, value)| text(&format!("{key} = {value}")));
    let lines = inputs.chain(settings).format("\n");
    format!("<section><details><summary>Inputs and settings</summary><pre>{lines}</pre></details></section>\n")
}
