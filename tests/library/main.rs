//! The library through its public interface.

mod layers;
mod quantizer;
mod samples;
mod schemes;
