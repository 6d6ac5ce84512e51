//! Elementwise functions, reductions and matrix products.

use super::{Results, Translator, is_set};
use crate::ir::Attribute::{Float, Int, Text};
use crate::ir::{Node, ValueId};
use crate::tensor::{DType, Tensor};

/// The ONNX operator with the same inputs and meaning.
fn twin(op: &str) -> Option<&'static str> {
    Some(match op {
        "ABS" => "Abs",
        "ADD" => "Add",
        "ADD_N" => "Sum",
        "CEIL" => "Ceil",
        "COS" => "Cos",
        "DIV" => "Div",
        "ELU" => "Elu",
        "EQUAL" => "Equal",
        "EXP" => "Exp",
        "FLOOR" => "Floor",
        "GREATER" => "Greater",
        "GREATER_EQUAL" => "GreaterOrEqual",
        "HARD_SWISH" => "HardSwish",
        "LESS" => "Less",
        "LESS_EQUAL" => "LessOrEqual",
        "LOG" => "Log",
        "LOGICAL_AND" => "And",
        "LOGICAL_NOT" => "Not",
        "LOGICAL_OR" => "Or",
        "LOGISTIC" => "Sigmoid",
        "LOG_SOFTMAX" => "LogSoftmax",
        "MAXIMUM" => "Max",
        "MINIMUM" => "Min",
        "MUL" => "Mul",
        "NEG" => "Neg",
        "POW" => "Pow",
        "PRELU" => "PRelu",
        "RANGE" => "Range",
        "RELU" => "Relu",
        "ROUND" => "Round",
        "SELECT_V2" => "Where",
        "SIGN" => "Sign",
        "SIN" => "Sin",
        "SQRT" => "Sqrt",
        "SUB" => "Sub",
        "TANH" => "Tanh",
        _ => return None,
    })
}

impl Translator {
    pub(super) fn arithmetic(&mut self, node: &Node) -> Results {
        let (x, dtype) = (node.input(0)?, self.dtype(node.output(0)?));
        if let Some(op) = twin(&node.op) {
            return Some(vec![self.typed(dtype, op, &node.input_values().collect::<Vec<_>>(), &[])]);
        }
        let result = match node.op.as_str() {
            "RELU6" | "RELU_N1_TO_1" | "RELU_0_TO_1" => {
                let bounds = self.network.clamp_bounds(node)?;
                let (min, max) = (self.number(bounds.min), self.number(bounds.max));
                self.op("Clip", &[x, min, max])
            }
            "LEAKY_RELU" => self.with("LeakyRelu", &[x], &[("alpha", Float(node.float("alpha")?))]),
            "GELU" => {
                let form = if is_set(node, "approximate") { "tanh" } else { "none" };
                self.with("Gelu", &[x], &[("approximate", Text(form.to_owned()))])
            }
            "SOFTMAX" => {
                let beta = node.float("beta")?;
                let scaled = if beta == 1.0 { x } else { self.by_number("Mul", x, beta) };
                self.along("Softmax", &[scaled], -1)
            }
            "SQUARE" => self.op("Mul", &[x, x]),
            "SQUARED_DIFFERENCE" => {
                let difference = self.op("Sub", &[x, node.input(1)?]);
                self.op("Mul", &[difference, difference])
            }
            "RSQRT" => {
                let root = self.op("Sqrt", &[x]);
                self.op("Reciprocal", &[root])
            }
            "NOT_EQUAL" => {
                let equal = self.typed(dtype, "Equal", &[x, node.input(1)?], &[]);
                self.op("Not", &[equal])
            }
            "FLOOR_DIV" => self.floor_quotient(x, node.input(1)?),
            "FLOOR_MOD" => {
                let quotient = self.floor_quotient(x, node.input(1)?);
                let multiple = self.op("Mul", &[quotient, node.input(1)?]);
                self.op("Sub", &[x, multiple])
            }
            "CAST" | "DEQUANTIZE" if node.op == "CAST" || self.dtype(x).is_float() => self.cast(x, dtype),
            "SELECT" => {
                // A vector of conditions picks along the first axis.
                let rank = self.network[node.input(1)?].rank().unwrap_or(0) as i64;
                let is_vector = self.network[x].rank() == Some(1) && rank > 1;
                let condition = if is_vector { self.listed("Unsqueeze", x, &Vec::from_iter(1..rank)) } else { x };
                self.typed(dtype, "Where", &[condition, node.input(1)?, node.input(2)?], &[])
            }
            "L2_NORMALIZATION" => {
                let norm = self.listed("ReduceL2", x, &[-1]);
                let divisor = self.by_number("Max", norm, 1e-6);
                self.op("Div", &[x, divisor])
            }
            "LOCAL_RESPONSE_NORMALIZATION" => self.local_response(node, x)?,
            "CUMSUM" => {
                let flags = ["exclusive", "reverse"].map(|flag| (flag, Int(is_set(node, flag).into())));
                self.with("CumSum", &[x, node.input(1)?], &flags)
            }
            "ARG_MAX" | "ARG_MIN" => {
                let attributes = [("axis", Int(self.constant_int(node, 1)?)), ("keepdims", Int(0))];
                let op = if node.op == "ARG_MAX" { "ArgMax" } else { "ArgMin" };
                let position = self.typed(DType::I64, op, &[x], &attributes);
                self.cast(position, dtype)
            }
            "TOPK_V2" => return self.top_k(node, x),
            "BATCH_MATMUL" => {
                let left = self.adjoint_if(is_set(node, "adj_x"), x)?;
                let right = self.adjoint_if(is_set(node, "adj_y"), node.input(1)?)?;
                self.op("MatMul", &[left, right])
            }
            "FULLY_CONNECTED" => self.dense(node, x)?,
            _ => self.reduction(node, x)?,
        };
        Some(vec![result])
    }

