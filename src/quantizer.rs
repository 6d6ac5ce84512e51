//! The quantizer module.
