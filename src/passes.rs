//! The passes module.
