//! Standard output and standard error: results, diagnostics, tables and the progress bar.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anstyle::Style;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use miette::{GraphicalReportHandler, GraphicalTheme, ThemeStyles};
use serde::Serialize;

use crate::error::{Error, Result, bail};
use crate::progress::Progress;
use crate::report::words::printable;

pub const STRONG: Style = Style::new().bold();
pub const QUIET: Style = Style::new().dimmed();

/// Writes a result; its styles reach a terminal only. A reader that has left is no fault, but a full disk is.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => bail!("cannot write to standard output: {cause}"),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    // The spelling that `printable` gives a character is also JSON's.
    print(&printable_lines(&serde_json::to_string_pretty(value).map_err(Error::new)?))
}

pub fn complain(error: &Error) {
    let _ = anstream::stderr().write_all(diagnostic(error).as_bytes());
}

/// An error with its place and its help, in colours.
pub fn diagnostic(error: &Error) -> String {
    let render = |styles| {
        let theme = GraphicalTheme { styles, ..GraphicalTheme::unicode() };
        let mut text = String::new();
        // Unwrapped, so that a path stays whole for a click or a search.
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).without_cause_chain();
        handler.render_report(&mut text, error).map_or_else(|_| format!("{error}\n"), |()| text)
    };
    // Our colours cannot be told from escape sequences in a name, so a message with such a name goes without.
    let plain = render(ThemeStyles::none());
    let safe = printable_lines(&plain);
    if safe == plain { render(ThemeStyles::ansi()) } else { safe }
}

fn printable_lines(text: &str) -> String {
    text.split_terminator('\n').map(|line| printable(line) + "\n").collect()
}

pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

/// Indented rows in columns. The cells may be users' text.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    const WIDEST_COLUMN: usize = 60;
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())).collect_vec();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).min(WIDEST_COLUMN));
    let line = |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).join("  ");
    rows.iter().map(|row| format!("  {}\n", line(row).trim_end())).collect()
}

/// A progress bar on standard error, cleared when dropped. Where that is no terminal, it writes lines for a log.
pub struct Bar {
    bar: ProgressBar,
    /// The pipeline's file, which starts each line.
    name: String,
    latest_line: Mutex<Instant>,
}

impl Bar {
    pub fn new(file: &Path) -> Self {
        let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { bar, name: shown(file), latest_line: Mutex::new(Instant::now()) }
    }
}

impl Progress for Bar {
    fn begin(&self, task: &str, steps: usize) {
        let template = if steps == 0 { "{spinner} {msg}" } else { "{spinner} {msg} {bar:30.cyan/dim} {pos}/{len}" };
        self.bar.set_style(ProgressStyle::with_template(template).expect("a valid template").progress_chars("━╸─"));
        self.bar.update(|state| {
            state.set_pos(0);
            state.set_len(steps as u64);
        });
        self.bar.set_message(printable(task).into_owned());
    }

    fn step(&self) {
        const LONGEST_SILENCE: Duration = Duration::from_secs(30);
        self.bar.inc(1);
        if self.bar.is_hidden() && self.latest_line.lock().expect("no thread panicked").elapsed() > LONGEST_SILENCE {
            self.log(&format!("{} {}/{}", self.bar.message(), self.bar.position(), self.bar.length().unwrap_or(0)));
        }
    }

    fn log(&self, line: &str) {
        *self.latest_line.lock().expect("no thread panicked") = Instant::now();
        let _ = self.bar.suspend(|| writeln!(anstream::stderr(), "{QUIET}{}: {}{QUIET:#}", self.name, printable(line)));
    }
}
