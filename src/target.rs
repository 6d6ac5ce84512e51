//! What a runtime can run, as data: built-in TOML files, or a user's own.

use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, InFile, Result, nearest};
use crate::ir::operators::forms::Form;
use crate::ir::{Format, Network, Node};
use crate::scheme::{Params, Scheme};
use crate::settings::{Activations, Granularity};

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("target/", $name, ".toml")))),*] };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "onnxruntime",
    "onnxruntime-vnni",
    "onnxruntime-arm",
    "openvino",
    "tensorrt",
    "qnn",
    "litert",
    "tflite-micro",
    "armnn",
    "ethos-u"
];

/// One runtime's rules. Operators go by their names in the network's format.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Target {
    #[serde(skip)]
    pub name: String,

    pub format: Format,
    /// The schemes that it runs; the first is the default.
    pub schemes: Vec<Scheme>,
    /// Schemes that load and give the right values, but in float kernels.
    #[serde(default)]
    pub emulated_schemes: Vec<Scheme>,
    /// A signed tensor with several readers keeps its neighbours out of integer kernels.
    #[serde(default)]
    pub signed_branches_unfused: bool,
    /// The runtime merges a MatMul and its Add into a Gemm, which runs in float if the bias is float. So the bias of a
    /// two-dimensional product is written as integers, and that of a batched one with three axes, which prevents the merge.
    #[serde(default)]
    pub merges_bias: bool,
    /// The runtime gives each reader of a DequantizeLinear its own copy, which breaks the patterns that it fuses.
    #[serde(default)]
    pub copies_dequantize: bool,
    /// The runtime folds a Cast and Mul of constants as it loads, but runs a DequantizeLinear at each inference.
    #[serde(default)]
    pub folds_cast_weights: bool,
    /// The runtime moves a QuantizeLinear up through a Transpose, even where that rounds an output of the network.
    #[serde(default)]
    pub hoists_quantize: bool,
    /// The runtime makes a product of a pointwise convolution that has integer weights and a float input. It then
    /// takes any Transpose beside it for a change between channels first and last.
    #[serde(default)]
    pub misreads_transposes: bool,
    /// What gives wrong values if the runtime merges it with a QuantizeLinear after it.
    #[serde(default)]
    pub isolated: Vec<Usage>,
    /// Operators that give wrong values if the runtime merges them with a signed QuantizeLinear after them.
    #[serde(default)]
    pub isolated_when_signed: Vec<String>,
    /// Dense layers that compute on integer weights and a float input round that input to 8 bits, block by block.
    #[serde(default)]
    pub rounds_input_blocks: bool,
    /// They do not if their weights have 8 bits and zero points.
    #[serde(default)]
    pub exact_with_8_bit_zero_points: bool,
    /// The kernels that do not round to the nearest code. The first entry that covers a node counts.
    #[serde(default)]
    pub roundings: Vec<KernelRounding>,
    /// The largest factor from a layer's sums to its 8-bit output codes. At least 255.
    #[serde(default)]
    pub largest_multiplier: Option<f32>,
    /// The runtime quantizes the float weights of a layer that stands between two conversions, with one scale.
    #[serde(default)]
    pub quantizes_float_layers: bool,
    /// In a product of two 16-bit activations, the second has this scheme.
    #[serde(default)]
    pub second_factor: Option<Scheme>,
    /// Every axis of the inputs must have a fixed size.
    #[serde(default)]
    pub fixed_shapes: bool,
    /// What it cannot run, or runs wrongly, in any type.
    #[serde(default)]
    pub unsupported: Vec<Usage>,
    /// Beside integer layers, what is not integer computes in float16.
    #[serde(default)]
    pub half_fallback: bool,
    /// A uint8 image input gets raw pixels, so its range follows from the normalization in the file's metadata.
    #[serde(default)]
    pub raw_pixels: bool,
    pub activations: Vec<Activations>,
    pub weight_bits: Vec<u8>,
    pub granularities: Vec<Granularity>,
    /// The block sizes that it runs; empty for any.
    #[serde(default)]
    pub block_sizes: Vec<usize>,
    /// A block must divide the width. Other layers get a scale per channel.
    #[serde(default)]
    pub whole_blocks: bool,
    /// Layers that get a scale per channel when blocks are asked for.
    #[serde(default)]
    pub no_blocks: Vec<String>,
    /// Only 4-bit weights come in blocks.
    #[serde(default)]
    pub blocks_need_four_bit: bool,
    /// The granularities that 4-bit weights can have, if not all. Other layers keep 8 bits.
    #[serde(default)]
    pub four_bit_granularities: Option<Vec<Granularity>>,
    /// Blocks may have a zero point.
    #[serde(default)]
    pub block_zero_points: bool,
    /// 4-bit weights run only with float activations.
    #[serde(default)]
    pub four_bit_needs_float: bool,
    /// 4-bit weights of integer layers are cast to 8 bits as the network loads.
    #[serde(default)]
    pub widens_four_bit: bool,
    pub placement: Placement,
    /// It has no float kernels.
    #[serde(default)]
    pub integer_only: bool,
    /// Operators with 8-bit kernels.
    pub kernels: Vec<String>,
    /// Those of `kernels` that have no 16-bit form.
    #[serde(default)]
    pub no_16_bit: Vec<String>,
    /// Those of `kernels` that have no unsigned 8-bit form.
    #[serde(default)]
    pub no_unsigned: Vec<String>,
    /// Layers whose weights keep 8 bits when 4 are asked for.
    #[serde(default)]
    pub no_4_bit: Vec<String>,
    /// Integer kernels that can write floats.
    #[serde(default)]
    pub float_output: Vec<String>,
    /// Operators that can measure their input's range at inference.
    #[serde(default)]
    pub runtime_kernels: Vec<String>,
    /// Dense layers and pointwise convolutions take such a range for each row of their input, rather than one for all of it.
    #[serde(default)]
    pub runtime_range_per_row: bool,
    /// Operators, besides those that only move data, whose inputs and output share a scale.
    #[serde(default)]
    pub same_scale: Vec<String>,
    /// Operators whose weights have one scale for all channels.
    #[serde(default)]
    pub per_tensor_weights: Vec<String>,
    /// Operators for which that holds if they have groups.
    #[serde(default)]
    pub per_tensor_grouped: Vec<String>,
    /// Operators for which that holds if the file has metadata for MediaPipe Tasks.
    #[serde(default)]
    pub per_tensor_with_metadata: Vec<String>,
    /// Schemes whose kernels take only 8-bit weights, with one scale for all channels.
    #[serde(default)]
    pub per_tensor_schemes: Vec<Scheme>,
    #[serde(default)]
    pub fixed_outputs: Vec<FixedOutput>,
    /// Embedding tables get a scale per row and are read as floats.
    #[serde(default)]
    pub row_tables: bool,
    /// Operators that are no plain layer, such as GRU and Einsum, take weights that are stored as integers.
    #[serde(default)]
    pub all_weights: bool,
    /// It has ONNX Runtime's MatMulNBits.
    #[serde(default)]
    pub matmul_nbits: bool,
    /// Neighbouring products are added in 16 bits, as on x86 without VNNI.
    #[serde(default)]
    pub saturates: bool,
    pub bias: BiasType,
    /// The bias beside 16-bit activations.
    pub wide_bias: BiasType,
    /// The least width of an activation's range.
    #[serde(default)]
    pub least_range: f32,
    /// What the precision search turns a node into. Without it, there is no search.
    #[serde(default)]
    pub raise_to: Option<Scheme>,
    /// Kernel times on each kind of CPU that it runs on: a built-in table's name, or a table. Empty for an accelerator.
    #[serde(default)]
    pub costs: Vec<toml::Value>,
}

