//! The settings as the snapshot lists them.

use itertools::Itertools;

use crate::settings::{Granularity, Method, Strategy};
use crate::stages::Optimized;

/// The settings that had an effect, as dotted keys.
pub fn listed(optimized: &Optimized) -> Vec<(String, String)> {
    let has_ranges = !optimized.plan.encodings.is_empty();
    let mut resolved = optimized.settings.clone();
    let (methods, method) = (resolved.quantize.methods(), resolved.method());
    let strategy = resolved.refine.strategy.unwrap_or(Strategy::Dynamic);
    resolved.refine.strategy = has_ranges.then_some(strategy);
    resolved.refine.method = (has_ranges && strategy == Strategy::Dynamic).then_some(method);
    let quantize = &mut resolved.quantize;
    quantize.target = Some(optimized.target.name.clone().into());
    quantize.scheme.get_or_insert(optimized.target.schemes[0]);
    quantize.integer = has_ranges.then(|| optimized.integer());
    quantize.preserve_type = Some(optimized.plan.preserve_type);
    quantize.channel_scaling = Some(methods.channel_scaling);
    quantize.bias_correction = Some(methods.bias_correction);
    quantize.refit = Some(methods.refit);
    quantize.compensated_rounding = Some(methods.compensated_rounding);
    quantize.weight_scale_search = Some(methods.weight_scale_search);

    let mut lines = dotted_keys(&resolved);
    let has_blocks = optimized.plan.layers.values().any(|layer| layer.form.granularity == Granularity::Block);
    lines.retain(|(key, value)| match key.as_str() {
        "refine.percentile" => resolved.refine.method == Some(Method::Percentile),
        "quantize.block-size" => has_blocks,
        _ => !(key.starts_with("optimize.") && value == "true"),
    });
    lines
}

/// Tables as dotted keys and TOML values. The tables of a list count from 0, as in `--set`.
pub fn dotted_keys(tables: &impl serde::Serialize) -> Vec<(String, String)> {
    let mut lines = Vec::new();
    flatten(String::new(), toml::Value::try_from(tables).expect("settings are plain data"), &mut lines);
    lines
}

fn flatten(key: String, value: toml::Value, lines: &mut Vec<(String, String)>) {
    let under =
        |inner: &dyn std::fmt::Display| if key.is_empty() { inner.to_string() } else { format!("{key}.{inner}") };
    match value {
        toml::Value::Table(table) => table.into_iter().for_each(|(inner, value)| flatten(under(&inner), value, lines)),
        toml::Value::Array(tables) if tables.iter().all(toml::Value::is_table) => {
            tables.into_iter().enumerate().for_each(|(index, table)| flatten(under(&index), table, lines));
        }
        toml::Value::Array(ends) if ends.iter().all(toml::Value::is_float) => {
            let mut ends = ends.iter().filter_map(toml::Value::as_float).map(|end| format!("{:?}", end as f32));
            lines.push((key, format!("[{}]", ends.join(", "))));
        }
        value => lines.push((key, value.to_string())),
    }
}
