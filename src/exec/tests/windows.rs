//! Convolutions, products and pools of random shapes against their definitions.

use ndarray::{Dimension, IxDyn, indices};

use super::*;

/// A sliding window and what it slides over.
#[derive(Debug, Clone)]
struct Case {
    seed: u64,
    batch: usize,
    groups: usize,
    /// Channels per group.
    inputs: usize,
    outputs: usize,
    sizes: Vec<usize>,
    kernel: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
}

impl Case {
    fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let rank = rng.usize(1..=3);
        let mut draw = |count, low, high| (0..count).map(|_| rng.usize(low..=high)).collect::<Vec<_>>();
        let (kernel, dilations) = (draw(rank, 1, 5 - rank), draw(rank, 1, 2));
        let spare = draw(rank, 0, [24, 6, 2][rank - 1]);
        let sizes = (0..rank).map(|axis| kernel[axis] * dilations[axis] + spare[axis]).collect();
        let (strides, pads) = (draw(rank, 1, 2), draw(2 * rank, 0, 2));
        let (batch, groups, inputs, outputs) =
            (rng.usize(1..=2), rng.usize(1..=2), rng.usize(1..=5), rng.usize(1..=20));
        Self { seed, batch, groups, inputs, outputs, sizes, kernel, strides, dilations, pads }
    }

    fn square(kernel: usize, inputs: usize, outputs: usize, sizes: [usize; 2], pads: [usize; 4]) -> Self {
        let (sizes, pads, kernel, ones) = (sizes.to_vec(), pads.to_vec(), vec![kernel; 2], vec![1; 2]);
        Self {
            seed: 0,
            batch: 1,
            groups: 1,
            inputs,
            outputs,
            sizes,
            kernel,
            strides: ones.clone(),
            dilations: ones,
            pads,
        }
    }

    fn attributes(&self) -> Vec<(&'static str, Attribute)> {
        let lists = [
            ("kernel_shape", &self.kernel),
            ("strides", &self.strides),
            ("dilations", &self.dilations),
            ("pads", &self.pads),
        ];
        lists.map(|(name, list)| (name, ints(list))).to_vec()
    }

    fn output_sizes(&self, transposed: bool) -> Vec<usize> {
        let size = |axis: usize| {
            let (reach, pads) = (
                (self.kernel[axis] - 1) * self.dilations[axis] + 1,
                self.pads[axis] + self.pads[self.sizes.len() + axis],
            );
            match transposed {
                true => ((self.sizes[axis] - 1) * self.strides[axis] + reach).saturating_sub(pads),
                false => (self.sizes[axis] + pads - reach) / self.strides[axis] + 1,
            }
        };
        (0..self.sizes.len()).map(size).collect()
    }

    /// Each window, tap and the place under it, as positions in flattened `windows`, kernel and `under`.
    fn contacts(&self, windows: &[usize], under: &[usize]) -> Vec<(usize, usize, usize)> {
        let place = |window: &IxDyn, tap: &IxDyn| {
            (0..under.len()).try_fold(0, |flat, axis| {
                let at = (window[axis] * self.strides[axis] + tap[axis] * self.dilations[axis])
                    .checked_sub(self.pads[axis])?;
                (at < under[axis]).then_some(flat * under[axis] + at)
            })
        };
        let all = |shape: &[usize]| indices(shape).into_iter().enumerate().collect::<Vec<_>>();
        let pairs = itertools::iproduct!(all(windows), all(&self.kernel));
        pairs.filter_map(|((window, at), (tap, offset))| Some((window, tap, place(&at, &offset)?))).collect()
    }

    fn check_convolution(&self, transposed: bool, tolerance: f64) {
        let Self { batch, groups, inputs, outputs, .. } = *self;
        let (mut rng, sizes) = (Rng::with_seed(self.seed), self.output_sizes(transposed));
        let x = random(&mut rng, &[&[batch, groups * inputs], &self.sizes[..]].concat());
        let channels = if transposed { [groups * inputs, outputs] } else { [groups * outputs, inputs] };
        let (w, b) = (random(&mut rng, &[&channels[..], &self.kernel].concat()), random(&mut rng, &[groups * outputs]));
        let (xs, ws, bs) = (x.to_f32(), w.to_f32(), b.to_f32());

        let shape = [&[batch, groups * outputs], &sizes[..]].concat();
        let mut expected = ArrayD::from_shape_fn(shape, |index| f64::from(bs[index[1]]));
        let [before, after, taps] = [&self.sizes, &sizes, &self.kernel].map(|sizes| sizes.iter().product::<usize>());
        let contacts = if transposed { self.contacts(&self.sizes, &sizes) } else { self.contacts(&sizes, &self.sizes) };
        let sums = expected.as_slice_mut().unwrap();
        for (image, group, input, output) in itertools::iproduct!(0..batch, 0..groups, 0..inputs, 0..outputs) {
            let (from, to) = ((image * groups + group) * inputs + input, (image * groups + group) * outputs + output);
            let filter = if transposed {
                (group * inputs + input) * outputs + output
            } else {
                (group * outputs + output) * inputs + input
            };
            for &(window, tap, under) in &contacts {
                let (source, target) = if transposed { (window, under) } else { (under, window) };
                sums[to * after + target] += f64::from(xs[from * before + source]) * f64::from(ws[filter * taps + tap]);
            }
        }

        let mut attributes = self.attributes();
        attributes.push(("group", Attribute::Int(groups as i64)));
        let weights = if self.seed % 5 == 4 { Fed::Live(&w, true) } else { Fed::Constant(&w) };
        let fed = [Fed::Live(&x, rng.bool()), weights, Fed::Constant(&b)];
        assert_close(
            &run_node(if transposed { "ConvTranspose" } else { "Conv" }, &fed, &attributes),
            &expected,
            tolerance,
            self,
        );
    }
}

