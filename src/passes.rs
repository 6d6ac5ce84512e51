//! Float rewrites that keep a network's outputs.

use crate::error::Result;
use crate::ir::Network;
use crate::record::Rewrite;
use crate::settings::Optimize;

pub fn optimize(_network: &mut Network, _settings: &Optimize, _keep: &dyn Fn(&str) -> bool) -> Result<Vec<Rewrite>> {
    todo!()
}

pub fn upgrade_opset(_network: &mut Network, _at_least: i64) -> Result<Option<Rewrite>> {
    todo!()
}
