//! The choices for a chain of layers whose errors are given, and the search among them against a known truth.

use itertools::Itertools;

use super::*;
use crate::cost::{Sizes, Table, Workload};
use crate::ir::Network;
use crate::passes::sketch::sketch;
use crate::plan::{Constraints, Plan};
use crate::scheme::Scheme;
use crate::sensitivity::ErrorSources;
use crate::settings::{Activations, Granularity, Override, Settings};
use crate::target::Target;

/// Of each layer's weights. Together they are about 30 times what is allowed.
const ERRORS: [f64; 4] = [0.02, 27.0, 0.2, 3.0];

/// The measured error, from the predicted one.
type Truth = fn(f64) -> f64;

/// The layers `a` to `d`.
struct Chain {
    network: Network,
    plan: Plan,
    target: Target,
    errors: ErrorSources,
}

impl Chain {
    fn new(change: impl Fn(&mut Settings)) -> Self {
        let layers = ["x", "a", "b", "c", "d"].into_iter().tuple_windows();
        let mut layers =
            layers.map(|(input, name)| format!("w{name} = random 64,64,1,1; {name} = Conv {input} w{name}"));
        let network = sketch(21, &format!("input x 1,64,16,16; {}; return d", layers.join("; ")));
        let (mut settings, target) = (Settings::default(), Target::resolve(None, network.format).unwrap());
        settings.quantize.granularity = Granularity::Channel;
        change(&mut settings);
        let plan = Plan::new(&network, &settings, &target, &Constraints::default()).unwrap();
        let weights = network.nodes().map(|node| node.id).zip(ERRORS).collect();
        Self { errors: ErrorSources { weights, ..ErrorSources::default() }, network, plan, target }
    }

    fn priced(&self, tables: &[Table]) -> Choices<'_> {
        let Self { network, plan, target, errors } = self;
        let workload = Workload::new(network, &Sizes::declared(network).unwrap(), target);
        // The choices borrow the plan alone, but share one lifetime with the rest of the situation.
        let (workload, tables) = (Box::leak(Box::new(workload)), tables.to_vec().leak());
        Choices::new(&Situation { network, plan, target, workload, tables, errors })
    }

    fn choices(&self) -> Choices<'_> {
        self.priced(&[Table::nominal()])
    }

    /// For each layer: float, weights only, 8 bits, or as it is.
    fn letters(&self, choice: &Choice) -> String {
        let letter = |node: &crate::ir::Node| match choice.adjustments.get(&node.id) {
            Some(adjustment) if adjustment.scheme == Some(Scheme::Float32) => 'f',
            Some(adjustment) if adjustment.weight_bits == Some(8) => '8',
            Some(_) => 'w',
            None => '-',
        };
        self.network.nodes().map(letter).collect()
    }

    /// Gives the search's result and the number of attempts.
    fn search(&self, truth: Truth) -> (Trial<()>, usize) {
        let trial = |choice: Choice| {
            let margin_db = -10.0 * truth(choice.error).log10();
            Trial { choice, margin_db, is_acceptable: margin_db >= 0.0, result: () }
        };
        let (choices, mut attempts) = (self.choices(), 1);
        let attempt = |choice| {
            attempts += 1;
            Ok(trial(choice))
        };
        (raise(&choices, trial(choices.unchanged()), &mut Allowance::default(), attempt).unwrap(), attempts)
    }
}

fn four_bits(settings: &mut Settings) {
    (settings.quantize.weight_bits, settings.quantize.activations) = (4, Activations::Float);
}

#[test]
fn a_tighter_budget_raises_the_costliest_layers_first() {
    let chain = Chain::new(|_| {});
    let choices = [40.0, 4.0, 1.0, 0.1].map(|budget| chain.choices().within(budget));
    assert_eq!(
        choices.each_ref().map(|choice| chain.letters(choice).replace('w', "-")),
        ["----", "-f--", "-f-f", "-fff"]
    );
    assert!(choices.iter().tuple_windows().all(|(loose, tight)| loose.cost < tight.cost && loose.error > tight.error));
    assert!(chain.letters(&chain.choices().within(0.0)) != "ffff", "something stays quantized");
}

#[test]
fn four_bits_become_eight_before_float() {
    let chain = Chain::new(four_bits);
    assert_eq!([1.0, 0.05].map(|budget| chain.letters(&chain.choices().within(budget))), ["-8-8", "8f88"]);
}

