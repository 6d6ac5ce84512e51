//! What a run decided and measured, as plain data for snapshots, summaries and reports.

mod size;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cost::{Speed, Terms};
use crate::evaluate::Accuracy;
use crate::ir::Format;
pub use crate::passes::Rewrite;
use crate::plan::Compute;
use crate::scheme::{Range, Scheme};
use crate::settings::Granularity;
pub use crate::stats::Bars;

/// The account of one run, or of a plan, which has no measured parts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `None` until the result has been encoded.
    pub files: Option<Files>,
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
    /// The share, 0 to 1, of the multiplications by weights and matrices that run in integer kernels.
    pub integer_share: f64,
    /// On each kind of CPU that the target describes. Empty where speed is not modelled.
    pub speeds: Vec<Speed>,
    /// The work in the float network and in the quantized one, from which those estimates come.
    pub work: [Terms; 2],
    /// The input that marks padding, which was left out of all statistics.
    pub padding_mask: Option<String>,
    /// `None` where there were not two samples to measure on.
    pub accuracy: Option<Accuracy>,
    /// What the user's own metric gives.
    pub scores: Option<Scores>,
    /// Precision that the search raised.
    pub raised: Vec<Raised>,
    /// The overrides that would remove the most error.
    pub advice: Vec<Advice>,
    /// Set when the result must not be written.
    pub shortfall: Option<Shortfall>,
    /// Anything else that the user should know, a sentence each.
    pub notes: Vec<String>,
}

/// The user's own metric, of the float and the quantized network.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    pub float: f64,
    pub quantized: f64,
    pub samples: usize,
}

/// What a run read, and the network that it made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Files {
    pub inputs: Vec<Input>,
    pub format: Format,
    /// Side files included, as in the next.
    pub float_bytes: u64,
    pub bytes: u64,
    /// The BLAKE3 hash of the quantized network.
    pub hash: String,
}

/// Something that a run read, by its content.
#[derive(Debug, Clone, PartialEq, Hash, Serialize, Deserialize)]
pub struct Input {
    pub role: InputRole,
    pub hash: String,
    pub samples: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InputRole {
    Network,
    Calibration,
    Evaluation,
    Target,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RangeRecord {
    pub tensor: String,
    pub range: Range,
    pub origin: RangeOrigin,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RangeOrigin {
    Measured,
    Static,
    /// With the override's position, from 0.
    Override(usize),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: String,
    pub op: String,
    pub compute: Compute,
    pub reason: String,
    /// It computes on float32 values although the pipeline quantizes activations, or it keeps float weights.
    pub stays_float: bool,
    /// Of the constants that it reads and no earlier node does.
    pub float_bytes: u64,
    pub bytes: u64,
    /// The name of the largest of those constants.
    pub largest_constant: Option<String>,
    /// The noise that this node's own rounding adds, as SQNR in decibels.
    pub own_db: Option<f64>,
    /// Its output against the float network's, as SQNR in decibels.
    pub accumulated_db: Option<f64>,
    /// Its predicted part, 0 to 1, of the outputs' error.
    pub error_share: Option<f64>,
    /// Its estimated part, 0 to 1, of the quantized network's time.
    pub time_share: Option<f64>,
}

/// The form in which a tensor is stored.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Storage {
    Encoded(Scheme),
    Weights { bits: u8, granularity: Granularity, block_size: usize },
    Bias { bits: u8 },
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
    pub storage: Storage,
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

/// An override that would remove one source of error, and what it is predicted to do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// The tensor whose rounding it removes.
    pub tensor: String,
    pub gain_db: f64,
    /// The time that it adds, as a share of the present time. `None` where speed is not modelled.
    pub added_time: Option<f64>,
    pub added_bytes: u64,
    /// The `[[override]]` table, as lines of TOML.
    pub table: String,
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

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Encoded(scheme) => scheme.fmt(f),
            Self::Weights { bits, granularity: Granularity::Block, block_size } => {
                write!(f, "int{bits}/block{block_size}")
            }
            Self::Weights { bits, granularity, .. } => write!(f, "int{bits}/{granularity}"),
            Self::Bias { bits } => write!(f, "int{bits}"),
        }
    }
}

impl fmt::Display for RangeOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Measured => f.write_str("measured"),
            Self::Static => f.write_str("static"),
            Self::Override(position) => write!(f, "override.{position}"),
        }
    }
}
