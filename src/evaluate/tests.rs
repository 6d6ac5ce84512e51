//! The judge, against candidates whose error is known.

use super::*;
use crate::calibrate::{Cut, Runnable};
use crate::ir::Network;
use crate::passes::sketch::sketch;
use crate::progress::Unwatched;
use crate::sample::Subset;
use crate::settings::Settings;

/// Seeded samples between -1 and 1.
pub fn samples(network: &Network, count: usize) -> Vec<Sample> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut feed = |&input: &ValueId| {
        let shape = network[input].shape.iter().flatten().map(|size| size.fixed().unwrap()).collect_vec();
        Tensor::from_vec(shape.clone(), (0..shape.iter().product()).map(|_: usize| 2.0 * random.f32() - 1.0).collect())
    };
    let sample = |index| {
        let inputs = network.main().inputs.iter().map(&mut feed).collect();
        Sample { name: format!("{index}"), graph: network.entries[0], inputs, label: None }
    };
    (0..count).map(sample).collect()
}

pub fn over(samples: &dyn Samples) -> SampleRun<'_> {
    SampleRun { task: "Testing", samples: Subset::whole(samples), progress: &Unwatched }
}

pub fn judge(network: &Network, samples: &dyn Samples, settings: &Settings) -> Judge {
    let reference = Reference::new(Runnable::new(network, &Cut::default()).unwrap());
    let rules = rules(network, settings, &Default::default()).unwrap();
    Judge::new(reference, Padding::default(), Default::default(), rules, &settings.accuracy, &over(samples)).unwrap()
}

/// Both networks read `x`, of 4 channels, and may read `noise`, which is of the same power. They end in `y`.
fn verdict(float: &str, candidate: &str, limits: Limits) -> Verdict {
    let [float, candidate] =
        [float, candidate].map(|text| sketch(17, &format!("input x 1,4; input noise 1,4; {text}; return y")));
    let (samples, settings) = (samples(&float, 400), Settings { accuracy: limits, ..Settings::default() });
    let (judge, candidate) = (judge(&float, &samples, &settings), Runnable::new(&candidate, &Cut::default()).unwrap());
    judge.verdict(&judge.compare(&candidate.program, false, &over(&samples), &BTreeSet::new()).unwrap(), 1).unwrap()
}

/// `x` with noise of these amplitudes, and then the same nodes, which read it as `a`.
fn noisy(amplitudes: &str, nodes: &str, limits: Limits) -> Verdict {
    let candidate = format!("k = floats {amplitudes}; e = Mul noise k; a = Add x e; {nodes}");
    verdict(&format!("a = Identity x; {nodes}"), &candidate, limits)
}

fn missed(verdict: &Verdict) -> Vec<(Demand, Metric)> {
    let missed = verdict.checks.iter().filter(|check| check.is_missed());
    missed.map(|check| (check.criterion.demand, check.criterion.metric)).sorted().dedup().collect()
}

#[track_caller]
fn assert_db(verdict: &Verdict, metric: Metric, expected: f64) {
    let figure = verdict.outputs[0].figure(metric).unwrap();
    assert!((figure.value - expected).abs() < 0.75 && (0.05..0.5).contains(&figure.uncertainty), "{figure:?}");
}

#[test]
fn an_offset_is_no_signal() {
    let verdict = noisy("0.5", "level = float 1000; y = Add a level", Limits::default());
    assert!(verdict.outputs[0].sqnr_db > 70.0);
    assert_db(&verdict, Metric::Centred, 6.0);
    assert!(missed(&verdict).contains(&(Demand::Floor, Metric::WorstChannel)));
}

#[test]
fn one_drowned_channel_is_a_failure_however_small_it_is() {
    let verdict = noisy("0.01,0.01,1,0.01", "units = floats 100,100,0.01,100; y = Mul a units", Limits::default());
    assert_db(&verdict, Metric::Sqnr, 40.0);
    assert_db(&verdict, Metric::WorstChannel, 0.0);
    assert_eq!((verdict.outputs[0].lost_channels, missed(&verdict)[0]), (1, (Demand::Floor, Metric::WorstChannel)));
}

#[test]
fn a_limit_replaces_the_aim_and_adds_to_the_floor() {
    let demands = |amplitude, min_sqnr_db| {
        let verdict = noisy(amplitude, "y = Neg a", Limits { min_sqnr_db, ..Limits::default() });
        missed(&verdict).into_iter().map(|(demand, _)| demand).dedup().collect_vec()
    };
    assert_eq!(demands("0.01", None), []);
    assert_eq!(demands("0.1", None), [Demand::Aim]);
    assert_eq!(demands("0.1", Some(18.0)), []);
    assert_eq!(demands("0.01", Some(42.0)), [Demand::Limit("min-sqnr-db")]);
    assert_eq!(demands("0.5", Some(0.0)), [Demand::Floor]);
    assert_eq!(demands("0.5", Some(f64::NEG_INFINITY)), []);
}

#[test]
fn a_limit_must_be_cleared_by_more_than_the_uncertainty() {
    let measured = noisy("0.01", "y = Neg a", Limits::default()).outputs[0].figure(Metric::Sqnr).unwrap();
    let is_met = |errors: f64| {
        let limits = Limits { min_sqnr_db: Some(measured.value - errors * measured.uncertainty), ..Limits::default() };
        missed(&noisy("0.01", "y = Neg a", limits)).is_empty()
    };
    assert!(!is_met(1.0) && is_met(2.0));
    assert!(criteria::confidence(400, 6) > criteria::confidence(400, 1) + 0.5);
    assert!(criteria::rare_sample_db(32) > 1.0 && criteria::rare_sample_db(400) < 0.1);
    assert!(criteria::confidence(4, 1) > criteria::confidence(400, 1) + 0.5);
}

#[test]
fn ids_that_are_near_each_other_are_still_wrong() {
    let verdict = noisy("1", "best = ArgMax a axis=1; first = int 5000; y = Add best first", Limits::default());
    let ids = &verdict.outputs[0];
    assert!(ids.kind == OutputKind::Ids && ids.agreement.unwrap() < 0.7, "{ids:?}");
    assert!(missed(&verdict).contains(&(Demand::Floor, Metric::Agreement)));
}

#[test]
fn an_output_of_nan_is_under_the_floor() {
    for last in ["y = Neg a", "y = Softmax a", "y = LpNormalization a"] {
        let verdict = verdict(&format!("a = Identity x; {last}"), &format!("a = Sqrt x; {last}"), Limits::default());
        assert!(missed(&verdict).iter().any(|(demand, _)| *demand == Demand::Floor), "{last}");
        assert!(verdict.outputs[0].figures.iter().all(|figure| figure.value.is_finite()), "{last}");
    }
}

#[test]
fn an_output_that_is_unchanged_gets_no_figures() {
    assert!(verdict("y = Tanh x", "y = Tanh x", Limits::default()).outputs.is_empty());
}
