//! TFLite's form of a quantized network.

use crate::error::Result;
use crate::ir::Network;
use crate::plan::{Plan, Quantization};
use crate::target::Target;

pub(super) fn lower(
    _network: &Network,
    _plan: &Plan,
    _quantization: &Quantization,
    _target: &Target,
) -> Result<Network> {
    todo!()
}
