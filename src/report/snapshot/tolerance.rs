//! When two lines say the same. Float kernels differ between CPUs, and a search may flip on a near tie.

use super::{Cell, Line, Pair};

/// Of a range's width, of the largest scale, or of a type's codes.
const RANGE_SHARE: f64 = 0.02;
/// GPTQ tries scales up to a factor of two apart, and keeps the one whose roundings happen to fall best.
const SEARCHED_SCALE_SHARE: f64 = 0.5;
/// For an output's figures.
const DECIBELS: f64 = 0.5;
/// For those of one layer, which come from few values and are written as whole numbers.
const LAYER_DECIBELS: f64 = 1.0;
/// After GPTQ the errors that reach a layer are a new draw, and a narrow layer shows few of them.
const REDRAWN_LAYER_DECIBELS: f64 = 4.0;
/// Above this, noise is that of float arithmetic.
const NOISELESS_DB: f64 = 90.0;
const SAMPLES: f64 = 2.0;
const SAMPLE_SHARE: f64 = 0.003;
const SIZE_SHARE: f64 = 0.002;
const PROSE_SHARE: f64 = 0.1;

pub fn holds(pair: Pair) -> bool {
    let (Some(a), Some(b)) = pair else { return false };
    a.is_network_hash()
        || a.cells.len() == b.cells.len()
            && a.cells.iter().zip(&b.cells).all(|(x, y)| same_cell(x, y, b))
            && same_remark(&a.remark, &b.remark)
}

/// `line` is one of the two lines that hold the cells.
pub fn same_cell(a: &Cell, b: &Cell, line: &Line) -> bool {
    let close = || Some(are_close(&a.key, ends(a.figure())?, ends(b.figure())?, line));
    a.key == b.key && (a.value == b.value || (a.measured || b.measured) && close() == Some(true))
}

/// A range's ends, or one number twice.
fn ends(value: &str) -> Option<[f64; 2]> {
    let (min, max) = value.split_once("..").unwrap_or((value, value));
    let number = |text: &str| text.trim_end_matches("dB").parse().ok().filter(|number: &f64| number.is_finite());
    Some([number(min)?, number(max)?])
}

/// One flipped code changes later roundings, so other last bits give a new draw of part of the rounding errors. An
/// output's figures then move by up to a standard error, and by two after GPTQ, where every later code changes.
fn drift_db(line: &Line) -> f64 {
    let uncertainty = || line.cell("sqnr")?.value.split_once('±')?.1.parse::<f64>().ok();
    uncertainty().unwrap_or(0.0) * if line.follows_gptq { 2.0 } else { 1.0 }
}

fn are_close(key: &str, a: [f64; 2], b: [f64; 2], line: &Line) -> bool {
    let width = |[min, max]: [f64; 2]| max.max(0.0) - min.min(0.0);
    let drift = drift_db(line);
    let tolerance = match key {
        "total" if line.follows_gptq => return same_db(a[0], b[0], REDRAWN_LAYER_DECIBELS),
        "own" | "total" | "worst-channel" => return same_db(a[0], b[0], LAYER_DECIBELS.max(drift)),
        "sqnr" | "centred" | "after-sigmoid" => return same_db(a[0], b[0], DECIBELS.max(drift)),
        "kl" => PROSE_SHARE * a[0].max(b[0]),
        "perplexity" | "float-perplexity" | "times-float" => 0.01 * a[0].max(b[0]) + 0.01,
        "range" | "scale" if line.follows_gptq && line.words().any(|word| matches!(word, "weight" | "bias")) => {
            SEARCHED_SCALE_SHARE * width(a).max(width(b))
        }
        "range" | "scale" => RANGE_SHARE * width(a).max(width(b)),
        "offset" if line.words().any(|word| word.ends_with("16")) => RANGE_SHARE * 65535.0,
        "offset" => RANGE_SHARE * 255.0,
        // The distance from 1 is half the noise's share of the power, so this is a little over `DECIBELS`.
        "cosine" => (1.0 - 10f64.powf(-drift / 10.0)).max(0.12) * (1.0 - a[0].min(b[0])) + 2e-5,
        "agreement" | "top1" | "float-top1" | "top1-drop" => {
            SAMPLE_SHARE.max(SAMPLES / line.number("samples").unwrap_or(f64::INFINITY)) + 1e-4
        }
        "lost-channels" => (PROSE_SHARE * a[0].max(b[0])).max(1.0),
        "bytes" => SIZE_SHARE * a[0].max(b[0]),
        "float" | "quantized" => 0.01 * a[0].abs().max(b[0].abs()),
        "share" => 1e-3,
        _ => 0.0,
    };
    within(a[0], b[0], tolerance) && within(a[1], b[1], tolerance)
}

/// Inclusive, although the figures are decimal.
fn within(a: f64, b: f64, tolerance: f64) -> bool {
    (a - b).abs() <= tolerance * (1.0 + 1e-9)
}

fn same_db(a: f64, b: f64, tolerance: f64) -> bool {
    within(a.min(NOISELESS_DB), b.min(NOISELESS_DB), tolerance)
}

/// Word for word, but for figures. A number that names something, as in `tied to 12`, is no figure.
pub fn same_remark(a: &str, b: &str) -> bool {
    if a == b {
        return true;
    }
    let [a, b] = [a, b].map(|remark| remark.split_whitespace().collect::<Vec<_>>());
    let same_figure = |index: usize| {
        let [x, y] =
            [a[index], b[index]].map(|word| word.trim_start_matches('(').trim_end_matches([')', ',', ';', ':', '.']));
        let is_whole = x.bytes().chain(y.bytes()).all(|digit| digit.is_ascii_digit());
        let names = is_whole && index > 0 && a[index - 1].trim_start_matches('(') == "to";
        let [x_ends, y_ends] = [ends(x.trim_end_matches('%'))?, ends(y.trim_end_matches('%'))?];
        if x.ends_with("dB") || a.get(index + 1).is_some_and(|unit| unit.starts_with("dB")) {
            return Some(same_db(x_ends[0], y_ends[0], DECIBELS));
        }
        let largest = x_ends.iter().chain(&y_ends).fold(0.0, |largest: f64, end| largest.max(end.abs()));
        let tolerance = (PROSE_SHARE * largest).max(if is_whole { SAMPLES } else { 0.0 });
        Some(!names && within(x_ends[0], y_ends[0], tolerance) && within(x_ends[1], y_ends[1], tolerance))
    };
    a.len() == b.len() && (0..a.len()).all(|index| a[index] == b[index] || same_figure(index) == Some(true))
}
