//! The plan.

pub mod half;
