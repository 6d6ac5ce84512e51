//! The statistics against plain references and known distributions.

use fastrand::Rng;

use super::*;

const METHODS: [Method; 4] = [Method::MinMax, Method::Percentile, Method::Entropy, Method::Mse];

fn draw(seed: u64, count: usize, value: impl Fn(&mut Rng) -> f32) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| value(&mut rng)).collect()
}

fn normal(rng: &mut Rng) -> f32 {
    ((-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()) as f32
}

fn laplace(rng: &mut Rng) -> f32 {
    (1.0 - rng.f64()).ln() as f32 * if rng.bool() { 1.0 } else { -1.0 }
}

fn relu(rng: &mut Rng) -> f32 {
    normal(rng).max(0.0)
}

fn silu(rng: &mut Rng) -> f32 {
    let x = 3.0 * laplace(rng);
    x / (1.0 + (-x).exp())
}

fn histogram_of(values: &[f32]) -> Histogram {
    let mut histogram = Histogram::default();
    histogram.add(values);
    histogram
}

fn range_of(values: &[f32], choice: Choice) -> Range {
    let mut extent = Extent::default();
    extent.add(values);
    choose_range(&histogram_of(values), extent.range, &choice)
}

fn by(method: Method) -> Choice {
    Choice { method, ..Choice::default() }
}

fn counted(histogram: &Histogram, keep: impl Fn(Range) -> bool) -> u64 {
    histogram.bins().filter(|(bin, _)| keep(*bin)).map(|(_, count)| count).sum()
}

#[track_caller]
fn assert_near(actual: impl Into<f64>, expected: impl Into<f64>, share: f64) {
    let (actual, expected) = (actual.into(), expected.into());
    assert!((actual - expected).abs() <= share * expected.abs(), "{actual} is not within {share} of {expected}");
}

#[test]
fn extent_matches_a_plain_scan() {
    let mut rng = Rng::with_seed(1);
    for length in 0..300 {
        let mut values = draw(length as u64, length, normal);
        for _ in 0..rng.usize(0..3).min(length) {
            let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN];
            values[rng.usize(0..length)] = odd[rng.usize(0..odd.len())];
        }
        let finite = values.iter().filter(|value| value.is_finite());
        let expected = Extent {
            range: finite.fold(Range::EMPTY, |range, &value| range.union(Range::of(value, value))),
            non_finite: values.iter().any(|value| !value.is_finite()),
        };
        let mut extent = Extent::default();
        extent.add(&values);
        assert_eq!(extent, expected, "{values:?}");
    }
}

#[test]
fn huge_finite_values_are_finite() {
    let mut extent = Extent::default();
    extent.add(&[f32::MIN; 100]);
    assert_eq!(extent, Extent { range: Range::of(f32::MIN, f32::MIN), non_finite: false });
}

#[test]
fn a_short_slice_is_counted_exactly_in_rising_bins() {
    let mut values = draw(2, 250, |rng| normal(rng) * 10_f32.powi(rng.i32(-20..20)));
    values.extend([0.0, -0.0, f32::MAX, f32::MIN]);
    let histogram = histogram_of(&[&values[..], &[f32::NAN, f32::INFINITY]].concat());
    values.sort_by(f32::total_cmp);
    let bins: Vec<_> = histogram.bins().flat_map(|(bin, count)| std::iter::repeat_n(bin, count as usize)).collect();
    assert_eq!(bins.len(), values.len());
    for (bin, value) in bins.iter().zip(values) {
        assert!(bin.min <= value && value <= bin.max && bin.max - bin.min <= value.abs() / 64.0, "{value} in {bin:?}");
    }
}

#[test]
fn a_long_slice_has_exact_tails_and_a_close_body() {
    let values = draw(3, 500_001, normal);
    let histogram = histogram_of(&values);
    let above = |cut: f32| values.iter().filter(|&&value| value >= cut).count() as u64;
    assert_eq!(counted(&histogram, |bin| bin.min >= 3.5), above(3.5));
    assert_eq!(counted(&histogram, |bin| bin.max <= -3.5), values.len() as u64 - above(-3.5));
    for cut in [-8.0, -1.0, 0.0, 0.5, 1.0] {
        assert_near(counted(&histogram, |bin| bin.min >= cut) as f64, above(cut) as f64, 0.05);
    }
}

