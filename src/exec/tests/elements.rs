//! Elementwise operators, reductions and movers against plain references, in both layouts.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use ndarray::{Axis, Slice};

use super::*;
use crate::scheme::{Range, Scheme};
use kernels::pointwise::Unary;

fn random_shape(rng: &mut Rng) -> Vec<usize> {
    let rank = rng.usize(1..=4);
    (0..rank).map(|_| rng.usize(1..=[5000, 90, 24, 11][rank - 1])).collect()
}

/// From a series without cancellation.
fn erf(x: f64) -> f64 {
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    if x.abs() > 6.0 { x.signum() } else { FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>() }
}

#[test]
fn functions_match_their_definition() {
    type Reference = fn(f64) -> f64;
    let cases: [(&str, Reference); 10] = [
        ("Relu", |x| x.max(0.0)),
        ("LeakyRelu", |x| x.max(0.01 * x)),
        ("Elu", |x| if x < 0.0 { x.exp_m1() } else { x }),
        ("Sigmoid", |x| 1.0 / (1.0 + (-x).exp())),
        ("HardSwish", |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        ("Tanh", f64::tanh),
        ("Erf", erf),
        ("Gelu", |x| x * (1.0 + erf(x / SQRT_2)) / 2.0),
        ("Exp", f64::exp),
        ("Softplus", |x| x.exp().ln_1p()),
    ];
    let mut rng = Rng::with_seed(0);
    let x = Tensor::vector((0..3001).map(|_| (rng.f32() - 0.5) * 176f32.powf(rng.f32() * 2.0 - 1.0)).collect());
    for (op, reference) in cases {
        assert_close(&run_node(op, &[Fed::Live(&x, false)], &[]), &doubles(&x).mapv(reference), 5e-7, op);
    }
    let cubic = |x: f64| x * (1.0 + (FRAC_2_SQRT_PI / SQRT_2 * (x + 0.044715 * x * x * x)).tanh()) / 2.0;
    let got = run_node("Gelu", &[Fed::Live(&x, false)], &[("approximate", Attribute::Text("tanh".to_owned()))]);
    assert_close(&got, &doubles(&x).mapv(cubic), 5e-7, "Gelu by tanh");
}

#[test]
fn functions_keep_nan_and_saturate() {
    let infinity = f32::INFINITY;
    let x = Tensor::vector(vec![f32::NAN, -infinity, f32::MIN, f32::MAX, infinity]);
    let cases = [
        ("Exp", [0.0, 0.0, infinity, infinity]),
        ("Sigmoid", [0.0, 0.0, 1.0, 1.0]),
        ("Tanh", [-1.0, -1.0, 1.0, 1.0]),
        ("Erf", [-1.0, -1.0, 1.0, 1.0]),
        ("Relu", [0.0, 0.0, f32::MAX, infinity]),
    ];
    for (op, expected) in cases {
        let got = try_node(op, &[Fed::Live(&x, false)], &[]).unwrap();
        assert!(got.to_f32()[0].is_nan() && got.to_f32()[1..] == expected, "{op} gives {got:?}");
    }
}

#[test]
fn rounding_gives_the_bits_of_quantizing_and_dequantizing() {
    let mut rng = Rng::with_seed(0);
    for scheme in [Scheme::QAsymmU8, Scheme::QAsymmS8, Scheme::QSymmS8, Scheme::QSymmS16, Scheme::QAsymmU16] {
        let params = scheme.params(Range::of(-rng.f32(), 3.0 * rng.f32())).unwrap();
        let ties = (-300..300).map(|code| (code as f32 + 0.5) * params.scale);
        let mut values: Vec<_> = ties.chain((0..999).map(|_| 8.0 * rng.f32() - 4.0)).collect();
        let expected: Vec<_> = values.iter().map(|&value| params.dequantize(params.quantize(value))).collect();
        Unary::Round(params).apply(&mut values);
        assert_eq!(Tensor::vector(values), Tensor::vector(expected), "{params:?}");
    }
}

#[test]
fn binary_operators_broadcast() {
    type Reference = fn(f64, f64) -> f64;
    let cases: [(&str, Reference); 6] = [
        ("Add", |a, b| a + b),
        ("Sub", |a, b| a - b),
        ("Mul", |a, b| a * b),
        ("Div", |a, b| a / b),
        ("Max", f64::max),
        ("PRelu", |a, b| if a < 0.0 { a * b } else { a }),
    ];
    for (seed, (op, reference)) in (0..150).zip(cases.into_iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let shape = random_shape(&mut rng);
        let [a, b] = [(); 2].map(|()| {
            let start = if rng.bool() { 0 } else { rng.usize(..=shape.len()) };
            let own: Vec<_> = shape[start..].iter().map(|&size| if rng.u8(..4) == 0 { 1 } else { size }).collect();
            random(&mut rng, &own)
        });
        let (left, right) = (doubles(&a), doubles(&b));
        let joint = (&left + &right).raw_dim();
        let expected = ndarray::Zip::from(left.broadcast(joint.clone()).unwrap()).and(right.broadcast(joint).unwrap());
        let got = run_node(op, &[Fed::Live(&a, rng.bool()), Fed::Live(&b, rng.bool())], &[]);
        assert_close(&got, &expected.map_collect(|&a, &b| reference(a, b)), 1e-6, (op, a.shape(), b.shape()));
    }
}

#[test]
fn means_softmax_and_layer_norm_match_their_definition() {
    let mean = |x: &ArrayD<f64>, axes: std::ops::Range<usize>| {
        axes.fold(x.clone(), |x, axis| x.mean_axis(Axis(axis)).unwrap().insert_axis(Axis(axis)))
    };
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let shape = random_shape(&mut rng);
        let (tensor, axis) = (random(&mut rng, &shape), rng.usize(..shape.len()));
        let (x, fed, case) = (doubles(&tensor), Fed::Live(&tensor, rng.bool()), (seed, &shape, axis));
        let along = [("axis", Attribute::Int(axis as i64))];

        let axes = axis..rng.usize(axis..shape.len()) + 1;
        let listed = Tensor::vector(axes.clone().map(|axis| axis as i64).collect());
        assert_close(&run_node("ReduceMean", &[fed, Fed::Constant(&listed)], &[]), &mean(&x, axes), 1e-6, case);

        let softmax = x.exp() / mean(&x.exp(), axis..axis + 1) / shape[axis] as f64;
        let got = run_node("Softmax", &[fed], &along);
        assert_close(
            &Tensor::vector(vec![1f32; got.count()]).reshaped(&shape[..]),
            &(softmax / doubles(&got)),
            1e-6,
            case,
        );

        let (scale, bias) = (random(&mut rng, &shape[axis..]), random(&mut rng, &shape[axis..]));
        let centred = &x - mean(&x, axis..shape.len());
        let normal = &centred / (mean(&centred.pow2(), axis..shape.len()) + 1e-5).sqrt();
        let got = run_node("LayerNormalization", &[fed, Fed::Constant(&scale), Fed::Constant(&bias)], &along);
        assert_close(&got, &(normal * doubles(&scale) + doubles(&bias)), 2e-5, case);
    }
}

