//! Runs networks over samples, on every thread, and gathers what they show.

mod accuracy;
mod channels;
mod padding;
mod statistics;
mod tensor_errors;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::Result;
use crate::exec::{Observer, Program};
use crate::progress::Progress;
use crate::sample::{Sample, Samples};
use crate::tensor::Tensor;
pub use accuracy::{Contest, decibels};
pub use channels::{Channels, channel_statistics};
pub use padding::Tokens;
pub use statistics::Statistics;
pub use tensor_errors::{TensorError, Watch};

/// Some of a set's samples, as one task.
#[derive(Clone)]
pub struct SampleRun<'a> {
    pub task: &'a str,
    pub samples: &'a dyn Samples,
    pub indices: std::ops::Range<usize>,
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
    /// Maps groups of samples, with the position of the first, on all threads, and folds the results in
    /// sample order. So sums of floats, and the error reported, do not depend on the threads.
    fn run<T: Send>(
        &self,
        group_size: usize,
        map: impl Fn(usize, &[Sample]) -> Result<Vec<T>> + Sync,
        fold: impl FnMut(T) + Send,
    ) -> Result<()> {
        self.progress.begin(self.task, self.indices.len());
        let group_size = group_size.min(self.indices.len() / rayon::current_num_threads()).max(1);
        let groups = self.indices.len().div_ceil(group_size);
        let taken = AtomicUsize::new(0);
        let queue = Mutex::new(Queue { next: 0, waiting: BTreeMap::new(), fold, outcome: Ok(()) });
        rayon::broadcast(|_| {
            while let Some(group) = Some(taken.fetch_add(1, Ordering::Relaxed)).filter(|&group| group < groups) {
                let indices = self.indices.clone().skip(group * group_size).take(group_size);
                let samples: Result<Vec<_>> = indices.map(|index| self.samples.get(index)).collect();
                let results = samples.and_then(|samples| map(group * group_size, &samples));
                if results.is_err() {
                    taken.fetch_max(groups, Ordering::Relaxed);
                }
                results.iter().flatten().for_each(|_| self.progress.step());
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
fn observe<O: Observer>(program: &Program, samples: &[Sample], observers: &mut [O]) -> Result<Vec<Vec<Tensor>>> {
    program.run_group(samples, observers).map_err(|error| {
        let culprit = samples.iter().find(|sample| program.run(sample, &mut ()).is_err()).unwrap_or(&samples[0]);
        error.within(format!("on the sample {}", culprit.name))
    })
}
