//! A post-training quantizer for ONNX and TFLite networks.
//!
//! The `quantline` command runs pipeline files. This library does the same work without one:
//!
//! ```
//! use ndarray::array;
//! use quantline::{Input, NetworkBuilder, Quantizer, Range, Settings};
//!
//! // Or `Network::load("model.onnx")`.
//! let mut builder = NetworkBuilder::default();
//! let x = builder.input("x", &[1, 2]);
//! let weights = builder.constant("weights", array![[0.5f32, -1.0], [1.5, 0.75]].view());
//! let y = builder.node("y", "MatMul", &[x, weights], &[]);
//!
//! let mut quantizer = Quantizer::new(builder.finish(&[y])?, &Settings::default())?;
//! quantizer.override_input_range("x", -2.0, 2.0)?;
//! for sample in [array![[1.0f32, -2.0]], array![[0.5, 1.5]]] {
//!     quantizer.refine([Input::new("x", sample.view())])?;
//! }
//! assert_eq!(quantizer.range("y")?, Range::new(-2.5, 2.5)?);
//!
//! let quantized = quantizer.export()?;
//! assert_eq!(quantized.params("x").map(|params| params.scale), Some(4.0 / 255.0));
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.int8.onnx");
//! quantized.save(path)?;
//! # Ok::<(), quantline::Error>(())
//! ```

// Readers of files and other parts serve only the command line. The full build is the one that finds dead code.
#![cfg_attr(
    not(all(feature = "audio", feature = "cli", feature = "images", feature = "tokenizers")),
    allow(dead_code, unused_imports)
)]

// In the order of their layers: each module imports only from those above it.
mod error;
mod progress;
mod tensor;
mod scheme;
pub mod settings;
mod ir;
mod sample;
mod cache;
mod stats;
mod target;
mod format;
mod output;
mod exec;
mod data;
#[cfg(test)]
mod operator_page;
mod passes;
mod plan;
mod lower;
mod calibrate;
mod unroll;
mod cost;
mod evaluate;
mod backward;
mod sensitivity;
mod transform;
mod weights;
mod search;
mod record;
mod recipe;
mod stages;
mod quantizer;
#[cfg(feature = "cli")]
mod config;
#[cfg(feature = "cli")]
mod report;
#[cfg(feature = "cli")]
mod pipeline;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;

pub use error::{Error, ErrorKind, Result};
pub use evaluate::{Accuracy, Figure, Metric, OutputAccuracy, SampleSource};
pub use progress::Progress;
pub use quantizer::{Attribute, Input, Network, NetworkBuilder, Quantized, Quantizer, TensorId};
pub use scheme::{Params, Range, Scheme, fake_quantization};
pub use settings::Settings;
pub use tensor::Element;
