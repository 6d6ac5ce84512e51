//! Figures and users' text, as every summary writes them.

use std::borrow::Cow;

use crate::record::{Accuracy, OutputAccuracy};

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
    match accuracy {
        Some(accuracy) if accuracy.held_out => format!("on {}", counted(accuracy.samples, "held-out sample")),
        Some(accuracy) => format!("on {}, not held out", counted(accuracy.samples, "calibration sample")),
        None => "not measured: the pipeline names no samples to compare on".to_owned(),
    }
}

/// Every figure of one output.
pub fn figures(output: &OutputAccuracy) -> String {
    let mut figures = vec![format!("SQNR {:.1} dB", output.sqnr_db), format!("cosine {:.5}", output.cosine)];
    figures.extend(output.agreement.map(|share| format!("agreement {}", percent(share))));
    figures.extend(output.top1.map(|[float, own]| format!("top-1 {} → {}", percent(float), percent(own))));
    figures.extend((output.lost_channels > 0).then(|| format!("{} lost", counted(output.lost_channels, "channel"))));
    figures.join(", ")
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
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u001b[2J\u000a\u009b\u202e");
    }
}
