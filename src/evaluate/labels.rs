//! Signs that the samples are not what the network was trained on, whatever quantization does.

use super::metric::{Figure, Metric};
use super::sums::Sums;
use crate::error::{Error, Result};

/// With fewer samples, a sound network can look like a broken one.
const LEAST_SAMPLES: f64 = 20.0;

/// A sample whose label is none of an output's classes.
#[derive(Debug)]
pub struct UnknownClass {
    pub sample: String,
    pub label: i64,
    pub output: String,
    pub classes: usize,
}

impl std::fmt::Display for UnknownClass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { sample, label, output, classes } = self;
        write!(f, "the sample {sample} has the label {label}, but the output `{output}` has {classes} classes")
    }
}

impl std::error::Error for UnknownClass {}

/// Fails if the float network is right no more often than guessing with its own and the labels' frequencies would be.
pub fn refuse_chance(name: &str, sums: &Sums, figures: &[Figure]) -> Result<()> {
    let Some(top1) = figures.iter().find(|figure| figure.metric == Metric::FloatTop1) else { return Ok(()) };
    let [chosen, labelled] = [0, 1].map(|side| sums.classes.values().map(|counts| counts[side]).sum::<f64>());
    let chance: f64 = sums.classes.values().map(|counts| counts[0] / chosen * counts[1] / labelled).sum();
    let luck = 2.0 * (chance.max(1.0 / labelled) * (1.0 - chance) / labelled).sqrt();
    // Where one class has most of the labels, a sound network is hardly better than chance.
    if labelled < LEAST_SAMPLES || top1.value > (chance + luck).min(0.65) {
        return Ok(());
    }
    let (right, chance) = (100.0 * top1.value, 100.0 * chance);
    Err(Error::new(format!("the float network scores at chance on the labels: `{name}` is right on {right:.1}%, and guessing on {chance:.1}%"))
        .with_help("check the preprocessing (`divide`, `mean`, `std`, channel order), and that labels count from 0 in the network's order")
        .at_key("evaluation"))
}

/// Says so if the float network gives nearly every sample one class.
pub fn one_class_note(name: &str, sums: &Sums) -> Option<String> {
    let rows: f64 = sums.classes.values().map(|counts| counts[0]).sum();
    let (class, counts) = sums.classes.iter().max_by(|a, b| a.1[0].total_cmp(&b.1[0]))?;
    // In a map of classes, most pixels are background.
    let is_one_each = rows <= 16.0 * sums.samples as f64;
    (is_one_each && sums.samples >= 8 && counts[0] >= 0.9 * rows).then(|| {
        format!(
            "The float network gives nearly every sample one class (class {class} of `{name}`), so the figures say little of the \
             others. Check the preprocessing, or use more varied samples."
        )
    })
}
