//! The operator table: what each operator is, in terms that do not depend on the format.

pub mod forms;
pub mod onnx;
pub mod tflite;

use std::collections::HashMap;
use std::sync::LazyLock;

use super::{Network, Node, TFLITE_DOMAIN, ValueId};
use crate::scheme::Range;

/// What an operator does, as far as quantization cares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A convolution or matrix product; see [`Network::linear`].
    Weighted,
    /// Picks slices of its first input. On a constant, that is an embedding table.
    Lookup,
    Add,
    Sub,
    Mul,
    /// Limits values to an interval; see [`Network::clamp_bounds`].
    Clamp,
    /// Any other function of each element alone.
    Function(Function),
    /// Moves, picks or drops elements of its data inputs and makes no new value but zero.
    Mover,
    /// A mover that keeps every element in its storage order.
    Reshape,
    /// A mover that works within each channel: max pooling, resizing.
    Resample,
    /// An average pool, or a mean over any axes.
    Average,
    /// Concatenates or chooses among several data inputs.
    Join,
    Softmax,
    /// Batch norm at inference: a scale and shift per channel.
    BatchNorm,
    /// Reads only its input's shape.
    Shape,
    /// Runs bodies.
    Control,
    /// Belongs to a network that is quantized already.
    Quantized,
    Other,
}

/// Elementwise functions whose form the accuracy methods use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    Sigmoid,
    HardSigmoid,
    HardSwish,
    Tanh,
    Gelu,
    /// `f(s * x) = s * f(x)` for positive `s`: leaky and parametric ReLU, Abs.
    Homogeneous,
    Other,
}

/// The input slots that carry data, as opposed to shapes, indices and parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataSlots {
    All,
    Only(&'static [usize]),
}

/// An operator's output range under the static strategy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StaticRange {
    Fixed(f32, f32),
    /// The union of its data inputs' ranges.
    OfInputs,
    /// Its clamp bounds, with the default range's end where a bound is infinite.
    OfBounds,
}

/// One row of the table.
#[derive(Debug, Clone, Copy)]
pub struct Operator {
    pub name: &'static str,
    pub kind: Kind,
    pub data: DataSlots,
    pub range: StaticRange,
    /// Input slots that stay float32 when the operator runs in half precision.
    pub f32_inputs: &'static [usize],
    /// Its outputs stay float32 under every scheme.
    pub f32_outputs: bool,
    /// Whether it can run in half precision at all.
    pub has_half: bool,
}

/// The static range of anything that has no rule of its own.
pub const DEFAULT_RANGE: Range = Range::of(-15.0, 15.0);

impl Operator {
    /// A row with the defaults of its kind.
    pub const fn new(name: &'static str, kind: Kind) -> Self {
        let data = match kind {
            Kind::Add | Kind::Sub | Kind::Mul | Kind::Join => DataSlots::All,
            Kind::Weighted => DataSlots::Only(&[0, 1]),
            _ => DataSlots::Only(&[0]),
        };
        let range = match kind {
            Kind::Lookup | Kind::Mover | Kind::Reshape | Kind::Resample | Kind::Average | Kind::Join => {
                StaticRange::OfInputs
            }
            Kind::Clamp => StaticRange::OfBounds,
            Kind::Add => StaticRange::Fixed(-20.0, 20.0),
            Kind::Softmax | Kind::Function(Function::Sigmoid | Function::HardSigmoid) => StaticRange::Fixed(0.0, 1.0),
            Kind::Function(Function::Tanh) => StaticRange::Fixed(-1.0, 1.0),
            _ => StaticRange::Fixed(DEFAULT_RANGE.min, DEFAULT_RANGE.max),
        };
        Self { name, kind, data, range, f32_inputs: &[], f32_outputs: false, has_half: true }
    }

    pub const fn data(self, data: DataSlots) -> Self {
        Self { data, ..self }
    }

    pub const fn range(self, min: f32, max: f32) -> Self {
        Self { range: StaticRange::Fixed(min, max), ..self }
    }

    pub const fn f32_inputs(self, f32_inputs: &'static [usize]) -> Self {
        Self { f32_inputs, ..self }
    }

    pub const fn f32_outputs(self) -> Self {
        Self { f32_outputs: true, ..self }
    }

    pub const fn no_half(self) -> Self {
        Self { has_half: false, ..self }
    }
}

impl Node {
    /// This node's row, unless its operator is unknown.
    pub fn operator(&self) -> Option<&'static Operator> {
        type Rows = HashMap<&'static str, &'static Operator>;
        fn by_name(rows: &'static [Operator]) -> Rows {
            rows.iter().map(|row| (row.name, row)).collect()
        }
        static ONNX: LazyLock<Rows> = LazyLock::new(|| by_name(onnx::OPERATORS));
        static TFLITE: LazyLock<Rows> = LazyLock::new(|| by_name(tflite::OPERATORS));
        match self.domain.as_str() {
            "" => ONNX.get(self.op.as_str()),
            TFLITE_DOMAIN => TFLITE.get(self.op.as_str()),
            domain => ONNX.get(format!("{domain}.{}", self.op).as_str()),
        }
        .copied()
    }

    pub fn kind(&self) -> Kind {
        self.operator().filter(|_| !onnx::overshoots(self)).map_or(Kind::Other, |operator| operator.kind)
    }

    /// The slots that carry data, with their values. Of an unknown operator, all.
    pub fn data_inputs(&self) -> impl Iterator<Item = (usize, ValueId)> {
        let data = self.operator().map_or(DataSlots::All, |operator| operator.data);
        let filled = self.inputs.iter().enumerate().filter_map(|(slot, input)| Some((slot, (*input)?)));
        filled.filter(move |(slot, _)| match data {
            DataSlots::All => true,
            DataSlots::Only(slots) => slots.contains(slot),
        })
    }
}

impl Network {
    /// The constant that a padding node fills in, if it names one.
    pub fn pad_value(&self, node: &Node) -> Option<f32> {
        let fills = node.op == "PADV2" || node.is("Pad") && node.text("mode").unwrap_or("constant") == "constant";
        self.constant_input(node, 2).filter(|_| fills)?.to_f32().first().copied()
    }

    /// The interval, perhaps with infinite ends, of a [`Kind::Clamp`] node whose bounds are constant.
    pub fn clamp_bounds(&self, node: &Node) -> Option<Range> {
        if node.domain == TFLITE_DOMAIN { tflite::clamp_bounds(node) } else { onnx::clamp_bounds(self, node) }
    }
}
