//! The network in memory: one container for every format, with stable ids.

mod builder;
mod linear;
mod network;
mod node;
pub mod operators;
mod weight_inputs;
mod wiring;

pub use builder::Builder;
pub use linear::{Linear, Padding, Window};
pub use network::{Dim, Format, Graph, GraphId, Network, Value, ValueId};
pub use node::{Attribute, Node, NodeId, OWN_DOMAIN, ROUNDS_STATE, TFLITE_DOMAIN};
pub use operators::Kind;
pub use weight_inputs::WeightInput;
pub use wiring::Wiring;
