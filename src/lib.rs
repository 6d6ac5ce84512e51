//! A post-training quantizer for ONNX and TFLite networks.

// In the order of their layers: each module imports only from those above it.
mod error;
mod progress;
mod tensor;
mod scheme;
pub mod settings;
mod ir;
mod sample;
mod record;
mod cache;
mod stats;
mod target;
mod format;
mod output;
mod data;
mod exec;
mod passes;
mod plan;
mod measure;
mod lower;
mod recover;
mod stages;
mod quantizer;
mod config;
mod report;
mod pipeline;
#[doc(hidden)]
pub mod cli;

pub use error::{Error, Result};
pub use scheme::{Params, Range, Scheme, fake_quantization};
pub use settings::Settings;
