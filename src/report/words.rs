//! Figures and users' text, as every summary writes them.

use std::borrow::Cow;

use crate::cost::Speed;
use crate::evaluate::{Accuracy, Figure, Metric, OutputAccuracy, SampleSource, Unit};
use crate::record::Scores;

/// Text in which whatever could move a cursor, end a line or turn the writing direction is spelled `\uXXXX`.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
    if !text.contains(acts) {
        return text.into();
    }
    text.chars().map(|c| if acts(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

/// A number to so many significant digits, without trailing zeros.
pub fn rounded(number: f64, digits: usize) -> String {
    shortest(format!("{number:.*e}", digits - 1).parse().unwrap_or(f32::NAN))
}

/// The fewest digits that read back as the same number.
pub fn shortest(number: f32) -> String {
    match number.abs() {
        0.0 => "0".to_owned(),
        1e-3..1e7 => number.to_string(),
        _ => format!("{number:e}"),
    }
}

pub fn bytes(count: u64) -> String {
    let (unit, size) = match count {
        ..1000 => return format!("{count} B"),
        1000..999_500 => ("kB", 1e3),
        999_500..999_500_000 => ("MB", 1e6),
        _ => ("GB", 1e9),
    };
    format!("{} {unit}", rounded(count as f64 / size, 3))
}

/// A share of 0 to 1. Only the whole is 100%.
pub fn percent(share: f64) -> String {
    let tenths = (share * 1000.0).round();
    format!("{}%", if share < 1.0 - 1e-9 { tenths.min(999.0) } else { tenths } / 10.0)
}

/// The word that a variant without fields is serialized as.
pub fn variant(value: &impl serde::Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|word| word.as_str().map(str::to_owned)).unwrap_or_default()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Which samples the accuracy figures are of.
pub fn measured_on(accuracy: Option<&Accuracy>) -> String {
    let Some(accuracy) = accuracy else { return "not measured".to_owned() };
    let samples = |noun| counted(accuracy.samples, noun);
    match accuracy.source {
        _ if !accuracy.held_out => format!("on {}, not held out", samples("evaluation sample")),
        SampleSource::Evaluation => format!("on {}", samples("held-out sample")),
        SampleSource::Calibration => format!("on {} held out of calibration", samples("sample")),
        SampleSource::CrossValidation => format!("by cross-validation on {}", samples("sample")),
    }
}

/// A figure's value, with one standard error where that shows.
pub fn with_uncertainty(&Figure { metric, value, uncertainty }: &Figure) -> String {
    match metric.unit() {
        Unit::Decibels => format!("{value:.1} dB ± {uncertainty:.1}"),
        Unit::Share if uncertainty > 0.0 => format!("{} ± {:.1}", percent(value), 100.0 * uncertainty),
        Unit::Share => percent(value),
        Unit::Similarity => metric.show(value),
        _ => format!("{} ± {}", metric.show(value), rounded(uncertainty, 2)),
    }
}

/// The kind of one output and its figures.
pub fn figures(output: &OutputAccuracy) -> String {
    let float = |metric| output.figure(metric).map(|float| float.metric.show(float.value)).unwrap_or_default();
    let figure = |figure: &Figure| match (figure.metric, figure.metric.describe().1) {
        (Metric::FloatTop1 | Metric::FloatPerplexity | Metric::Top1Drop, _) => None,
        (Metric::Cosine, _) if output.kind != crate::settings::OutputKind::Embedding => None,
        (Metric::Top1, name) => Some(format!("{name} {} → {}", float(Metric::FloatTop1), with_uncertainty(figure))),
        (Metric::Perplexity, name) => {
            Some(format!("{name} {} → {}", float(Metric::FloatPerplexity), with_uncertainty(figure)))
        }
        (_, name) => Some(format!("{name} {}", with_uncertainty(figure))),
    };
    let lost = (output.lost_channels > 0).then(|| format!("{} lost", counted(output.lost_channels, "channel")));
    format!("{} ({})", output.figures.iter().filter_map(figure).chain(lost).collect::<Vec<_>>().join(", "), output.kind)
}

pub fn speed(speed: &Speed) -> String {
    format!("{:.2}× float on {} (estimated)", speed.speedup, speed.on)
}

pub fn scores(&Scores { float, quantized, samples }: &Scores) -> String {
    format!("{} → {} on {}", rounded(float, 4), rounded(quantized, 4), counted(samples, "evaluation sample"))
}

/// A Markdown code span for a table cell, which shows any text as it is and starts no link, mention or tag.
pub fn code(text: &str) -> String {
    if text.trim().is_empty() {
        return String::new();
    }
    // A backslash before a bar would, in some renderers, undo the bar's own escape.
    let text = printable(text).replace(r"\|", r"\u005c|").replace('|', r"\|");
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or_default() + 1);
    let gap = if fence.len() > 1 { " " } else { "" };
    format!("{fence}{gap}{text}{gap}{fence}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short() {
        assert_eq!([6.1249, -0.0, 0.000_012_345, 12345.0].map(|x| rounded(x, 3)), ["6.12", "0", "1.23e-5", "12300"]);
        assert_eq!([999, 999_499, 999_500, 2_500_000_000].map(bytes), ["999 B", "999 kB", "1 MB", "2.5 GB"]);
        assert_eq!([0.0, 0.2504, 0.99999, 1.0, 1.2].map(percent), ["0%", "25%", "99.9%", "100%", "120%"]);
    }

    #[test]
    fn names_cannot_leave_their_code_span_or_cell() {
        assert_eq!(code("<img> @all"), "`<img> @all`");
        assert_eq!(code("a`` | b\n"), r"``` a`` \| b\u000a ```");
        assert_eq!(code(r"a\|b"), r"`a\u005c\|b`");
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u001b[2J\u000a\u009b\u202e");
    }
}
