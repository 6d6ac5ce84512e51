//! TFLite networks.
