//! The example pipelines.
