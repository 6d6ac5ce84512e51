//! Takes samples through a network on all threads, with results that do not depend on the threads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Runnable;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{Observer, Program};
use crate::progress::{self, Progress};
use crate::sample::{Sample, Samples, Subset};
use crate::tensor::Tensor;

/// Some samples, as one task.
#[derive(Clone)]
pub struct SampleRun<'a> {
    pub task: &'a str,
    pub samples: Subset<'a>,
    pub progress: &'a dyn Progress,
}

/// Results that wait for the ones before them.
struct Queue<T, F> {
    next: usize,
    waiting: BTreeMap<usize, Result<Vec<T>>>,
    fold: F,
    outcome: Result<()>,
}

impl SampleRun<'_> {
    /// Maps each sample, with its position, on all threads, and folds the results in sample order.
    pub fn each<T: Send>(
        &self,
        map: impl Fn(usize, &Sample) -> Result<T> + Sync,
        fold: impl FnMut(T) + Send,
    ) -> Result<()> {
        self.in_groups(1, |index, samples| Ok(vec![map(index, &samples[0])?]), fold)
    }

    /// As [`Self::each`], for groups of samples with the position of the first.
    pub fn in_groups<T: Send>(
        &self,
        group_size: usize,
        map: impl Fn(usize, &[Sample]) -> Result<Vec<T>> + Sync,
        fold: impl FnMut(T) + Send,
    ) -> Result<()> {
        let count = self.samples.count();
        let group_size = group_size.min(count / rayon::current_num_threads()).max(1);
        let groups: Vec<_> = (0..count).step_by(group_size).map(|first| first..count.min(first + group_size)).collect();
        let of_group = |indices: Range<usize>| {
            let samples = indices.clone().map(|index| self.samples.get(index)).collect::<Result<Vec<_>>>()?;
            let results = map(indices.start, &samples)?;
            samples.iter().try_for_each(|_| progress::step(self.progress)).map(|()| results)
        };
        self.in_parts(&groups, of_group, fold)
    }

    /// As [`Self::each`], for each sequence. `map` reads its steps in order, each with its position.
    pub fn each_sequence<T: Send>(
        &self,
        map: impl Fn(&mut dyn Iterator<Item = Result<(usize, Sample)>>) -> Result<T> + Sync,
        fold: impl FnMut(T) + Send,
    ) -> Result<()> {
        let read = |index| progress::step(self.progress).and_then(|()| Ok((index, self.samples.get(index)?)));
        self.in_parts(&self.samples.sequences(), |steps| Ok(vec![map(&mut steps.map(read))?]), fold)
    }

    fn in_parts<T: Send>(
        &self,
        parts: &[Range<usize>],
        map: impl Fn(Range<usize>) -> Result<Vec<T>> + Sync,
        fold: impl FnMut(T) + Send,
    ) -> Result<()> {
        self.progress.begin(self.task, self.samples.count());
        let groups = parts.len();
        let taken = AtomicUsize::new(0);
        let queue = Mutex::new(Queue { next: 0, waiting: BTreeMap::new(), fold, outcome: Ok(()) });
        rayon::broadcast(|_| {
            while let Some(group) = Some(taken.fetch_add(1, Ordering::Relaxed)).filter(|&group| group < groups) {
                let results = map(parts[group].clone());
                if results.is_err() {
                    taken.fetch_max(groups, Ordering::Relaxed);
                }
                queue.lock().expect("no thread panicked").deliver(group, results);
            }
        });
        queue.into_inner().expect("no thread panicked").outcome
    }
}

impl<T, F: FnMut(T)> Queue<T, F> {
    fn deliver(&mut self, group: usize, results: Result<Vec<T>>) {
        self.waiting.insert(group, results);
        while let Some(results) = self.waiting.remove(&self.next).filter(|_| self.outcome.is_ok()) {
            self.outcome = results.map(|results| results.into_iter().for_each(&mut self.fold));
            self.next += 1;
        }
    }
}

/// Runs a group, and names the sample in an error.
pub fn observe<O: Observer>(program: &Program, samples: &[Sample], observers: &mut [O]) -> Result<Vec<Vec<Tensor>>> {
    program.run_group(samples, observers).map_err(|error| {
        let failed = samples.iter().find(|sample| program.run(sample, &mut ()).is_err()).unwrap_or(&samples[0]);
        error.within(format!("on the sample {}", failed.name)).of_kind(ErrorKind::Samples)
    })
}

/// Fails if one of the user's own outputs is not finite.
pub fn refuse_non_finite(float: &Runnable, sample: &Sample, outputs: &[Tensor]) -> Result<()> {
    let is_bad = |output: &Tensor| output.dtype().is_float() && !output.to_f32().iter().all(|x| x.is_finite());
    let mut own = float.network[sample.graph].outputs.iter().zip(outputs).take(float.own_outputs[&sample.graph]);
    let Some((&value, _)) = own.find(|(_, output)| is_bad(output)) else { return Ok(()) };
    let mut constants = float.network.nodes().flat_map(|node| node.input_values()).map(|input| &float.network[input]);
    let has_nan = |constant: &Tensor| constant.dtype().is_float() && constant.to_f32().iter().any(|x| x.is_nan());
    if let Some(weights) = constants.find(|input| input.constant.as_ref().is_some_and(has_nan)) {
        return Err(Error::new(format!("the float network's weights `{}` hold NaN", weights.name))
            .with_help("export it again, from a checkpoint that has not diverged")
            .at_key("network.path"));
    }
    let (output, sample) = (&float.network[value].name, &sample.name);
    Err(Error::new(format!("the float network's output `{output}` holds NaN or infinity on the sample {sample}"))
        .with_help("check the sample's preprocessing, or leave the sample out")
        .of_kind(ErrorKind::Samples))
}