#[test]
fn ties_at_the_ends_are_exact() {
    let relu6 = draw(4, 100_000, |rng| (4.0 * normal(rng)).clamp(0.0, 6.0));
    let rare_spikes: Vec<f32> = (0..4096).map(|index| if index % 256 == 7 { 6.0 } else { 0.0 }).collect();
    for values in [relu6, rare_spikes, vec![6.0; 5000], vec![0.0; 5000]] {
        let histogram = histogram_of(&values);
        for end in [0.0, 6.0] {
            let expected = values.iter().filter(|&&value| value == end).count() as u64;
            assert_eq!(counted(&histogram, |bin| bin.min == end), expected);
        }
    }
}

#[test]
fn sampling_favours_no_channel() {
    for channels in [3, 8, 13, 16, 21, 32, 48, 64] {
        let values: Vec<f32> = (0..1 << 18).map(|index| (index % channels + 1) as f32).collect();
        let histogram = histogram_of(&values);
        assert_eq!(histogram.bins().count(), channels);
        for (_, count) in histogram.bins() {
            assert_near(count as f64, (values.len() / channels) as f64, 0.2);
        }
    }
}

#[test]
fn short_parts_are_sampled_at_different_places() {
    let (mut rng, mut histogram) = (Rng::with_seed(17), Histogram::default());
    for _ in 0..2000 {
        let mut part = draw(rng.u64(..), 2048, normal);
        part[100] = 1e-20;
        histogram.add(&part);
    }
    assert_near(counted(&histogram, |bin| bin.min > 0.0 && bin.max < 1e-19) as f64, 2000.0, 0.4);
}

#[test]
fn non_finite_values_are_not_counted() {
    let mut values =
        draw(5, 65536, |rng| if rng.bool() { normal(rng) } else { [f32::NAN, f32::INFINITY][rng.usize(0..2)] });
    assert_near(counted(&histogram_of(&values), |_| true) as f64, 32768.0, 0.05);
    values.fill(f32::NAN);
    values[9] = 1.0;
    assert_eq!(counted(&histogram_of(&values), |_| true), 1);
}

#[test]
fn merging_is_exact_in_any_order_and_survives_storage() {
    let parts = [draw(6, 70_000, normal), draw(7, 300, laplace), draw(8, 9000, relu), vec![]];
    let (mut added, mut merged) = (Histogram::default(), Histogram::default());
    parts.iter().for_each(|part| added.add(part));
    parts.iter().rev().for_each(|part| merged.merge(&histogram_of(part)));
    assert_eq!(added, merged);
    assert_eq!(postcard::from_bytes::<Histogram>(&postcard::to_vec(&added).unwrap()).unwrap(), added);
}

#[test]
fn bars_keep_every_value() {
    let histogram = histogram_of(&[-9.0, 0.0, 0.5, 1.5, 1.6, 3.9, 100.0]);
    assert_eq!(histogram.bars(Range::of(0.0, 4.0), 4).counts, [3, 2, 0, 2]);
    assert_eq!(histogram.bars(Range::of(1.0, 1.0), 2).counts, [7, 0]);
}

#[test]
fn percentile_matches_sorting() {
    let mut values = draw(9, 400_000, |rng| laplace(rng) + 1.0);
    let ranges = [90.0, 99.9, 99.99, 100.0]
        .map(|percentile| (percentile, range_of(&values, Choice { percentile, ..by(Method::Percentile) })));
    values.sort_by(f32::total_cmp);
    for (percentile, range) in ranges {
        let cut = (values.len() as f64 * (100.0 - percentile) / 200.0) as usize;
        // A tail is off by at most a bin, and the body also by the noise of sampling it.
        let share = if percentile < 99.9 { 0.08 } else { 0.02 };
        assert_near(range.min, values[cut], share);
        assert_near(range.max, values[values.len() - 1 - cut], share);
    }
}

/// The error of really quantizing the values, with clipping weighted as the search weighs it.
fn weighted_error(values: &[f32], scheme: Scheme, range: Range) -> f64 {
    let params = scheme.params(range).unwrap();
    let error = |&value: &f32| {
        let error = f64::from(params.dequantize(params.quantize(value)) - value);
        error * error * if error.abs() > f64::from(params.scale) / 2.0 { mse::CLIPPING_WEIGHT } else { 1.0 }
    };
    values.iter().map(error).sum()
}

