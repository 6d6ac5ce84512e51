//! How long work tells its caller where it is.

/// Receives progress from any thread. One task is under way at a time.
pub trait Progress: Sync {
    /// A task of `steps` steps begins, and the previous one is over.
    fn begin(&self, task: &str, steps: usize);
    /// One step of the current task is done.
    fn step(&self);
}

/// Progress that nobody watches.
pub struct Unwatched;

impl Progress for Unwatched {
    fn begin(&self, _task: &str, _steps: usize) {}
    fn step(&self) {}
}
