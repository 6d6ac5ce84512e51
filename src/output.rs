//! The output module.
