//! The plan/half module.
