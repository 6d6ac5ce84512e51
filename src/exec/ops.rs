//! Which code runs each operator.

mod blocks;
mod boxes;
mod classical;
mod conversions;
mod elementwise;
mod integers;
pub mod layer;
mod matmul;
pub mod movers;
pub mod normalize;
pub mod packed;
pub mod pool;
mod random;
mod recurrent;
pub mod reduce;
mod regions;
mod rescaling;
pub mod resize;
mod shapes;
mod transformer;

use super::call::{Call, Outcome};
use super::kernels::pointwise::{Binary, Unary};
use crate::error::Result;
use crate::ir::{Network, Node, OWN_DOMAIN};
use crate::scheme::Rounding;
pub use elementwise::{elementwise, overwritable, start_chain};
pub use layer::Layer;

/// How a step runs.
pub enum Op {
    Unary(Unary),
    Binary(Binary),
    Layer(Box<Layer>),
    Native(fn(&mut Call<'_>) -> Result<Outcome>),
    Control,
    /// rten runs it.
    Foreign,
}

impl Op {
    pub fn new(network: &Network, node: &Node) -> Self {
        if let Some(layer) = Layer::new(network, node) {
            return Self::Layer(Box::new(layer));
        }
        match (node.domain.as_str(), node.rounding()) {
            (OWN_DOMAIN, Some(Rounding::Fixed(params))) => Self::Unary(Unary::Round(params)),
            (OWN_DOMAIN, Some(Rounding::Blocks { .. })) => Self::Native(elementwise::round_in_blocks),
            (OWN_DOMAIN, Some(Rounding::AwayFrom(_))) => Self::Native(elementwise::move_away),
            (OWN_DOMAIN, Some(Rounding::Half)) => Self::Unary(Unary::Half),
            (OWN_DOMAIN, Some(Rounding::Runtime(_))) => Self::Native(elementwise::round_to_own_extent),
            (OWN_DOMAIN, Some(_)) => Self::Native(rescaling::rescale),
            ("", _) => unary(network, node)
                .map(Self::Unary)
                .or(binary(node).map(Self::Binary))
                .unwrap_or_else(|| other(network, node)),
            ("com.microsoft", _) => match node.op.as_str() {
                "QuantizeLinear" | "DequantizeLinear" => other(network, node),
                "Attention" if transformer::is_plain_attention(node) => Self::Native(transformer::attention),
                "EmbedLayerNormalization" => Self::Native(transformer::embed),
                "FusedMatMul" => Self::Native(matmul::fused),
                _ => Self::Foreign,
            },
            ("ai.onnx.ml", _) => classical::find(node).map_or(Self::Foreign, Self::Native),
            _ => Self::Foreign,
        }
    }
}

fn unary(network: &Network, node: &Node) -> Option<Unary> {
    let float = |name, default| node.float(name).unwrap_or(default);
    Some(match node.op.as_str() {
        "Relu" | "Clip" => {
            // Where the bounds cross, the upper one wins. One that is NaN limits nothing.
            let bounds = network.clamp_bounds(node)?;
            let high = bounds.max.min(f32::INFINITY);
            Unary::Clamp(bounds.min.max(f32::NEG_INFINITY).min(high), high)
        }
        "LeakyRelu" => Unary::LeakyRelu(float("alpha", 0.01)),
        "Elu" => Unary::Elu { alpha: float("alpha", 1.0), gamma: 1.0 },
        "Selu" => Unary::Elu { alpha: float("alpha", 1.673_263_2), gamma: float("gamma", 1.050_701) },
        "Sigmoid" => Unary::Sigmoid,
        "HardSigmoid" => Unary::HardSigmoid { alpha: float("alpha", 0.2), beta: float("beta", 0.5) },
        "HardSwish" => Unary::HardSwish,
        "Tanh" => Unary::Tanh,
        "Erf" => Unary::Erf,
        "Gelu" if node.text("approximate") == Some("tanh") => Unary::TanhGelu,
        "Gelu" => Unary::Gelu,
        "Exp" => Unary::Exp,
        "Sqrt" => Unary::Sqrt,
        "Neg" => Unary::Neg,
        "Abs" => Unary::Abs,
        "Reciprocal" => Unary::Reciprocal,
        "Sign" => Unary::Scalar(|x, _| if x == 0.0 { 0.0 } else { x.signum() }, 0.0),
        "Floor" => Unary::Scalar(|x, _| x.floor(), 0.0),
        "Ceil" => Unary::Scalar(|x, _| x.ceil(), 0.0),
        "Softplus" => Unary::Scalar(|x, _| softplus(x), 0.0),
        "Mish" => Unary::Scalar(|x, _| x * softplus(x).tanh(), 0.0),
        "Celu" => Unary::Scalar(|x, alpha| if x < 0.0 { alpha * (x / alpha).exp_m1() } else { x }, float("alpha", 1.0)),
        "ThresholdedRelu" => Unary::Scalar(|x, alpha| if x > alpha { x } else { 0.0 }, float("alpha", 1.0)),
        _ => return None,
    })
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn binary(node: &Node) -> Option<Binary> {
    // Before operator set 7, `axis` chose another way to broadcast.
    (matches!(node.inputs[..], [Some(_), Some(_)]) && node.attribute("axis").is_none()).then_some(())?;
    Some(match node.op.as_str() {
        "Add" | "Sum" => Binary::Add,
        "Sub" => Binary::Sub,
        "Mul" => Binary::Mul,
        "Div" => Binary::Div,
        "Pow" => Binary::Pow,
        "Min" => Binary::Min,
        "Max" => Binary::Max,
        "PRelu" => Binary::PRelu,
        _ => return None,
    })
}

fn other(network: &Network, node: &Node) -> Op {
    Op::Native(match node.op.as_str() {
        "If" | "Loop" => return Op::Control,
        // Operator set 8 had a Scan with a batch axis.
        "Scan" if network.opset() != 8 => return Op::Control,
        "Conv" | "ConvTranspose" | "Gemm" => layer::with_computed_weights,
        "MatMul" => matmul::matmul,
        "MaxPool" | "AveragePool" => pool::pool,
        "GlobalAveragePool" | "ReduceMean" | "ReduceSum" => reduce::sum,
        "ArgMax" | "ArgMin" => reduce::position_of_extreme,
        "Softmax" => normalize::softmax,
        "LayerNormalization" => normalize::layer_norm,
        "BatchNormalization" => normalize::batch_norm,
        "InstanceNormalization" | "GroupNormalization" => normalize::group_norm,
        "LRN" => normalize::response_norm,
        "LSTM" | "GRU" | "RNN" if recurrent::is_usual(node) => recurrent::recur,
        "Resize" | "Upsample" if node.text("coordinate_transformation_mode") != Some("tf_crop_and_resize") => {
            resize::resize
        }
        "NonMaxSuppression" => boxes::suppress,
        "RoiAlign" => regions::align,
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" => random::draw,
        "Bernoulli" => random::bernoulli,
        "Multinomial" => random::multinomial,
        "QuantizeLinear" => conversions::quantize,
        "DequantizeLinear" => conversions::dequantize,
        "DynamicQuantizeLinear" => conversions::quantize_over_extent,
        "Pad" => blocks::pad,
        "Tile" => blocks::tile,
        "DepthToSpace" | "SpaceToDepth" => blocks::regroup,
        "Transpose" => movers::transpose,
        "Concat" => movers::concat,
        "Gather" => movers::gather_node,
        "Slice" => movers::slice,
        "Split" => movers::split,
        "Expand" => movers::expand,
        "Where" => movers::choose,
        "Identity" | "Dropout" => shapes::identity,
        "Cast" | "CastLike" => shapes::cast,
        "Reshape" => shapes::reshape,
        "Flatten" => shapes::flatten,
        "Squeeze" => shapes::squeeze,
        "Unsqueeze" => shapes::unsqueeze,
        "Shape" => shapes::shape,
        "Size" => shapes::size,
        "ConstantOfShape" => shapes::constant_of_shape,
        "Range" => integers::range,
        "Mod" | "Not" | "And" | "Or" | "Xor" => integers::arithmetic,
        "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => integers::compare,
        _ => return Op::Foreign,
    })
}
