//! The library through its public interface.

mod quantizer;
mod schemes;
