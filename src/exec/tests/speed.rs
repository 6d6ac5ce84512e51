//! A benchmark of one core: each network's speed beside the core's own peak. It checks no time.

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;

use super::*;
use crate::ir::Kind;
use crate::stats::Extent;

/// As in the binary, where its large pages matter.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Wants the extent of every value, as calibration does.
struct Extents(Vec<Extent>);

impl Observer for Extents {
    fn wants(&self, _: ValueId) -> bool {
        true
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        self.0[value.0].add(part.data);
    }
}

#[derive(Default)]
struct Shapes(HashMap<ValueId, Vec<usize>>);

impl Observer for Shapes {
    fn wants(&self, _: ValueId) -> bool {
        true
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        self.0.insert(value, part.shape.to_vec());
    }
}

/// The multiplications and additions of the convolutions and products, if they were done directly.
fn operations(network: &Network, shapes: &Shapes) -> usize {
    let count = |node: &Node| {
        let (input, output) = (shapes.0.get(&node.input(0)?)?, shapes.0.get(&node.output(0)?)?);
        Some(match network.linear(node) {
            Some(linear) if linear.is_transposed() => {
                input.iter().product::<usize>() * linear.rows() * linear.columns() / linear.group_inputs()
            }
            Some(linear) => output.iter().product::<usize>() * linear.columns(),
            None => output.iter().product::<usize>() * input.last()?,
        })
    };
    2 * network.nodes().filter(|node| node.kind() == Kind::Weighted).filter_map(count).sum::<usize>()
}

/// The shortest of several runs, in seconds, which is the least disturbed.
fn fastest(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..10).map(time).fold(f64::INFINITY, f64::min)
}

/// Enough independent multiply-adds to fill the core. Returns how many operations it did.
#[simd]
fn saturate<S: Simd, const CHAINS: usize>(simd: S) -> usize {
    const ROUNDS: usize = 100_000;
    let factor = f32x16::splat(simd, black_box(0.5));
    let mut sums = black_box([factor; CHAINS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = factor.mul_add(factor, *sum);
        }
    }
    black_box(sums);
    2 * kernels::LANES * CHAINS * ROUNDS
}

fn peak_gflops() -> f64 {
    let mut operations = 0;
    let seconds = fastest(|| {
        operations = kernels::with_simd!(simd => {
            if kernels::has_wide_registers(simd) { saturate::<_, 12>(simd) } else { saturate::<_, 6>(simd) }
        });
    });
    operations as f64 / seconds / 1e9
}

fn report(path: &str) {
    let peak = peak_gflops();
    for case in cases::folders("EXECUTOR_CASES") {
        let network = format::load(&case.join("model.onnx")).unwrap();
        let (program, sample) = (Program::new(&network).unwrap(), sample(cases::tensors(&case, "input").unwrap()));
        let mut shapes = Shapes::default();
        program.run(&sample, &mut shapes).unwrap();
        let samples = vec![sample; program.group_size()];
        let extents = |_| Extents(vec![Extent::default(); network.values.len()]);
        let mut extents: Vec<_> = samples.iter().map(extents).collect();
        let seconds = fastest(|| drop(program.run_group(&samples, &mut extents).unwrap())) / samples.len() as f64;
        let (name, gflops) =
            (case.file_name().unwrap().display(), operations(&network, &shapes) as f64 / seconds / 1e9);
        println!("{name} ({path}): {:.2} ms, {gflops:.0} GFLOP/s, peak {peak:.0} GFLOP/s", seconds * 1e3);
    }
}

#[test]
#[ignore = "a benchmark of the cases in the folder that EXECUTOR_CASES names"]
fn best_instructions() {
    report("best instructions");
}

#[test]
#[ignore = "a benchmark of the cases in the folder that EXECUTOR_CASES names"]
fn avx2_at_most() {
    limit_to_avx2(true);
    report("AVX2 at most");
    limit_to_avx2(false);
}
