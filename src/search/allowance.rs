//! How much longer a search may go on.

use std::time::{Duration, Instant};

use crate::settings::Quantize;

#[derive(Default)]
pub struct Allowance {
    attempts_left: Option<usize>,
    deadline: Option<Instant>,
    /// The key that allowed no further attempt, once one was wanted.
    pub ended_by: Option<&'static str>,
    is_overdue: bool,
}

impl Allowance {
    pub fn from_now(settings: &Quantize) -> Self {
        let deadline =
            settings.max_search_seconds.and_then(|most| Instant::now().checked_add(Duration::from_secs(most)));
        Self { attempts_left: settings.max_search_attempts, deadline, ..Self::default() }
    }

    /// Takes an attempt, and says whether it is the last. `None` if none is left. Past the deadline, one is left only
    /// for a search that `is_unmet`.
    pub fn take(&mut self, is_unmet: bool) -> Option<bool> {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if self.attempts_left == Some(0) || is_late && (self.is_overdue || !is_unmet) {
            self.ended_by =
                Some(if self.attempts_left == Some(0) { "max-search-attempts" } else { "max-search-seconds" });
            return None;
        }
        (self.attempts_left, self.is_overdue) = (self.attempts_left.map(|left| left - 1), is_late);
        Some(is_late || self.attempts_left == Some(0))
    }
}
