//! Float networks as the library's users get them: from a file, or built in code.

use std::path::Path;

use ndarray::{ArrayView, Dimension};

use crate::error::{Error, ErrorKind, Result};
use crate::ir::{self, Builder, ValueId};
use crate::tensor::{DType, Element, Tensor};
use crate::{format, output};

/// The version of ONNX's operators that a built network uses.
const OPSET: i64 = 17;

/// A float network.
#[derive(Clone)]
pub struct Network(pub(super) ir::Network);

impl Network {
    /// Reads an ONNX or TFLite file. One of over 256 MiB is mapped, so it must not change while the network is in use.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        format::load(path.as_ref()).map(Self).map_err(|error| error.of_kind(ErrorKind::Network))
    }

    /// Writes the network. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        output::save(&self.0, path.as_ref())
    }
}

/// A tensor of the network that a [`NetworkBuilder`] is building.
#[derive(Debug, Clone, Copy)]
pub struct TensorId(ValueId);

/// An attribute of an ONNX operator.
#[derive(Debug, Clone, Copy)]
pub enum Attribute<'a> {
    /// Such as `axis`.
    Int(i64),
    /// Such as `strides`.
    Ints(&'a [i64]),
    /// Such as `alpha`.
    Float(f32),
    /// Such as `mode`.
    Text(&'a str),
}

/// Builds a network from ONNX's operators, at opset 17.
pub struct NetworkBuilder(Builder);

impl Default for NetworkBuilder {
    fn default() -> Self {
        Self(Builder::new(OPSET))
    }
}

impl NetworkBuilder {
    /// Adds a float32 input. Binding ids count these from 0.
    pub fn input(&mut self, name: &str, shape: &[usize]) -> TensorId {
        TensorId(self.0.input(name, DType::F32, shape))
    }

    /// Adds weights or another constant.
    pub fn constant<T: Element, D: Dimension>(&mut self, name: &str, values: ArrayView<'_, T, D>) -> TensorId {
        TensorId(self.0.constant(name, Tensor::from_array(values)))
    }

    /// Adds an operator with one output. The node and its output both get the name.
    pub fn node(
        &mut self,
        name: &str,
        op: &str,
        inputs: &[TensorId],
        attributes: &[(&str, Attribute<'_>)],
    ) -> TensorId {
        let convert = |attribute| match attribute {
            Attribute::Int(value) => ir::Attribute::Int(value),
            Attribute::Ints(values) => ir::Attribute::Ints(values.to_vec()),
            Attribute::Float(value) => ir::Attribute::Float(value),
            Attribute::Text(value) => ir::Attribute::Text(value.to_owned()),
        };
        let attributes: Vec<_> = attributes.iter().map(|&(key, attribute)| (key, convert(attribute))).collect();
        let output = self.0.node(name, op, &inputs.iter().map(|input| input.0).collect::<Vec<_>>(), &attributes);
        self.0.network[output].dtype = None;
        TensorId(output)
    }

    /// Ends the network at these outputs.
    pub fn finish(self, outputs: &[TensorId]) -> Result<Network> {
        let mut network = self.0.finish(&outputs.iter().map(|output| output.0).collect::<Vec<_>>());
        let refuse = |message: String| Err(Error::new(message).of_kind(ErrorKind::Network));
        let reads_ahead = |node: &ir::Node| node.input_values().any(|input| Some(input) >= node.output(0));
        if outputs.iter().any(|output| output.0.0 >= network.values.len()) || network.nodes().any(reads_ahead) {
            return refuse("a tensor from another builder is in use".to_owned());
        }
        format::onnx::infer_types(&mut network);
        match network.main().outputs.iter().find(|&&output| network[output].dtype.is_none()) {
            Some(&output) => refuse(format!(
                "the type of the output `{}` cannot be told: check its operator's name",
                network[output].name
            )),
            None => Ok(Network(network)),
        }
    }
}
