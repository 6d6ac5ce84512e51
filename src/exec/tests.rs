//! The executor against plain references, and against stored results.

mod cases;
mod elements;
mod running;
mod speed;
mod windows;

use fastrand::Rng;
use fearless_simd::Level;
use ndarray::{ArrayD, ArrayViewD};

use super::*;
use crate::ir::{Attribute, Builder};

fn sample(inputs: Vec<Tensor>) -> Sample {
    Sample { name: "sample".to_owned(), graph: GraphId(0), inputs, label: None }
}

/// Values from -1 to 1.
fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product()).map(|_: usize| rng.f32() * 2.0 - 1.0).collect())
}

fn doubles(tensor: &Tensor) -> ArrayD<f64> {
    ArrayViewD::from_shape(tensor.shape(), &tensor.to_f32()).unwrap().mapv(f64::from)
}

fn ints(sizes: &[usize]) -> Attribute {
    Attribute::Ints(sizes.iter().map(|&size| size as i64).collect())
}

/// An input of a node under test.
#[derive(Clone, Copy)]
enum Fed<'a> {
    Constant(&'a Tensor),
    /// Arrives stored channels last, if the flag is set and the rank allows it.
    Live(&'a Tensor, bool),
}

fn try_node(op: &str, fed: &[Fed<'_>], attributes: &[(&str, Attribute)]) -> Result<Tensor> {
    let (mut builder, mut tensors) = (Builder::new(20), Vec::new());
    let mut add = |fed: &Fed<'_>| match *fed {
        Fed::Constant(tensor) => builder.constant("constant", tensor.clone()),
        Fed::Live(tensor, true) if tensor.shape().len() > 2 => {
            let rank = tensor.shape().len();
            tensors.push(tensor.permuted(&[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>()));
            let stored = builder.input("stored", tensor.dtype(), tensors[tensors.len() - 1].shape());
            let back: Vec<_> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
            builder.node("input", "Transpose", &[stored], &[("perm", ints(&back))])
        }
        Fed::Live(tensor, _) => {
            tensors.push(tensor.clone());
            builder.input("input", tensor.dtype(), tensor.shape())
        }
    };
    let inputs: Vec<_> = fed.iter().map(&mut add).collect();
    let output = builder.node("tested", op, &inputs, attributes);
    builder.network[output].dtype = None;
    Ok(Program::new(&builder.finish(&[output]))?.run(&sample(tensors), &mut ())?.remove(0))
}

/// The node's result, after a check that the CPU's lesser instruction sets agree with its best one.
fn run_node(op: &str, fed: &[Fed<'_>], attributes: &[(&str, Attribute)]) -> Tensor {
    let under = |level| {
        kernels::FORCED.set(Some(level));
        let result = try_node(op, fed, attributes);
        kernels::FORCED.set(None);
        result.unwrap()
    };
    let best = under(Level::new());
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = Level::new().as_avx2() {
        assert!(under(Level::Avx2(avx2)) == best, "{op} {attributes:?} gives other bits with AVX2");
    }
    // The baseline may lack fused multiply-add.
    assert_close(&under(Level::baseline()), &doubles(&best), 1e-3, (op, "baseline"));
    best
}

/// `tolerance` is relative to one plus each expected value.
#[track_caller]
fn assert_close(got: &Tensor, expected: &ArrayD<f64>, tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(got.shape(), expected.shape(), "{case:?}");
    for (index, (got, expected)) in doubles(got).iter().zip(expected).enumerate() {
        let is_close = (got - expected).abs() <= tolerance * (1.0 + expected.abs());
        assert!(is_close, "element {index} is {got} instead of {expected} in {case:?}");
    }
}
