//! The accuracy methods: each wins back some of what nearest rounding over plain ranges loses.

mod bias;
mod gptq;
pub mod layerwise;
mod patches;
pub mod precision;