#[test]
fn movers_match_ndarray() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let shape = random_shape(&mut rng);
        let (tensor, axis) = (random(&mut rng, &shape), rng.usize(..shape.len()));
        let (x, fed, size) = (doubles(&tensor), Fed::Live(&tensor, rng.bool()), shape[axis]);
        let check = |op, others: &[&[i64]], attributes: &[_], expected: ArrayViewD<'_, f64>| {
            let others: Vec<_> = others.iter().map(|list| Tensor::vector(list.to_vec())).collect();
            let fed: Vec<_> = [fed].into_iter().chain(others.iter().map(Fed::Constant)).collect();
            assert_close(&try_node(op, &fed, attributes).unwrap(), &expected.to_owned(), 0.0, (op, seed));
        };
        let along = [("axis", Attribute::Int(axis as i64))];

        let mut order: Vec<_> = (0..shape.len()).collect();
        rng.shuffle(&mut order);
        check("Transpose", &[], &[("perm", ints(&order))], x.view().permuted_axes(&order[..]));

        let (start, step) = (rng.usize(..size) as isize, rng.isize(1..=3));
        let bounds = |end, step: isize| [[start as i64], [end], [axis as i64], [step as i64]];
        check(
            "Slice",
            &bounds(i64::MAX, step).each_ref().map(|list| &list[..]),
            &[],
            x.slice_axis(Axis(axis), Slice::new(start, None, step)),
        );
        check(
            "Slice",
            &bounds(i64::MIN, -step).each_ref().map(|list| &list[..]),
            &[],
            x.slice_axis(Axis(axis), Slice::new(0, Some(start + 1), -step)),
        );
        check("Gather", &[&[-1, start as i64]], &along, x.select(Axis(axis), &[size - 1, start as usize]).view());

        let twice = ndarray::concatenate(Axis(axis), &[x.view(), x.view()]).unwrap();
        let per_axis = |here, elsewhere| (0..shape.len()).map(move |each| if each == axis { here } else { elsewhere });
        check("Tile", &[&Vec::from_iter(per_axis(2, 1))], &[], twice.view());
        let pads = Vec::from_iter(per_axis(0, 0).chain(per_axis(size as i64, 0)));
        check("Pad", &[&pads], &[("mode", Attribute::Text("wrap".to_owned()))], twice.view());
        assert_close(&try_node("Concat", &[fed, Fed::Live(&tensor, rng.bool())], &along).unwrap(), &twice, 0.0, seed);

        let flat = [shape[0], shape.get(1).copied().unwrap_or(1), shape.iter().skip(2).product()];
        check("Reshape", &[&flat.map(|size| size as i64)], &[], x.to_shape(&flat[..]).unwrap().view());
    }
}
