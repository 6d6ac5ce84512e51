//! The pipeline module.
