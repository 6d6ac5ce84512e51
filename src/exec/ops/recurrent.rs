//! LSTM, GRU and RNN.

use std::ops::Range;

use super::elementwise::round_over_extent;
use super::movers::permute;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome};
use crate::exec::kernels::gemm::{Packed, Rows, Start, Strided};
use crate::exec::kernels::pointwise::{Binary, Other, Unary};
use crate::format::onnx::texts;
use crate::ir::{Node, ROUNDS_STATE};
use crate::tensor::Tensor;

/// Whether [`recur`] can run the node.
pub fn is_usual(node: &Node) -> bool {
    node.int("input_forget").unwrap_or(0) == 0 && activations(node).is_some()
}

/// The functions of each direction: that of the gates, then that of the candidate, then that of an LSTM's output.
fn activations(node: &Node) -> Option<Vec<Vec<Unary>>> {
    let defaults: &[_] = match node.op.as_str() {
        "RNN" => &[Unary::Tanh],
        "GRU" => &[Unary::Sigmoid, Unary::Tanh],
        _ => &[Unary::Sigmoid, Unary::Tanh, Unary::Tanh],
    };
    let names = texts(node, "activations");
    if names.is_empty() {
        return Some(vec![defaults.to_vec(); 2]);
    }
    // A function takes the next of each parameter that it has.
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| node.floats(name).unwrap_or_default().iter().copied());
    let function = |name: &String| {
        Some(match name.to_lowercase().as_str() {
            "sigmoid" => Unary::Sigmoid,
            "tanh" => Unary::Tanh,
            "relu" => Unary::Clamp(0.0, f32::INFINITY),
            "softsign" => Unary::Scalar(|x, _| x / (1.0 + x.abs()), 0.0),
            "leakyrelu" => Unary::LeakyRelu(alphas.next()?),
            "hardsigmoid" => Unary::HardSigmoid { alpha: alphas.next()?, beta: betas.next()? },
            _ => return None,
        })
    };
    let functions: Vec<_> = names.iter().map(function).collect::<Option<_>>()?;
    let directions = if node.text("direction") == Some("bidirectional") { 2 } else { 1 };
    (functions.len() >= directions * defaults.len()).then(|| functions.chunks(defaults.len()).map(Vec::from).collect())
}

/// The weights and bias of one or more gates, for one direction.
struct Gates<'a> {
    matrix: Packed,
    depth: usize,
    bias: &'a [f32],
}

impl<'a> Gates<'a> {
    /// `rows` counts over all directions.
    fn new(weights: &[f32], depth: usize, rows: Range<usize>, bias: &'a [f32]) -> Self {
        let (data, starts) = (bytemuck::cast_slice(&weights[rows.start * depth..]), Vec::from_iter(0..depth));
        let matrix = Strided { data, rows: &starts, width: rows.len(), column_stride: depth };
        Self { matrix: Packed::new(matrix, Buffer::scratch), depth, bias }
    }

    fn apply(&self, rows: &[f32]) -> Vec<f32> {
        let (starts, width) = (Vec::from_iter((0..rows.len()).step_by(self.depth)), self.matrix.width());
        let mut out = vec![0.0; starts.len() * width];
        let run = 0..self.depth;
        let left = Rows { data: rows, starts: &starts, runs: std::slice::from_ref(&run) };
        self.matrix.multiply(left, Start::Bias(self.bias), &mut out, width, Default::default());
        out
    }
}

/// The recurrence of one direction: how a time step updates the state.
enum Cell<'a> {
    Plain(Gates<'a>),
    /// TFLite's form limits the memory to `cell_clip`.
    Lstm {
        gates: Gates<'a>,
        peepholes: Option<&'a [f32]>,
        cell_clip: f32,
        rounds_state: bool,
    },
    Gru {
        update_and_reset: Gates<'a>,
        candidate: Gates<'a>,
        resets_late: bool,
    },
}

