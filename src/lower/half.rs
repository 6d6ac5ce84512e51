//! The lower/half module.