/// Which operators, besides weighted layers, run in integers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    /// Those between two integer layers, where floats would cost two conversions.
    BetweenLayers,
    /// All that have a kernel.
    Everywhere,
    /// None: the runtime spreads the layers' input scales itself.
    Inputs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BiasType {
    Float32,
    Int32,
    Int64,
}

/// Some operators, in any form or in just one.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    pub ops: Vec<String>,
    pub form: Option<Form>,
    /// What works in its place, for the error message.
    pub instead: Option<String>,
}

impl Usage {
    pub fn covers(&self, network: &Network, node: &Node) -> bool {
        self.ops.contains(&node.op) && self.form.is_none_or(|form| form.fits(network, node))
    }
}

/// How the integer kernels of some operators round.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct KernelRounding {
    pub ops: Vec<String>,
    /// Only for activations of so many bits.
    pub bits: Option<u8>,
    /// Only for layers with weights of so many bits.
    pub weight_bits: Option<u8>,
    /// Only for layers with an odd number of inputs.
    #[serde(default)]
    pub odd_width: bool,
    pub rule: RoundingRule,
}

impl KernelRounding {
    pub fn covers(&self, op: &str, scheme: Scheme) -> bool {
        let bits = if scheme.is_16_bit_integer() { 16 } else { 8 };
        self.ops.iter().any(|known| known == op) && self.bits.is_none_or(|wanted| wanted == bits)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RoundingRule {
    /// A tie goes away from the code 0.
    TiesAway,
    /// A tie goes to the higher code.
    TiesUp,
    /// A fixed-point multiplier rounds, and then a shift does, with ties away from zero. For operators of one input,
    /// and for layers with the channels last.
    Twice,
    /// Likewise for layers, with the shift's ties up.
    TwiceUp,
    /// The factor between the scales has 8 bits after the point.
    ShortMultiplier,
    /// An exponential is interpolated between 513 output codes.
    ExpTable,
    /// The reciprocal of the output's scale is rounded down to a whole number.
    WholeReciprocal,
}

/// An output scale that a kernel dictates.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FixedOutput {
    pub ops: Vec<String>,
    pub schemes: Vec<Scheme>,
    pub scale: f32,
    pub offset: i32,
}

impl Target {
    /// A built-in target by name, a file by its `.toml` path, or the format's default.
    pub fn resolve(written: Option<&Path>, format: Format) -> Result<Self> {
        let default = if format == Format::Onnx { "onnxruntime" } else { "litert" };
        let target = Self::read(written.unwrap_or(Path::new(default))).map_err(|e| e.at_key("quantize.target"))?;
        if target.format != format {
            let message = format!("the target `{}` runs another format than this network's", target.name);
            return Err(Error::new(message).with_help(format!("use `{default}`")).at_key("quantize.target"));
        }
        Ok(target)
    }