    pub(super) fn by_number(&mut self, op: &str, input: ValueId, number: f32) -> ValueId {
        let number = self.number(number);
        self.op(op, &[input, number])
    }

    /// Whether a linear layer's output has its input's leading axes, as the executor's has.
    pub(super) fn keeps_own_shape(&self, node: &Node) -> bool {
        let is_matrix = || node.input(0).is_some_and(|input| self.network[input].rank() == Some(2));
        node.op != "FULLY_CONNECTED" || is_set(node, "keep_num_dims") || is_matrix()
    }

    fn dense(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let weights = node.input(1).filter(|_| !is_set(node, "weights_format"))?;
        if let Some(linear) = self.network.linear(node) {
            let rows = self.value(DType::F32);
            self.nodes.push(Node { outputs: vec![Some(rows)], ..node.clone() });
            return Some(self.listed("Reshape", rows, &[-1, linear.rows() as i64]));
        }
        let width = self.size(weights, 1)?;
        let rows = if is_set(node, "keep_num_dims") { x } else { self.listed("Reshape", x, &[-1, width]) };
        let matrix = self.transposed(weights, &[1, 0]);
        let product = self.op("MatMul", &[rows, matrix]);
        Some(node.input(2).map_or(product, |bias| self.op("Add", &[product, bias])))
    }

    fn adjoint_if(&mut self, wanted: bool, matrices: ValueId) -> Option<ValueId> {
        if !wanted {
            return Some(matrices);
        }
        let rank = self.network[matrices].rank().filter(|&rank| rank >= 2)? as i64;
        Some(self.transposed(matrices, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>()))
    }

    fn floor_quotient(&mut self, dividend: ValueId, divisor: ValueId) -> ValueId {
        if self.dtype(dividend).is_float() {
            let quotient = self.op("Div", &[dividend, divisor]);
            return self.op("Floor", &[quotient]);
        }
        let remainder = self.op("Mod", &[dividend, divisor]);
        let multiple = self.op("Sub", &[dividend, remainder]);
        self.op("Div", &[multiple, divisor])
    }

    fn reduction(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let op = match node.op.as_str() {
            "MEAN" => "ReduceMean",
            "SUM" => "ReduceSum",
            "REDUCE_PROD" => "ReduceProd",
            "REDUCE_MAX" | "REDUCE_ANY" => "ReduceMax",
            "REDUCE_MIN" | "REDUCE_ALL" => "ReduceMin",
            _ => return None,
        };
        let axes = self.list(&self.constant_ints(node, 1)?);
        let attributes = [("keepdims", Int(is_set(node, "keep_dims").into())), ("noop_with_empty_axes", Int(1))];
        Some(self.with(op, &[x, axes], &attributes))
    }

    /// Sums each channel's neighbours with a band matrix.
    fn local_response(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let channels = self.size(x, 3).filter(|&channels| channels <= 4096)? as usize;
        let (radius, alpha) = (usize::try_from(node.int("radius")?).ok()?, node.float("alpha")?);
        let weight = |at: usize| if (at / channels).abs_diff(at % channels) <= radius { alpha } else { 0.0 };
        let band = self.constant(Tensor::from_vec([channels; 2], (0..channels * channels).map(weight).collect()));
        let squares = self.op("Mul", &[x, x]);
        let energy = self.op("MatMul", &[squares, band]);
        let base = self.by_number("Add", energy, node.float("bias")?);
        let divisor = self.by_number("Pow", base, node.float("beta")?);
        Some(self.op("Div", &[x, divisor]))
    }

    fn top_k(&mut self, node: &Node, x: ValueId) -> Results {
        let count = self.index_input(node, 1)?;
        let count = self.listed("Reshape", count, &[1]);
        let outputs = [self.value(self.dtype(x)), self.value(DType::I64)];
        self.nodes.push(self.network.make_node("TopK", &[x, count], &outputs));
        Some(vec![outputs[0], self.cast(outputs[1], self.dtype(node.output(1)?))])
    }
}
