//! A model's `metadata_props`: the pairs of texts in which exporters describe it.

use super::wire::Message;
use crate::error::Result;
use crate::ir::Network;

const METADATA_PROPS: u32 = 14;
const KEY: u32 = 1;
const VALUE: u32 = 2;

/// Each key of an ONNX network, with its value.
pub fn all(network: &Network) -> Result<Vec<(String, String)>> {
    let model = Message::parse(network.extra.clone())?;
    model.messages(METADATA_PROPS).map(|entry| entry.map(|entry| (entry.text(KEY), entry.text(VALUE)))).collect()
}
