//! The data module.
