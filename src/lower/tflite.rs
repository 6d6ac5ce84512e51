//! The lower/tflite module.