#[test]
fn an_override_is_never_raised() {
    let on_b = Override { nodes: Some("b".into()), ..Override::default() };
    let bits = Override { weight_bits: Some(4), ..on_b.clone() };
    for rule in [bits, Override { scheme: Some(Scheme::QAsymmU8), ..on_b }] {
        let chain = Chain::new(|settings| settings.overrides.push(rule.clone()));
        let choice = chain.choices().within(1.0);
        assert!(choice.error >= ERRORS[1] && chain.letters(&choice).ends_with('f'), "{}", chain.letters(&choice));
    }
}

#[test]
fn a_noisy_tensor_takes_its_writer_and_its_reader_out_of_integer_kernels() {
    let mut chain = Chain::new(|_| {});
    let tensor = chain.network.main().nodes[0].output(0).unwrap();
    chain.errors.weights.values_mut().for_each(|error| *error = 0.01);
    chain.errors.tensors.insert(tensor, 10.0);
    assert!(chain.letters(&chain.choices().within(1.0)).starts_with("ww-"));
}

#[test]
fn without_a_price_for_error_the_faster_kernels_win() {
    let chain = Chain::new(|_| {});
    let table = |integer: f64| {
        let rates = format!("integer.other = {{ products = {integer:?} }}\nfloat.other = {{ products = 1.0 }}");
        toml::from_str::<Table>(&format!("on = 'a test'\n[nanoseconds]\n{rates}")).unwrap()
    };
    let first_three = |integer| chain.letters(&chain.priced(&[table(integer)]).at_price(0.0))[..3].to_owned();
    assert_eq!([0.5, 1.0, 2.0].map(first_three), ["---", "www", "www"]);
}

#[test]
fn of_plans_that_are_about_as_fast_the_more_accurate_wins() {
    let chain = Chain::new(|_| {});
    let raised = |integer: f64| {
        let rates = format!("integer.other = {{ products = {integer:?} }}\nfloat.other = {{ products = 1.0 }}");
        let table = toml::from_str::<Table>(&format!("on = 'a test'\n[nanoseconds]\n{rates}")).unwrap();
        let mut noisy = Chain::new(|_| {});
        noisy.errors = ErrorSources { operands: chain.errors.weights.clone(), ..ErrorSources::default() };
        noisy.letters(&noisy.priced(&[table]).within(4.0))[..3].to_owned()
    };
    assert_eq!([0.25, 0.8].map(raised), ["-w-", "-ww"]);
}

#[test]
fn the_search_meets_the_criteria_although_the_prediction_is_off() {
    let chain = Chain::new(|_| {});
    let cases: [(Truth, &str); 4] = [
        (|error| error, "-f-f"),
        (|error| error / 10.0, "-f--"),
        (|error| error * 10.0, "-fff"),
        (|error| 3.0 * error.sqrt(), "-fff"),
    ];
    for (truth, expected) in cases {
        let (found, attempts) = chain.search(truth);
        assert_eq!(chain.letters(&found.choice).replace('w', "-"), expected);
        assert!(found.margin_db >= 0.0 && attempts <= MOST_ATTEMPTS);
    }
}

#[test]
fn precision_that_does_not_help_is_not_taken() {
    let chain = Chain::new(|_| {});
    let (found, attempts) = chain.search(|_| 4.0);
    assert!(found.choice.adjustments.is_empty() && !found.is_acceptable && (2..=MOST_ATTEMPTS).contains(&attempts));
}

#[test]
fn choices_that_keep_the_size_leave_large_layers_their_integer_weights() {
    let chain = Chain::new(|_| {});
    let small = chain.choices().keeping_size().expect("every layer is large");
    assert!(!chain.letters(&small.within(0.1)).contains('f') && small.keeping_size().is_none());
}

#[test]
fn a_bounded_search_spends_its_last_attempt_on_the_safest_choice() {
    let chain = Chain::new(|_| ());
    let choices = chain.choices();
    for (attempts, seconds, key) in [(Some(1), None, "max-search-attempts"), (None, Some(0), "max-search-seconds")] {
        let mut settings = Settings::default().quantize;
        (settings.max_search_attempts, settings.max_search_seconds) = (attempts, seconds);
        let (mut allowance, mut errors) = (Allowance::from_now(&settings), Vec::new());
        let trial = |choice: Choice| {
            let margin_db = -10.0 * choice.error.max(1e-6).log10();
            Trial { choice, margin_db, is_acceptable: margin_db >= 0.0, result: () }
        };
        let attempt = |choice: Choice| {
            errors.push(choice.error);
            Ok(trial(choice))
        };
        assert!(raise(&choices, trial(choices.unchanged()), &mut allowance, attempt).unwrap().is_acceptable);
        assert_eq!((errors, allowance.ended_by), (vec![choices.within(0.0).error], Some(key)));
    }
}
