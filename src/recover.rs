//! The recover module.
