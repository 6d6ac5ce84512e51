//! `quantline._native`: what the Python package needs of the library, in plain types.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use quantline::cli::embedded::{self, Array, Mode};
use quantline::{ErrorKind, Progress};

// It keeps freed memory, which spares the executor a page fault for every fresh activation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The exception of `quantline._errors` for an error's kind.
fn exception(error: quantline::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Io => "FileError",
        ErrorKind::Network => "NetworkError",
        ErrorKind::Settings => "SettingsError",
        ErrorKind::Samples => "SamplesError",
        ErrorKind::Accuracy => "AccuracyError",
        _ => "Error",
    };
    Python::attach(|py| {
        let made =
            py.import("quantline._errors").and_then(|all| all.call_method1(class, (embedded::diagnostic(&error),)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// A task, its steps done and in all, and the lines for a log that have not been fetched.
type Status = (String, usize, usize, Vec<String>);

/// Python polls it, so that no worker ever waits for the GIL.
#[derive(Default)]
struct Watch {
    status: Mutex<Status>,
    is_cancelled: AtomicBool,
}

impl Watch {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().expect("no thread panicked")
    }
}

impl Progress for Watch {
    fn begin(&self, task: &str, steps: usize) {
        let mut status = self.status();
        (status.0, status.1, status.2) = (task.to_owned(), 0, steps);
    }

    fn step(&self) {
        self.status().1 += 1;
    }

    fn log(&self, line: &str) {
        self.status().3.push(embedded::printable(line).into_owned());
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

#[pyclass(frozen, module = "quantline._native")]
struct Job {
    /// `None` once it has run.
    job: Mutex<Option<embedded::Job>>,
    watch: Watch,
    #[pyo3(get)]
    inputs: Vec<Vec<[String; 2]>>,
    #[pyo3(get)]
    takes_sequences: bool,
    #[pyo3(get)]
    needs_labels: bool,
}

fn borrowed((name, dtype, shape, bytes): &Array<PyBackedBytes>) -> Array<&[u8]> {
    (name.clone(), dtype.clone(), shape.clone(), bytes)
}

fn has_run() -> PyErr {
    PyRuntimeError::new_err("the job has run already")
}

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python<'_>, file: PathBuf, is_network: bool, settings: &str) -> PyResult<Self> {
        let job = py.detach(|| embedded::Job::new(&file, is_network, settings)).map_err(exception)?;
        let (inputs, takes_sequences, needs_labels) = (job.inputs(), job.takes_sequences(), job.needs_labels());
        Ok(Self { job: Mutex::new(Some(job)), watch: Watch::default(), inputs, takes_sequences, needs_labels })
    }

    fn add(
        &self,
        py: Python<'_>,
        is_evaluation: bool,
        arrays: Vec<Array<PyBackedBytes>>,
        labels: Option<Array<PyBackedBytes>>,
    ) -> PyResult<()> {
        let (arrays, labels) = (arrays.iter().map(borrowed).collect::<Vec<_>>(), labels.as_ref().map(borrowed));
        let add = || Some(self.job.lock().expect("no thread panicked").as_mut()?.add(is_evaluation, &arrays, labels));
        py.detach(add).ok_or_else(has_run)?.map_err(exception)
    }

    /// `metric` returns `None` to end the run, and must not raise.
    fn run(
        &self,
        py: Python<'_>,
        command: &str,
        metric: Option<Py<PyAny>>,
        threads: usize,
        cache: bool,
    ) -> PyResult<Finished> {
        let mode = match command {
            "quantize" => Mode::Measure,
            "run" => Mode::Run,
            "check" => Mode::Check,
            "build" => Mode::Build,
            _ => return Err(PyValueError::new_err(format!("there is no command {command}"))),
        };
        let job = self.job.lock().expect("no thread panicked").take().ok_or_else(has_run)?;
        let score = |outputs: Vec<Vec<Array<embedded::Bytes>>>| {
            Python::attach(|py| {
                let array = |(name, dtype, shape, bytes): Array<embedded::Bytes>| {
                    (name, dtype, shape, PyByteArray::new(py, &bytes))
                };
                let outputs: Vec<Vec<_>> =
                    outputs.into_iter().map(|named| named.into_iter().map(array).collect()).collect();
                metric.as_ref()?.call1(py, (outputs,)).ok()?.extract::<f64>(py).ok()
            })
        };
        let run = || job.run(mode, metric.is_some().then_some(&score as _), &self.watch, threads, cache);
        py.detach(run).map(Finished).map_err(exception)
    }

    fn status(&self) -> Status {
        let mut status = self.watch.status();
        (status.0.clone(), status.1, status.2, std::mem::take(&mut status.3))
    }

    fn cancel(&self) {
        self.watch.is_cancelled.store(true, Ordering::Relaxed);
    }
}

#[pyclass(frozen, module = "quantline._native")]
struct Finished(embedded::Finished);

#[pymethods]
impl Finished {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn text(&self) -> String {
        self.0.text()
    }

    fn json(&self) -> String {
        self.0.json()
    }

    fn html(&self) -> Option<String> {
        self.0.html()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(&path)).map_err(exception)
    }
}

#[pyfunction]
fn loaded_from(library: PathBuf) {
    embedded::loaded_from(library);
}

#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| quantline::cli::run(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Finished, Job, loaded_from, main};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
