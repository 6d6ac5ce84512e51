//! What a run decided and measured, as plain data for snapshots, summaries and reports.

use serde::{Deserialize, Serialize};

pub use crate::passes::Rewrite;
use crate::scheme::Range;

/// The account of one run, or of a plan, which has no measured parts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Every setting that had an effect, defaults filled in, as dotted key and TOML value.
    pub settings: Vec<(String, String)>,
    /// What the optimize stage did.
    pub rewrites: Vec<Rewrite>,
    /// The refine stage's range of every float activation, in graph order.
    pub ranges: Vec<RangeRecord>,
    /// Every node that handles floats, in graph order.
    pub nodes: Vec<NodeRecord>,
    /// Every tensor that is stored in fewer bits, in graph order.
    pub tensors: Vec<TensorRecord>,
    /// The share, 0 to 1, of the weighted layers' work that runs in integer kernels.
    pub integer_share: f64,
    /// `None` where there was no data to measure on.
    pub accuracy: Option<Accuracy>,
    /// Precision that the search raised to meet a limit.
    pub raised: Vec<Raised>,
    /// Set when the result misses a limit or has collapsed, and so must not be written.
    pub shortfall: Option<Shortfall>,
    /// Anything else that the user should know, a sentence each.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RangeRecord {
    pub tensor: String,
    pub range: Range,
    /// Where it came from: `measured`, `static`, `override 2`.
    pub origin: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: String,
    pub op: String,
    /// An integer scheme, `Float16`, `Float32`, `runtime` or `weights-only`.
    pub compute: String,
    pub reason: String,
    /// It computes on float32 values although the pipeline quantizes.
    pub stays_float: bool,
    /// Bytes of the constants that it reads, before and after.
    pub bytes: [u64; 2],
    /// The noise that this node's own rounding adds, as SQNR in decibels.
    pub own_db: Option<f64>,
    /// Its output against the float network's, as SQNR in decibels.
    pub accumulated_db: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Activation,
    Weight,
    Bias,
    Constant,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TensorRecord {
    /// Not unique: a tensor has a line for each form in which it is stored.
    pub name: String,
    /// The node that writes an activation or reads a constant; empty for a network input.
    pub node: String,
    pub role: Role,
    /// Such as `QAsymmU8`, `int8/channel`, `int4/block32` or `int32`.
    pub storage: String,
    /// The range that the codes were fitted to. `None` in a plan, as are the next two.
    pub range: Option<Range>,
    /// The smallest and largest scale, which are equal where there is one.
    pub scale: Option<Range>,
    pub offset: Option<i32>,
    /// The error of rounding this tensor alone, as SQNR in decibels. Always finite.
    pub own_db: Option<f64>,
    /// The tensor against the float network's, as SQNR in decibels. Always finite.
    pub accumulated_db: Option<f64>,
    pub reason: String,
    /// For display only.
    pub histogram: Option<Bars>,
}

/// Counts in bins of equal width.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bars {
    pub span: Range,
    pub counts: Vec<u64>,
}

/// The quantized network against the float one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// How many samples were compared.
    pub samples: usize,
    /// Whether they were evaluation samples rather than calibration samples.
    pub held_out: bool,
    /// One entry for each output that could be compared.
    pub outputs: Vec<OutputAccuracy>,
}

/// One output against the float network's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputAccuracy {
    /// The output's name.
    pub name: String,
    /// Signal to quantization noise, in decibels, capped to stay finite.
    pub sqnr_db: f64,
    /// Cosine similarity.
    pub cosine: f64,
    /// The share of samples with the float network's top class, if the output is one row of scores.
    pub agreement: Option<f64>,
    /// Top-1 accuracy of the float and the quantized network, if the samples have labels.
    pub top1: Option<[f64; 2]>,
    /// Channels whose values are lost, however good the whole output looks.
    pub lost_channels: usize,
}

/// A node whose precision was raised, or should be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Raised {
    pub node: String,
    pub reason: String,
    /// The `[[override]]` table that pins the choice, as lines of TOML.
    pub pin: String,
}

/// Why a result is refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    /// The limit missed and the best figure reached.
    pub message: String,
    /// The tensors at fault and the lines that would fix or accept the result. Several lines.
    pub help: String,
}
