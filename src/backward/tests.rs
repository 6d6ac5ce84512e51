//! The backward pass against finite differences, and what it shows to a probe.

mod operators;
mod passes;

use fastrand::Rng;

use super::*;
use crate::exec::array::Layout;
use crate::ir::{Attribute, Builder};

/// Seeds every output with fixed random weights, and keeps what it is shown, in standard order.
#[derive(Default)]
struct Recorder {
    seeds_barriers: bool,
    barriers: Vec<ValueId>,
    gradients: BTreeMap<ValueId, Vec<f32>>,
}

fn output_weights(value: ValueId, count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(value.0 as u64);
    (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

impl Probe for Recorder {
    fn seed_output(&mut self, value: ValueId, output: &Tensor) -> Option<Vec<f32>> {
        Some(output_weights(value, output.count()))
    }

    fn seed_barrier(&mut self, value: ValueId, input: &Tensor) -> Option<Vec<f32>> {
        self.barriers.push(value);
        self.seeds_barriers.then(|| vec![1.0; input.count()])
    }

    fn observe(&mut self, value: ValueId, activation: View<'_>, gradient: View<'_>) {
        let form = |view: View<'_>| (view.shape.to_vec(), view.channels_last, view.offset, view.data.len());
        assert_eq!(form(activation), form(gradient));
        assert!(gradient.data.iter().all(|g| g.is_finite()));
        let stored = Array::from(Tensor::vector(gradient.data.to_vec()));
        let standard = stored.relabelled(Layout::new(gradient.shape, gradient.channels_last)).to_tensor().unwrap();
        assert!(self.gradients.insert(value, standard.to_f32().into_owned()).is_none(), "a value is shown twice");
    }
}

fn sample(inputs: Vec<Tensor>) -> Sample {
    Sample { name: "sample".to_owned(), graph: GraphId(0), inputs, label: None }
}

/// Values from `low` to `high` that all differ, in random order.
fn spaced(rng: &mut Rng, shape: &[usize], low: f32, high: f32) -> Tensor {
    let (count, shift) = (shape.iter().product::<usize>(), 0.1 + 0.8 * rng.f32());
    let mut values: Vec<_> =
        (0..count).map(|index| low + (high - low) * (index as f32 + shift) / count as f32).collect();
    rng.shuffle(&mut values);
    Tensor::from_vec(shape, values)
}

fn record(network: &Network, inputs: Vec<Tensor>, seeds_barriers: bool) -> Recorder {
    let mut recorder = Recorder { seeds_barriers, ..Recorder::default() };
    Backward::new(network).unwrap().run(&sample(inputs), &mut recorder).unwrap();
    recorder
}

/// The first input element whose gradient differs from the finite differences of the weighted outputs.
fn mismatch(network: &Network, inputs: &[Tensor], recorder: &Recorder, step: f32) -> Option<String> {
    let program = Program::new(network).unwrap();
    let loss = |slot: usize, index: usize, change: f32| -> f64 {
        let (mut inputs, mut values) = (inputs.to_vec(), inputs[slot].to_f32().into_owned());
        values[index] += change;
        inputs[slot] = Tensor::from_vec(inputs[slot].shape(), values);
        let outputs = program.run(&sample(inputs), &mut ()).unwrap();
        let weighted = |(output, &value): (&Tensor, &ValueId)| -> f64 {
            let weights = output_weights(value, output.count());
            output.to_f32().iter().zip(weights).map(|(&y, weight)| f64::from(y) * f64::from(weight)).sum()
        };
        outputs.iter().zip(program.outputs(GraphId(0))).map(weighted).sum()
    };
    for (slot, value) in network.main().inputs.iter().enumerate().filter(|&(_, &value)| network[value].is_f32()) {
        let mut indices = (0..inputs[slot].count()).collect_vec();
        Rng::with_seed(1).shuffle(&mut indices);
        for &index in indices.iter().take(100) {
            let got = recorder.gradients.get(value).map_or(0.0, |gradient| f64::from(gradient[index]));
            let [below, at, above] = [-step, 0.0, step].map(|change| loss(slot, index, change));
            // Next to a kink, only the difference on one side is right.
            let slopes = [(above - below) / 2.0, above - at, at - below].map(|rise| rise / f64::from(step));
            if !slopes.iter().any(|slope| (got - slope).abs() <= 3e-3 * (1.0 + slope.abs())) {
                return Some(format!("element {index} of input {slot} has the gradient {got}, not {}", slopes[0]));
            }
        }
    }
    None
}