#[test]
fn mse_is_as_good_as_trying_every_range() {
    for (seed, value) in [normal, laplace, relu, silu].into_iter().enumerate() {
        let values = draw(seed as u64, 60_000, value);
        let full = range_of(&values, by(Method::MinMax));
        for scheme in [Scheme::QAsymmU8, Scheme::QSymmS8, Scheme::QSymmS16] {
            let shares = [0.7, 0.8, 0.85, 0.9, 0.95, 1.0];
            let tried =
                itertools::iproduct!(shares, shares).map(|(low, high)| Range::of(full.min * low, full.max * high));
            let least = tried.map(|range| weighted_error(&values, scheme, range)).fold(f64::INFINITY, f64::min);
            let chosen = range_of(&values, Choice { scheme, ..Choice::default() });
            let error = weighted_error(&values, scheme, chosen);
            assert!(error <= 1.03 * least, "{seed} {scheme}: {chosen:?} of {full:?} errs {error}, not {least}");
        }
    }
}

#[test]
fn mse_clips_long_tails_in_8_bits_and_not_in_16() {
    let values = draw(10, 4_000_000, laplace);
    let full = range_of(&values, by(Method::MinMax));
    let narrow = range_of(&values, Choice::default());
    assert!(narrow.max < 0.95 * full.max && narrow.min > 0.95 * full.min, "{narrow:?} of {full:?}");
    assert_near(range_of(&values, Choice { scheme: Scheme::QAsymmU16, ..Choice::default() }).max, full.max, 0.02);
}

#[test]
fn irrelevant_values_act_as_if_clamped() {
    let masked = draw(11, 50_000, |rng| if rng.bool() { f32::MIN } else { normal(rng) });
    for method in METHODS {
        let range = range_of(&masked, Choice { relevant: Range::of(-8.0, f32::INFINITY), ..by(method) });
        assert_near(range.min, -8.0, 0.01);
        assert!((3.0..5.0).contains(&range.max), "{method}: {range:?}");
    }
}

#[test]
fn entropy_drops_outliers_and_does_not_collapse() {
    let mut outlier = draw(12, 200_000, normal);
    outlier[5] = 1000.0;
    let spiky = draw(13, 200_000, |rng| if rng.f32() < 0.9 { [0.0, 0.01, 0.02][rng.usize(0..3)] } else { relu(rng) });
    let sparse = draw(14, 200_000, |rng| if rng.f32() < 0.95 { 0.0 } else { relu(rng) });
    let range = range_of(&outlier, by(Method::Entropy));
    assert!((3.0..50.0).contains(&range.max) && range.min < -3.0, "{range:?}");
    for values in [spiky, sparse, draw(15, 200_000, relu)] {
        let range = range_of(&values, by(Method::Entropy));
        assert!(range.max > 2.3, "{range:?}");
    }
}

#[test]
fn last_bits_barely_move_a_range() {
    for (seed, value) in [normal, laplace, relu, silu].into_iter().enumerate() {
        let values = draw(seed as u64, 200_000, value);
        let mut rng = Rng::with_seed(16);
        let disturbed: Vec<f32> = values.iter().map(|value| value * (1.0 + 2e-6 * (rng.f32() - 0.5))).collect();
        for method in METHODS {
            let (before, after) = (range_of(&values, by(method)), range_of(&disturbed, by(method)));
            assert_near(after.min, before.min, 1e-3);
            assert_near(after.max, before.max, 1e-3);
        }
    }
}

#[test]
fn degenerate_values_keep_their_extent() {
    let mut one_in_a_million = vec![0.0; 1_000_000];
    one_in_a_million[3] = 2.0;
    let cases =
        [vec![0.0; 9], vec![5.0; 9], vec![-3.0, -2.0], vec![f32::MIN, f32::MAX], vec![0.0, 1e-42], one_in_a_million];
    for (values, method) in itertools::iproduct!(&cases, METHODS) {
        let (full, range) = (range_of(values, by(Method::MinMax)), range_of(values, by(method)));
        assert_near(range.min, full.min, 0.02);
        assert_near(range.max, full.max, 0.02);
    }
    assert!(range_of(&[], Choice::default()).is_empty());
    assert_eq!(choose_range(&Histogram::default(), Range::of(-1.0, 2.0), &Choice::default()), Range::of(-1.0, 2.0));
}
