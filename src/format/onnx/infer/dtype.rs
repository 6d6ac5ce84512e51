//! The type of each operator's outputs.

use crate::format::onnx::attribute::{SPARSE_VALUE, constant, sparse_dtype};
use crate::format::onnx::tensor::{STRING, dtype_of_code};
use crate::ir::{Attribute, Kind, Node};
use crate::tensor::DType::{self, Bool, F32, I32, I64, U8};

/// What a value holds.
#[derive(Clone, Copy)]
pub enum Type {
    Tensor(DType),
    /// A sequence or an optional, with the element type of the tensors inside.
    Container(DType),
}

impl Type {
    pub fn element(self) -> DType {
        let (Self::Tensor(dtype) | Self::Container(dtype)) = self;
        dtype
    }
}

/// A node, with the types of all values.
struct Typed<'a>(&'a Node, &'a [Option<Type>]);

impl Typed<'_> {
    fn whole(&self, slot: usize) -> Option<Type> {
        self.1[self.0.input(slot)?.0]
    }

    fn input(&self, slot: usize) -> Option<DType> {
        self.whole(slot).map(Type::element)
    }

    fn attribute(&self, name: &str) -> Option<DType> {
        self.0.int(name).filter(|&code| code > 0).map(dtype_of_code)
    }
}

/// `types` is indexed by value. Outputs that come from bodies are left to the caller.
pub fn of_output(node: &Node, slot: usize, types: &[Option<Type>], opset: i64) -> Option<Type> {
    let typed = Typed(node, types);
    match (node.domain.as_str(), node.op.as_str()) {
        ("", "Identity") => typed.whole(0),
        ("", "SequenceEmpty") => Some(Type::Container(typed.attribute("dtype").unwrap_or(F32))),
        ("", "SequenceConstruct" | "SequenceErase" | "SequenceInsert" | "SplitToSequence" | "Optional") => {
            typed.input(0).map(Type::Container)
        }
        // Whether it unwraps a tensor or a sequence is not tracked, but its readers need only the element type.
        ("", "OptionalGetElement") => match types[node.output(slot)?.0] {
            None => typed.input(0).map(Type::Container),
            declared => declared,
        },
        ("", "Dropout") if slot == 1 && opset >= 10 => Some(Type::Tensor(Bool)),
        ("", _) => standard(&typed, slot).map(Type::Tensor),
        ("com.microsoft", _) => microsoft(&typed, slot).map(Type::Tensor),
        ("ai.onnx.ml", _) => classical(&typed, slot).map(Type::Tensor),
        _ => None,
    }
}

fn standard(typed: &Typed, slot: usize) -> Option<DType> {
    let node = typed.0;
    match (node.op.as_str(), slot) {
        ("And" | "Or" | "Xor" | "Not" | "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual", _)
        | ("IsInf" | "IsNaN" | "OptionalHasElement" | "RegexFullMatch", _) => Some(Bool),
        ("ArgMax" | "ArgMin" | "NonMaxSuppression" | "NonZero" | "SequenceLength" | "Shape" | "Size", _)
        | ("MaxPool" | "StringSplit" | "TopK" | "Unique", 1..) => Some(I64),
        ("ConvInteger" | "MatMulInteger", _) => Some(I32),
        ("TfIdfVectorizer", _) | ("DynamicQuantizeLinear", 1) => Some(F32),
        ("DynamicQuantizeLinear" | "ImageDecoder" | "Unpack", _) => Some(U8),
        ("Cast" | "BitCast", _) => typed.attribute("to"),
        ("Constant", _) => match node.attributes.first()? {
            (name, Attribute::Opaque(sparse)) if name == SPARSE_VALUE => sparse_dtype(sparse),
            (name, _) if name.starts_with("value_string") => Some(STRING),
            (_, value) => constant(value).map(|tensor| tensor.dtype()),
        },
        ("ConstantOfShape", _) => node.attribute("value").map_or(Some(F32), |value| Some(constant(value)?.dtype())),
        ("Bernoulli" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _) => {
            typed.attribute("dtype").or(typed.input(0))
        }
        ("RandomNormal" | "RandomUniform", _) => typed.attribute("dtype").or(Some(F32)),
        ("Multinomial", _) => typed.attribute("dtype").or(Some(I32)),
        ("BlackmanWindow" | "HammingWindow" | "HannWindow" | "MelWeightMatrix", _) => {
            typed.attribute("output_datatype").or(Some(F32))
        }
        ("LayerNormalization" | "SimplifiedLayerNormalization", 1..) => typed.attribute("stash_type").or(Some(F32)),
        ("QuantizeLinear", _) if node.input(2).is_some() => typed.input(2),
        ("QuantizeLinear", _) => typed.attribute("output_dtype").or(Some(U8)),
        ("DequantizeLinear", _) => typed.attribute("output_dtype").or(typed.input(1)),
        ("DequantizePacked", _) => typed.attribute("output_dtype"),
        ("Pack", _) => typed.attribute("output_type"),
        ("QLinearConv" | "QLinearMatMul", _) => typed.input(7),
        ("Where", _) => typed.input(1).or(typed.input(2)),
        ("CastLike" | "RMSNormalization" | "SimplifiedLayerNormalization", _) => typed.input(1),
        ("OneHot", _) | ("Attention", 2) => typed.input(2),
        ("BatchNormalization", 1..) => typed.input(3),
        ("LinearAttention", 1..) if node.input(3).is_some() => typed.input(3),
        // The operands have one type, so any of them tells it.
        ("Add" | "Sub" | "Mul" | "Div" | "MatMul" | "Gemm" | "Conv" | "ConvTranspose" | "PRelu" | "Concat", _) => {
            (0..node.inputs.len()).find_map(|slot| typed.input(slot))
        }
        _ => node.operator().filter(|operator| operator.kind != Kind::Control).and(typed.input(0)),
    }
}

fn microsoft(typed: &Typed, slot: usize) -> Option<DType> {
    match (typed.0.op.as_str(), slot) {
        ("EmbedLayerNormalization", 1) | ("MatMulInteger16", _) => Some(I32),
        ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 1 | 2) => Some(F32),
        ("QuantizeLinear" | "DequantizeLinear", _) => standard(typed, slot),
        ("QLinearConv", _) => typed.input(7),
        ("QGemm", _) if typed.0.input(8).is_some() => typed.input(8),
        ("QGemm", _) => Some(F32),
        ("QLinearConcat" | "QLinearWhere", _) => typed.input(1),
        ("EmbedLayerNormalization" | "GatherBlockQuantized" | "MatMulIntegerToFloat", _) => typed.input(2),
        ("QAttention", _) => typed.input(3),
        ("DynamicQuantizeMatMul" | "DynamicQuantizeLSTM" | "MatMulNBits" | "MatMulBnb4", _) => typed.input(0),
        (op, _) if op.starts_with("QLinear") || typed.0.kind() != Kind::Quantized => {
            typed.0.operator().and(typed.input(0))
        }
        _ => None,
    }
}

fn classical(typed: &Typed, slot: usize) -> Option<DType> {
    match (typed.0.op.as_str(), slot) {
        ("ArrayFeatureExtractor" | "Binarizer" | "Imputer" | "TreeEnsemble", _) => typed.input(0),
        ("FeatureVectorizer" | "Normalizer" | "OneHotEncoder" | "Scaler", _)
        | ("LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor", _)
        | ("LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier", 1) => Some(F32),
        ("LabelEncoder", _) if typed.0.attribute("values_floats").is_some() => Some(F32),
        ("LabelEncoder", _) if typed.0.attribute("values_int64s").is_some() => Some(I64),
        _ => None,
    }
}
