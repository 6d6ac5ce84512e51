//! Which steps a sequence gives, and that they are judged in closed loop.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::*;
use crate::calibrate::{Cut, Padding};
use crate::evaluate::tests::over;
use crate::evaluate::{Judge, Reference, Split, rules};
use crate::ir::{GraphId, Network};
use crate::passes::sketch::sketch;
use crate::settings::{Settings, State};

struct Given(Vec<(Place, Sample)>);

impl Samples for Given {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self.0[index].1.clone())
    }

    fn digest(&self) -> blake3::Hash {
        blake3::hash(b"given")
    }

    fn place(&self, index: usize) -> Place {
        self.0[index].0
    }
}

fn sample(inputs: Vec<Tensor>) -> Sample {
    Sample { name: "sample".to_owned(), graph: GraphId(0), inputs, label: None }
}

fn runnable(network: &Network) -> Runnable {
    Runnable::new(network, &Cut::default()).unwrap()
}

/// Adds up its inputs, each after scaling the sum so far by `decay`.
fn accumulator(decay: f32) -> (Network, States) {
    let text = format!(
        "input x 1,1; input sum 1,1; k = float {decay}; kept = Mul sum k; next = Add kept x; y = Neg next; return y next"
    );
    let (network, state) = (sketch(17, &text), State { input: Some("sum".into()), output: Some("next".into()) });
    let states = States::find(&network, &[state]).unwrap();
    (network, states)
}

/// Sequence `i` repeats the number `i + 1`.
fn streams(count: usize, length: usize) -> Given {
    let step = |(level, at): (usize, usize)| {
        let inputs = [level as f32 + 1.0, 0.0].map(|x| Tensor::from_vec([1, 1], vec![x]));
        (if at == 0 { Place::First } else { Place::Next }, sample(inputs.into()))
    };
    Given((0..count).cartesian_product(0..length).map(step).collect())
}

fn column(steps: &Subset<'_>, input: usize) -> Vec<Vec<i64>> {
    (0..steps.count()).map(|at| steps.get(at).unwrap().inputs[input].to_i64()).collect()
}

#[test]
fn each_step_meets_the_state_of_its_own_sequence() {
    let (network, states) = accumulator(1.0);
    let steps = unroll(&runnable(&network), &states, &over(&streams(2, 3))).unwrap();
    assert_eq!(column(&steps, 1).concat(), [0, 1, 2, 0, 2, 4]);
    assert_eq!(steps.sequences(), [0..3, 3..6]);
}

#[test]
fn a_sequence_stays_on_one_side_of_the_split() {
    let (network, states) = accumulator(1.0);
    let steps = unroll(&runnable(&network), &states, &over(&streams(6, 20))).unwrap();
    let folds = Split::new(Some(steps), None, true, 4).unwrap().folds;
    assert_eq!(folds.len(), 4);
    for (tuning, judging) in folds {
        let [tuned, judged] = [&tuning, &judging].map(|side| BTreeSet::from_iter(column(side, 0)));
        assert!(tuned.is_disjoint(&judged) && judging.sequences().iter().all(|steps| steps.len() == 20));
        assert!(column(&tuning.first(10), 0).iter().unique().count() > 1, "the first few are a draw from all");
    }
}

#[test]
fn an_error_that_builds_up_in_the_state_is_seen() {
    let ((network, states), settings) = (accumulator(1.0), Settings::default());
    let steps = unroll(&runnable(&network), &states, &over(&streams(2, 200))).unwrap();
    let run = over(&steps);
    let (reference, rules) = (Reference::new(runnable(&network)), rules(&network, &settings, &states).unwrap());
    let judge = Judge::new(reference, Padding::default(), states, rules, &settings.accuracy, &run).unwrap();
    // A single step of this network is 40 dB from the float one's.
    let comparison = judge.compare(&runnable(&accumulator(0.99).0).program, false, &run, &BTreeSet::new()).unwrap();
    let outputs = judge.verdict(&comparison, 1).unwrap().outputs;
    assert_eq!(outputs.iter().map(|output| (output.name.as_str(), output.samples)).collect_vec(), [("y", 2)]);
    assert!((6.0..7.0).contains(&outputs[0].sqnr_db), "{}", outputs[0].sqnr_db);
}

/// Its cache holds the tokens so far. It predicts 1 after 0, 2 after 1, and 3 after 2 or 3.
fn counter() -> (Runnable, States) {
    let network = sketch(
        17,
        "input input_ids 1,? int64; input attention_mask 1,? int64; input past_key_values.0.key 1,?,?; \
         flat = floats 0,1,0,0,0,0,1,0,0,0,0,1,0,0,0,1; size = ints 4,4; table = Reshape flat size; \
         logits = Gather table input_ids; last = ints 2; ids = Cast input_ids to=1; new = Unsqueeze ids last; \
         present.0.key = Concat past_key_values.0.key new axis=1; return logits present.0.key",
    );
    (runnable(&network), States::find(&network, &[]).unwrap())
}

fn text(place: Place, ids: &[i64], mask: &[i64]) -> Given {
    let [ids, mask] = [ids, mask].map(|row| Tensor::from_vec([1, row.len()], row.to_vec()));
    Given(vec![(place, sample(vec![ids, mask, Tensor::from_vec([1, 0, 0], Vec::<f32>::new())]))])
}

#[test]
fn a_text_loses_its_padding_and_ends_in_cached_steps() {
    let (float, states) = counter();
    let steps =
        unroll(&float, &states, &over(&text(Place::First, &[3, 2, 1, 0, 1, 2, 0], &[1, 1, 1, 1, 1, 1, 0]))).unwrap();
    assert_eq!(column(&steps, 0), [vec![3, 2], vec![1], vec![0], vec![1], vec![2]]);
    assert_eq!((&column(&steps, 1)[2], &column(&steps, 2)[2]), (&vec![1; 4], &vec![3, 2, 1]));
    assert_eq!((0..5).map(|at| steps.get(at).unwrap().label).collect_vec(), [Some(1), Some(0), Some(1), Some(2), None]);
}

#[test]
fn greedy_decoding_stops_at_a_repetition_or_at_its_limit() {
    let (float, states) = counter();
    let fed = |most| column(&unroll(&float, &states, &over(&text(Place::Prompt(most), &[2, 0], &[1, 1]))).unwrap(), 0);
    assert_eq!(fed(20), [vec![2, 0], vec![1], vec![2], vec![3]]);
    assert_eq!(fed(2), [vec![2, 0], vec![1]]);
}