impl Cell<'_> {
    /// `fed` is the input times its weights, for every gate. `clip` limits what goes into a gate's function.
    fn step(&self, functions: &[Unary], clip: Option<f32>, fed: &[f32], hidden: &mut [f32], memory: &mut [f32]) {
        let size = hidden.len();
        let activate = |which: usize, sums: &mut [f32]| {
            clip.into_iter().for_each(|clip| Unary::Clamp(-clip, clip).apply(sums));
            functions[which].apply(sums);
        };
        let (Self::Plain(gates) | Self::Lstm { gates, .. } | Self::Gru { update_and_reset: gates, .. }) = self;
        if let Self::Lstm { rounds_state: true, .. } = self {
            round_over_extent(hidden);
        }
        let mut sums = gates.apply(hidden);
        let (fed, fed_later) = fed.split_at(sums.len());
        Binary::Add.apply(&mut sums, Other::Each(fed), false);
        match self {
            Self::Plain(_) => {
                hidden.copy_from_slice(&sums);
                activate(0, hidden);
            }
            // The gates come in the order input, output, forget, cell.
            Self::Lstm { peepholes, cell_clip, .. } => {
                let open = |gate: usize, sums: &mut [f32], memory: &[f32]| {
                    let sums = &mut sums[gate * size..][..size];
                    if let Some(peepholes) = peepholes {
                        (0..size).for_each(|i| sums[i] += peepholes[gate * size + i] * memory[i]);
                    }
                    activate(0, sums);
                };
                open(0, &mut sums, memory);
                open(2, &mut sums, memory);
                activate(1, &mut sums[3 * size..]);
                (0..size).for_each(|i| memory[i] = sums[2 * size + i] * memory[i] + sums[i] * sums[3 * size + i]);
                Unary::Clamp(-cell_clip, *cell_clip).apply(memory);
                open(1, &mut sums, memory);
                hidden.copy_from_slice(memory);
                functions[2].apply(hidden);
                Binary::Mul.apply(hidden, Other::Each(&sums[size..2 * size]), false);
            }
            Self::Gru { candidate, resets_late, .. } => {
                activate(0, &mut sums);
                let (update, reset) = sums.split_at(size);
                let gated = |values: &[f32]| Vec::from_iter(values.iter().zip(reset).map(|(value, gate)| value * gate));
                let mut new =
                    if *resets_late { gated(&candidate.apply(hidden)) } else { candidate.apply(&gated(hidden)) };
                Binary::Add.apply(&mut new, Other::Each(fed_later), false);
                activate(1, &mut new);
                (0..size).for_each(|i| hidden[i] = (1.0 - update[i]) * new[i] + update[i] * hidden[i]);
            }
        }
    }
}

/// The sizes of a recurrent node's tensors.
#[derive(Clone, Copy)]
struct Sizes {
    steps: usize,
    batch: usize,
    inputs: usize,
    directions: usize,
    hidden: usize,
    /// The width of all gates of one direction together.
    rows: usize,
}

