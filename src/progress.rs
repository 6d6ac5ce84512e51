//! How long work tells its caller where it is, and learns that it should stop.

use crate::error::{Error, ErrorKind, Result};

/// Receives progress from any thread. One task is under way at a time.
pub trait Progress: Sync {
    /// A task of `steps` steps begins, and the previous one is over.
    fn begin(&self, _task: &str, _steps: usize) {}

    /// One step of the current task is done.
    fn step(&self) {}

    /// A line for a log: what an attempt of the search for precision has reached.
    fn log(&self, _line: &str) {}

    /// Asked after each step. Once it is true, the work ends with [`ErrorKind::Cancelled`].
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// Progress that nobody watches.
pub struct Unwatched;

impl Progress for Unwatched {}

/// Reports a step, and fails if the caller has cancelled.
pub fn step(progress: &dyn Progress) -> Result<()> {
    progress.step();
    go_on(progress)
}

/// Fails if the caller has cancelled.
pub fn go_on(progress: &dyn Progress) -> Result<()> {
    if progress.is_cancelled() {
        Err(Error::new("the work was cancelled").of_kind(ErrorKind::Cancelled))
    } else {
        Ok(())
    }
}
