//! ONNX files.

use std::path::Path;

use bytes::Bytes;

use super::Encoded;
use crate::error::Result;
use crate::ir::Network;
use crate::tensor::DType;

pub fn decode(_bytes: Bytes, _folder: Option<&Path>) -> Result<Network> {
    todo!()
}

pub fn encode(_network: &Network, _side_file_name: &str) -> Result<Encoded> {
    todo!()
}

pub fn dtype_code(_dtype: DType) -> i64 {
    todo!()
}

pub fn dtype_of_code(_code: i64) -> DType {
    todo!()
}

pub fn infer_types(_network: &mut Network) {
    todo!()
}