    fn read(written: &Path) -> Result<Self> {
        let name = written.file_name().unwrap_or_default().to_string_lossy();
        let (name, table) = if is_file(written) {
            let bytes = std::fs::read(written).in_file(written)?;
            let text = encoding_rs::UTF_8.decode(&bytes).0;
            let table = text.parse().map_err(|error: toml::de::Error| {
                let span = error.span().unwrap_or_default();
                Error::new(error.message()).at_span(&written.display().to_string(), &text, span, "here")
            })?;
            (name.into_owned(), with_base(table)?)
        } else {
            (name.to_lowercase(), built_in(&written.to_string_lossy())?)
        };
        let target: Self = table.try_into().in_file(written)?;
        let usable = |fixed: &FixedOutput| fixed.scale.is_normal() && fixed.scale > 0.0;
        if target.schemes.is_empty() || !target.fixed_outputs.iter().all(usable) {
            return Err("a target needs at least one scheme, and fixed scales above zero").in_file(written);
        }
        if target.largest_multiplier.is_some_and(|largest| largest.is_nan() || largest < 255.0) {
            return Err("`largest-multiplier` must be at least 255, or it would change results").in_file(written);
        }
        Ok(Self { name, ..target })
    }

    pub fn has_kernel(&self, node: &Node, scheme: Scheme) -> bool {
        let lacking = match scheme {
            Scheme::QAsymmU8 => &self.no_unsigned[..],
            _ if scheme.is_16_bit_integer() => &self.no_16_bit,
            _ => &[],
        };
        self.kernels.contains(&node.op) && !lacking.contains(&node.op)
    }

    /// Whether a node can compute in float32 without leaving the device.
    pub fn has_float_kernels(&self) -> bool {
        !self.integer_only && !self.raise_to.is_some_and(Scheme::is_quantized)
    }

    /// Whether a layer can compute in floats on weights that are stored as integers.
    pub fn runs_weights_only(&self) -> bool {
        self.activations.contains(&Activations::Float)
    }

    pub fn writes_floats(&self, node: &Node) -> bool {
        self.float_output.contains(&node.op)
    }

    pub fn fixed_output(&self, node: &Node, scheme: Scheme) -> Option<Params> {
        let applies = |fixed: &&FixedOutput| fixed.ops.contains(&node.op) && fixed.schemes.contains(&scheme);
        self.fixed_outputs.iter().find(applies).map(|fixed| Params { scheme, scale: fixed.scale, offset: fixed.offset })
    }
}

/// Whether a target is written as a path rather than as a built-in name.
pub fn is_file(written: &Path) -> bool {
    written.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

fn built_in(name: &str) -> Result<toml::Table> {
    let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
        let known = nearest(name, BUILT_IN.iter().map(|(known, _)| *known), BUILT_IN.len());
        return Err(Error::new(format!("there is no target `{name}`"))
            .with_help(format!("write one of {known}, or the path of a .toml file")));
    };
    with_base(text.parse().map_err(Error::new)?)
}

/// Fills in the keys left out from the built-in target that `extends` names.
fn with_base(mut own: toml::Table) -> Result<toml::Table> {
    let mut table =
        own.remove("extends").map(|base| built_in(base.as_str().unwrap_or_default())).transpose()?.unwrap_or_default();
    table.extend(own);
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_target_loads_and_can_raise_to_what_it_runs() {
        for (name, _) in BUILT_IN {
            let target = Target::read(Path::new(name)).unwrap();
            let runs = |scheme| target.schemes.contains(&scheme) || scheme == Scheme::Float32 && !target.integer_only;
            assert!(target.raise_to.is_none_or(runs), "{name}");
        }
    }

    #[test]
    fn a_users_file_changes_only_its_own_keys() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("board.toml");
        std::fs::write(&path, "\u{feff}extends = 'onnxruntime'\r\nsaturates = false\r\n").unwrap();
        let target = Target::resolve(Some(&path), Format::Onnx).unwrap();
        assert_eq!((target.name.as_str(), target.saturates, target.row_tables), ("board.toml", false, true));
    }
}
