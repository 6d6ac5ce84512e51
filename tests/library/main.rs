//! The library through its public interface.

mod layers;
mod quantizer;
mod schemes;
