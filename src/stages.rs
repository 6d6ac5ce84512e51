//! The stages module.