#[test]
fn convolutions_match_their_definition() {
    (0..60).for_each(|seed| Case::random(seed).check_convolution(false, 1e-5));
}

#[test]
fn transposed_convolutions_match_their_definition() {
    let cases = (100..160).map(Case::random).filter(|case| !case.output_sizes(true).contains(&0));
    cases.for_each(|case| case.check_convolution(true, 1e-5));
}

#[test]
fn depthwise_convolutions_match_their_definition() {
    for seed in 200..260 {
        let mut rng = Rng::with_seed(seed);
        Case { groups: rng.usize(2..=80), inputs: 1, outputs: rng.usize(1..=2), ..Case::random(seed) }
            .check_convolution(false, 1e-5);
    }
}

#[test]
fn convolutions_span_slabs_strips_and_blocks() {
    Case::square(2, 70, 83, [5, 4], [1; 4]).check_convolution(false, 2e-5);
    Case::square(1, 300, 112, [9, 8], [0; 4]).check_convolution(false, 2e-5);
}

#[test]
fn winograd_convolutions_match_their_definition() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let (sizes, pads) = ([(); 2].map(|()| rng.usize(3..=14)), [(); 4].map(|()| rng.usize(0..=2)));
        let case = Case::square(3, rng.usize(16..=34), rng.usize(16..=34), sizes, pads);
        Case { seed, batch: rng.usize(1..=3), ..case }.check_convolution(false, 2e-4);
    }
    // Too large to keep transformed, and too deep for one slab.
    Case::square(3, 150, 130, [5, 6], [1; 4]).check_convolution(false, 5e-4);
    Case::square(3, 300, 16, [3, 3], [1; 4]).check_convolution(false, 5e-4);
}

#[test]
fn pools_match_their_definition() {
    for seed in 300..360 {
        let (mut rng, mut case) = (Rng::with_seed(seed), Case::random(seed));
        case.pads = case.pads.iter().zip(case.kernel.iter().cycle()).map(|(pad, kernel)| pad % kernel).collect();
        case.dilations.fill(1);
        let (channels, sizes) = (rng.usize(1..=70), case.output_sizes(false));
        let x = random(&mut rng, &[&[1, channels], &case.sizes[..]].concat());
        let (values, contacts) = (x.to_f32(), case.contacts(&sizes, &case.sizes));
        let reference = |fold: &dyn Fn(Vec<f64>) -> f64| {
            let planes = values.chunks(values.len() / channels);
            let pooled = itertools::iproduct!(planes, contacts.chunk_by(|a, b| a.0 == b.0))
                .map(|(plane, window)| fold(window.iter().map(|contact| f64::from(plane[contact.2])).collect()));
            ArrayD::from_shape_vec([&[1, channels], &sizes[..]].concat(), pooled.collect()).unwrap()
        };
        let (fed, mut attributes) = ([Fed::Live(&x, rng.bool())], case.attributes());
        let highest = reference(&|window| window.into_iter().fold(f64::MIN, f64::max));
        assert_close(&run_node("MaxPool", &fed, &attributes), &highest, 0.0, &case);
        let (counts_padding, taps) = (rng.bool(), case.kernel.iter().product());
        attributes.push(("count_include_pad", Attribute::Int(counts_padding.into())));
        let means =
            reference(&|window| window.iter().sum::<f64>() / if counts_padding { taps } else { window.len() } as f64);
        assert_close(&run_node("AveragePool", &fed, &attributes), &means, 1e-6, &case);
    }
}

#[test]
fn matrix_products_match_their_definition() {
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (height, depth, width) = (rng.usize(1..=14), [1, 7, 64, 270][rng.usize(..4)], rng.usize(1..=90));
        let batches: [&[usize]; 3] = [&[], &[2], &[2, 1]];
        let a = random(&mut rng, &[batches[seed as usize % 3], &[height, depth]].concat());
        let b = random(&mut rng, &[batches[seed as usize % 2], &[depth, width]].concat());
        let batch = array::broadcast(batches[seed as usize % 3], batches[seed as usize % 2]).unwrap();
        let whole =
            |tensor, tail: [usize; 2]| doubles(tensor).broadcast([&batch[..], &tail].concat()).unwrap().to_owned();
        let (left, right) = (whole(&a, [height, depth]), whole(&b, [depth, width]));
        let expected = ArrayD::from_shape_fn([&batch[..], &[height, width]].concat(), |index| {
            let (mut row, mut column, rank) = (index.clone(), index.clone(), index.ndim());
            let term = |k| {
                (row[rank - 1], column[rank - 2]) = (k, k);
                left[&row] * right[&column]
            };
            (0..depth).map(term).sum()
        });
        let second = if rng.bool() { Fed::Constant(&b) } else { Fed::Live(&b, rng.bool()) };
        assert_close(&run_node("MatMul", &[Fed::Live(&a, rng.bool()), second], &[]), &expected, 2e-5, (&a, &b));
    }
}

#[test]
fn a_row_does_not_depend_on_the_rows_beside_it() {
    let mut rng = Rng::with_seed(1);
    let (rows, weights) = (random(&mut rng, &[11, 300]), random(&mut rng, &[300, 70]));
    let product =
        |rows: &Tensor| run_node("MatMul", &[Fed::Live(rows, false), Fed::Constant(&weights)], &[]).to_f32().to_vec();
    let alone = |row: &[f32]| product(&Tensor::from_vec([1, 300], row.to_vec()));
    assert_eq!(product(&rows), rows.to_f32().chunks(300).flat_map(alone).collect::<Vec<_>>());
}
