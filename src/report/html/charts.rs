//! The report's charts, as inline SVG that stretches to its box.

use itertools::Itertools;

use super::text;
use crate::record::{Bars, NodeRecord};
use crate::scheme::Range;

/// Less noise than this is drawn as none, so that exact layers do not squash the others.
const QUIETEST_DB: f64 = 80.0;
/// The chart has no pixels for more. Beyond it, a column shows the noisiest of several neighbours.
const MOST_COLUMNS: usize = 400;

/// Bars of each layer's own error under a line of the accumulated error. Noise grows upward.
pub fn errors(layers: &[&NodeRecord]) -> String {
    let figures = layers.iter().flat_map(|node| [node.own_db, node.accumulated_db]).flatten();
    let (low, high) = figures.map(|db| db.clamp(-40.0, QUIETEST_DB)).minmax().into_option().unwrap_or_default();
    let (top, bottom) =
        (((low - 1.0) / 10.0).floor() * 10.0, (((high + 2.0) / 10.0).ceil() * 10.0).min(QUIETEST_DB + 10.0));
    let depth = |db: f64| 100.0 * ((db - top) / (bottom - top)).clamp(0.0, 1.0);

    let groups = layers.chunks(layers.len().div_ceil(MOST_COLUMNS));
    let width = groups.len();
    let (mut columns, mut line) = (String::new(), Vec::new());
    for (x, group) in groups.enumerate() {
        let own = |node: &NodeRecord| node.own_db.unwrap_or(f64::INFINITY);
        let Some(node) = group.iter().min_by(|a, b| own(a).total_cmp(&own(b))) else { continue };
        let accumulated = group.iter().filter_map(|node| node.accumulated_db).reduce(f64::min);
        line.extend(accumulated.map(|db| format!("{x}.5,{:.1}", depth(db))));
        let told = [("own", node.own_db), ("accumulated", node.accumulated_db)];
        let told = told.into_iter().filter_map(|(kind, db)| Some(format!("{kind} {:.1} dB", db?))).join(", ");
        let (name, y) = (text(&node.name), depth(own(node)));
        columns += &format!(
            "<g data-name=\"{name}\"><title>{name} ({})\n{told}</title><path class=\"reach\" d=\"M{x} 0h1v100h-1z\"/>\
            <path d=\"M{x}.15 {y:.1}h.7V100h-.7z\"/></g>\n",
            text(&node.op)
        );
    }
    let step = if bottom - top > 60.0 { 20 } else { 10 };
    let ticks = (top as i32..=bottom as i32).step_by(step);
    let ticks = ticks.map(|db| format!("<span style=\"top:{:.1}%\"><i>{db} dB</i></span>", depth(db.into())));
    format!(
        "<figure><div class=\"chart\">{}<svg viewBox=\"0 0 {width} 100\" preserveAspectRatio=\"none\" role=\"img\" \
        aria-label=\"Own and accumulated error by layer\">\n{columns}<polyline points=\"{}\"/></svg></div>\
        <figcaption><span>first layer</span><span>last layer</span></figcaption></figure>",
        ticks.format(""),
        line.join(" ")
    )
}

/// A tensor's values over the range that its codes cover.
pub fn histogram(bars: &Bars, chosen: Option<Range>) -> String {
    const HEIGHT: f64 = 30.0;
    let whole = chosen.map_or(bars.span, |chosen| chosen.union(bars.span));
    let x = |value: f32| {
        let share = (f64::from(value) - f64::from(whole.min)) / (f64::from(whole.max) - f64::from(whole.min));
        if share.is_finite() { 100.0 * share } else { 50.0 }
    };
    let tallest = (bars.counts.iter().copied().max().unwrap_or_default() as f64).ln_1p().max(1.0);
    let heights = bars.counts.iter().map(|&count| (HEIGHT - HEIGHT * (count as f64).ln_1p() / tallest).round());
    let outline = heights.dedup_with_count().map(|(run, y)| format!("V{y}h{run}")).join("");
    let (left, stretch) =
        (x(bars.span.min), (x(bars.span.max) - x(bars.span.min)).max(1.0) / bars.counts.len().max(1) as f64);
    let shade = chosen.map(|chosen| {
        format!(
            "<rect x=\"{:.1}\" width=\"{:.1}\" height=\"{HEIGHT}\"/>",
            x(chosen.min),
            (x(chosen.max) - x(chosen.min)).max(1.0)
        )
    });
    format!(
        "<svg viewBox=\"0 0 100 {HEIGHT}\" preserveAspectRatio=\"none\">{}\
        <path transform=\"matrix({stretch:.4} 0 0 1 {left:.1} 0)\" d=\"M0 {HEIGHT}{outline}V{HEIGHT}z\"/></svg>",
        shade.unwrap_or_default()
    )
}
