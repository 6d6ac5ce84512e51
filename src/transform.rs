//! Float rewrites that are chosen from data.

pub mod scaling;
