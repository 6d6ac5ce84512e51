//! The pipeline file as it is written, and its JSON Schema.

use std::path::PathBuf;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data::Source;
use crate::settings::{Limits, Optimize, Output, Override, Quantize, Refine, State};

/// How quantline quantizes one network. Paths are relative to the file that holds them.
// Every key is optional, because another layer may give it.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "quantline pipeline")]
pub struct Document {
    /// A pipeline file whose keys hold wherever this one is silent.
    pub extends: Option<PathBuf>,
    pub network: NetworkTable,
    /// The samples on which ranges are measured. They replace those of an extended file.
    pub calibration: Vec<Source>,
    /// The samples on which accuracy is measured. They replace those of an extended file.
    pub evaluation: Vec<Source>,
    /// Outputs that are fed back as inputs. They replace those of an extended file.
    #[serde(rename = "state")]
    pub states: Vec<State>,
    pub optimize: Optimize,
    pub refine: Refine,
    pub quantize: Quantize,
    /// Exceptions, after those of an extended file. The last match wins.
    #[serde(rename = "override")]
    pub overrides: Vec<Override>,
    pub accuracy: Limits,
    /// How outputs are judged. The last match wins. They replace those of an extended file.
    #[serde(rename = "output")]
    pub outputs: Vec<Output>,
    pub export: ExportTable,
}

/// The float network.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkTable {
    /// A `.onnx` or `.tflite` file.
    pub path: Option<PathBuf>,
}

/// Where results go.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExportTable {
    /// The quantized network, in the float network's format.
    pub path: Option<PathBuf>,
    /// The snapshot. The default is the pipeline file's path with the extension `.snap`.
    pub snapshot: Option<PathBuf>,
    /// The recipe. The default is the snapshot's path with the extension `.recipe`.
    pub recipe: Option<PathBuf>,
    /// An HTML report. The default is none.
    pub report: Option<PathBuf>,
}

/// The JSON Schema of the pipeline file, as text.
pub fn schema() -> String {
    format!("{:#}\n", schema_value())
}

pub fn schema_value() -> Value {
    let mut settings = SchemaSettings::draft07().with_transform(RecursiveTransform(without_null));
    settings.inline_subschemas = true;
    settings.into_generator().into_root_schema_for::<Document>().to_value()
}

/// TOML has no null: an optional key is left out. A table's defaults are stated at its keys.
fn without_null(schema: &mut Schema) {
    let Some(fields) = schema.as_object_mut() else { return };
    if let Some(Value::Array(choices)) = fields.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
        if let [Value::Object(only)] = &choices[..] {
            let only = only.clone();
            fields.remove("anyOf");
            for (name, value) in only {
                fields.entry(name).or_insert(value);
            }
        }
    }
    if let Some(Value::Array(types)) = fields.get("type") {
        fields["type"] = types[0].clone();
    }
    if let Some(Value::Array(words)) = fields.get_mut("enum") {
        words.retain(|word| !word.is_null());
    }
    fields.retain(|name, value| name != "format" && !(name == "default" && (value.is_null() || value.is_object())));
}