pub fn recur(call: &mut Call<'_>) -> Result<Outcome> {
    let batch_first = call.flag("layout", false);
    let time_first =
        |array: &Array| if batch_first && array.rank() == 3 { permute(array, &[1, 0, 2]) } else { Ok(array.clone()) };
    let input = time_first(call.input(0)?)?;
    let Sizes { steps, batch, inputs, directions, hidden, rows } = sizes(call, &input)?;
    let filled = |array: Option<Array>, shape: &[usize]| match array {
        Some(array) if array.shape() == shape => Ok(array.arranged(false)?.floats()?.into_owned()),
        Some(array) => bail!("an input has the shape {:?} where {shape:?} is needed", array.shape()),
        None => Ok(vec![0.0; Layout::standard(shape).checked_count()?]),
    };
    let state = |slot| filled(call.optional(slot)?.map(time_first).transpose()?, &[directions, batch, hidden]);
    let (mut states, mut memories) = (state(5)?, state(6)?);
    let biases = filled(call.optional(3)?.cloned(), &[directions, 2 * rows])?;
    let peepholes =
        call.optional(7)?.map(|given| filled(Some(given.clone()), &[directions, 3 * hidden])).transpose()?;
    let (functions, clip) =
        (activations(call.node).unwrap_or_default(), call.node.float("clip").filter(|&it| it > 0.0));
    let lengths = call.list(4, "")?.unwrap_or_else(|| vec![steps as i64; batch]);
    if lengths.len() != batch || lengths.iter().any(|length| !(0..=steps as i64).contains(length)) {
        bail!("the sequence lengths {lengths:?} do not fit {batch} sequences of {steps} steps");
    }
    let mut history = filled(None, &[steps, directions, batch, hidden])?;

    let (input, feeding, recurring) =
        (input.arranged(false)?, call.input(1)?.arranged(false)?, call.input(2)?.arranged(false)?);
    let (input, feeding, recurring) = (input.floats()?, feeding.floats()?, recurring.floats()?);
    for (direction, bias) in biases.chunks(2 * rows).enumerate() {
        let first = direction * rows;
        let fed = Gates::new(&feeding, inputs, first..first + rows, bias).apply(&input);
        let gates = |from: usize, to| Gates::new(&recurring, hidden, first + from..first + to, &bias[rows + from..]);
        let cell = match call.node.op.as_str() {
            "RNN" => Cell::Plain(gates(0, rows)),
            "LSTM" => Cell::Lstm {
                gates: gates(0, rows),
                peepholes: peepholes.as_ref().map(|all| &all[direction * 3 * hidden..]),
                cell_clip: call.node.float("cell_clip").filter(|&clip| clip > 0.0).unwrap_or(f32::INFINITY),
                rounds_state: call.flag(ROUNDS_STATE, false),
            },
            _ => Cell::Gru {
                update_and_reset: gates(0, 2 * hidden),
                candidate: gates(2 * hidden, rows),
                resets_late: call.flag("linear_before_reset", false),
            },
        };
        let backwards = direction == 1 || call.node.text("direction") == Some("reverse");
        for (sequence, length) in lengths.iter().map(|&length| length as usize).enumerate() {
            let at = (direction * batch + sequence) * hidden;
            let (state, memory) = (&mut states[at..][..hidden], &mut memories[at..][..hidden]);
            for time in (0..length).map(|count| if backwards { length - 1 - count } else { count }) {
                cell.step(&functions[direction], clip, &fed[(time * batch + sequence) * rows..][..rows], state, memory);
                history[time * directions * batch * hidden + at..][..hidden].copy_from_slice(state);
            }
        }
    }
    let history = Array::from(Tensor::from_vec([steps, directions, batch, hidden], history));
    let last = |values| time_first(&Tensor::from_vec([directions, batch, hidden], values).into());
    Ok(vec![if batch_first { permute(&history, &[2, 0, 1, 3])? } else { history }, last(states)?, last(memories)?]
        .into())
}

fn sizes(call: &Call<'_>, input: &Array) -> Result<Sizes> {
    let gates = match call.node.op.as_str() {
        "RNN" => 1,
        "GRU" => 3,
        _ => 4,
    };
    let directions = if call.node.text("direction") == Some("bidirectional") { 2 } else { 1 };
    let (feeding, recurring) = (call.input(1)?.shape(), call.input(2)?.shape());
    match (input.shape(), recurring) {
        (&[steps, batch, inputs @ (1..)], &[count, rows, hidden @ (1..)])
            if (count, rows) == (directions, gates * hidden) && feeding == [directions, rows, inputs] =>
        {
            Layout::standard([steps, batch, rows]).checked_count()?;
            Ok(Sizes { steps, batch, inputs, directions, hidden, rows })
        }
        (input, _) => {
            bail!("the input of shape {input:?} does not fit weights of shapes {feeding:?} and {recurring:?}")
        }
    }
}
