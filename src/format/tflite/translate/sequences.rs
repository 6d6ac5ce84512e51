//! The operators of audio networks: spectra and recurrent layers.

use std::f64::consts::TAU;

use itertools::Itertools;

use super::{Results, Translator, is_set};
use crate::ir::Attribute::{Int, Text};
use crate::ir::{Attribute, Node, ROUNDS_STATE, ValueId};
use crate::tensor::{DType, Tensor};

/// The spectrum is a matrix product, whose size grows with the square of this.
const LONGEST_TRANSFORM: i64 = 4096;
const RELU: i64 = 1;
const TANH: i64 = 4;

impl Translator {
    /// A complex result has no value of its own, only its two parts.
    pub(super) fn sequence(&mut self, node: &Node) -> Results {
        let x = node.input(0)?;
        let parts = match (node.op.as_str(), self.complex.get(&x).copied()) {
            ("UNIDIRECTIONAL_SEQUENCE_LSTM", _) => return Some(vec![self.lstm(node, x)?]),
            ("UNIDIRECTIONAL_SEQUENCE_RNN", _) => return Some(vec![self.rnn(node, x)?]),
            ("RNN", _) => {
                let steps = self.listed("Unsqueeze", x, &[1]);
                let states = self.rnn(node, steps)?;
                return Some(vec![self.listed("Squeeze", states, &[1])]);
            }
            ("REAL", Some([real, _])) => return Some(vec![real]),
            ("IMAG", Some([_, imaginary])) => return Some(vec![imaginary]),
            ("COMPLEX_ABS", Some(parts)) => {
                let squares = parts.map(|part| self.op("Mul", &[part, part]));
                let power = self.op("Add", &squares);
                return Some(vec![self.op("Sqrt", &[power])]);
            }
            ("RFFT2D", _) => self.spectrum(node, x)?,
            ("RESHAPE" | "SQUEEZE" | "EXPAND_DIMS", Some([real, imaginary])) => {
                [self.reshape(node, real)?, self.reshape(node, imaginary)?]
            }
            _ => return None,
        };
        self.complex.insert(node.output(0)?, parts);
        Some(Vec::new())
    }

    /// The transform of single rows, which is how converters write a one-dimensional one.
    fn spectrum(&mut self, node: &Node, x: ValueId) -> Option<[ValueId; 2]> {
        let [1, length @ 1..=LONGEST_TRANSFORM] = self.constant_ints(node, 1)?[..] else { return None };
        let last = self.network[x].rank()?.checked_sub(1)?;
        (self.size(x, last.checked_sub(1)?)? == 1).then_some(())?;
        let (samples, bins) = (self.size(x, last)?.min(length), length / 2 + 1);
        let frame = self.part(x, -1, 0, samples);
        Some([f64::cos, f64::sin].map(|wave| {
            let weight = |(sample, bin)| wave(-TAU * (sample * bin % length) as f64 / length as f64) as f32;
            let basis = (0..samples).cartesian_product(0..bins).map(weight).collect();
            let basis = self.constant(Tensor::from_vec([samples as usize, bins as usize], basis));
            self.op("MatMul", &[frame, basis])
        }))
    }

    /// The plain form, without peepholes, projection or layer norm, from a state of zeros.
    fn lstm(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let is_plain = [9, 10, 11, 16, 17, 20, 21, 22, 23].into_iter().all(|slot| node.input(slot).is_none());
        (is_plain && node.int("activation")? == TANH).then_some(())?;
        let cells = self.size(node.input(1)?, 0)?;
        // TFLite's gates are input, forget, cell and output; ONNX's are input, output, forget and cell.
        let mut gates = |first: usize| {
            let gates: Vec<_> = [0, 3, 1, 2].into_iter().map(|gate| node.input(first + gate)).collect::<Option<_>>()?;
            gates.iter().all(|&gate| self.dtype(gate) == DType::F32).then_some(())?;
            let stacked = self.along("Concat", &gates, 0);
            Some(self.listed("Unsqueeze", stacked, &[0]))
        };
        let (weights, recurrent, bias) = (gates(1)?, gates(5)?, gates(12)?);
        let biases = self.listed("Pad", bias, &[0, 0, 0, 4 * cells]);
        let own =
            ["cell_clip", ROUNDS_STATE].into_iter().filter_map(|name| Some((name, node.attribute(name)?.clone())));
        let attributes = own.chain([("hidden_size", Int(cells))]).collect_vec();
        Some(self.recur(node, "LSTM", [x, weights, recurrent, biases], &attributes))
    }

    /// From a state of zeros.
    fn rnn(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let function = match node.int("activation")? {
            RELU => "Relu",
            TANH => "Tanh",
            _ => return None,
        };
        let cells = self.size(node.input(1)?, 0)?;
        let [weights, recurrent, bias] =
            [node.input(1)?, node.input(2)?, node.input(3)?].map(|given| self.listed("Unsqueeze", given, &[0]));
        let biases = self.listed("Pad", bias, &[0, 0, 0, cells]);
        let attributes = [("hidden_size", Int(cells)), ("activations", Text(function.to_owned()))];
        Some(self.recur(node, "RNN", [x, weights, recurrent, biases], &attributes))
    }

    /// ONNX's recurrent operator, which has the steps first, and an axis for its one direction.
    fn recur(&mut self, node: &Node, op: &str, mut inputs: [ValueId; 4], attributes: &[(&str, Attribute)]) -> ValueId {
        let swap_batch =
            |this: &mut Self, x| if is_set(node, "time_major") { x } else { this.transposed(x, &[1, 0, 2]) };
        inputs[0] = swap_batch(self, inputs[0]);
        let states = self.with(op, &inputs, attributes);
        let states = self.listed("Squeeze", states, &[1]);
        swap_batch(self, states)
    }
}
