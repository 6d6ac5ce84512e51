//! The command-line program: the only code that prints, and its exit codes.

mod arguments;
mod compare;
pub mod embedded;
mod inspect;
mod pipelines;
mod signals;
mod summary;
mod terminal;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;

use crate::config::{self, Pipeline};
use crate::error::{Error, InFile, Result};
use crate::output::Transaction;
use crate::pipeline::{self, Mode};
use crate::report::{diff::Diff, snapshot::Snapshot};
use crate::{exec, format};
use arguments::{Arguments, Command, Options};
use terminal::{print, print_json, shown};

/// The exit code. Of several pipelines, the highest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Done = 0,
    Finding = 1,
    Failed = 2,
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    ExitCode::from(run(std::env::args_os()))
}

/// Runs a command line, whose first word is the program's name, and returns its exit code.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, options } = Arguments::parse_from(arguments);
    exec::hide_caught_panics();
    let status = execute(command, &options).unwrap_or_else(|error| {
        terminal::complain(&error);
        Status::Failed
    });
    status as u8
}

fn execute(command: Command, options: &Options) -> Result<Status> {
    exec::limit_to_avx2(options.avx2);
    if let Some(threads) = options.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get().into()).build_global().map_err(Error::new)?;
    }
    match command {
        Command::Run(pipelines) => return pipelines::interpret_all(&pipelines, Mode::Run, options),
        Command::Build(pipelines) => return pipelines::interpret_all(&pipelines, Mode::Build, options),
        Command::Check { pipelines, no_samples } => {
            return pipelines::interpret_all(&pipelines, if no_samples { Mode::Verify } else { Mode::Check }, options);
        }
        Command::Diff { before, after, markdown, detail } => {
            let diff = Diff::between(&read_snapshot(&before)?, &read_snapshot(&after)?);
            let (verb, status) =
                if diff.changes.is_empty() { ("match", Status::Done) } else { ("differ", Status::Finding) };
            match (options.json, markdown) {
                (true, _) => print_json(&diff),
                (_, true) => print(&diff.markdown(detail.limit())),
                _ => print(&format!("{} and {} {verb}\n{}", shown(&before), shown(&after), diff.text(detail.limit()))),
            }?;
            return Ok(status);
        }
        Command::Compare { pipelines, markdown } => return compare::compare(&pipelines, markdown, options),
        Command::Plan { file, sets, detail } => {
            let record = pipeline::plan(&Pipeline::load(&file, &sets.sets)?)?;
            match options.json {
                true => print_json(&summary::plan_json(&record)),
                false => print(&summary::plan(&file, &record, detail.limit())),
            }
        }
        Command::Inspect { network } => {
            let facts = inspect::Facts::of(&network)?;
            if options.json { print_json(&facts) } else { print(&facts.text(&network)) }
        }
        Command::Init { network, output } => {
            let (file, blanks) = init(&network, output)?;
            match options.json {
                true => print_json(&json!({ "pipeline": file.to_string_lossy(), "blanks": blanks })),
                false => print(&format!(
                    "Wrote {0}. Fill in `{1}` in it, then: quantline run {0}\n",
                    shown(&file),
                    blanks.join("`, `")
                )),
            }
        }
        Command::Schema => print(&format!("{}\n", config::schema().trim_end())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "quantline", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }?;
    Ok(Status::Done)
}

fn read_snapshot(path: &Path) -> Result<Snapshot> {
    Snapshot::parse(&fs::read(path).in_file(path)?, &path.display().to_string())
}

/// Writes a starting pipeline, and returns its path and the keys that are left to fill in.
fn init(network_path: &Path, output: Option<PathBuf>) -> Result<(PathBuf, Vec<&'static str>)> {
    let network = format::load(network_path)?;
    let file = output.unwrap_or_else(|| Path::new(network_path.file_name().unwrap_or_default()).with_extension("toml"));
    let mut transaction = Transaction::begin(&[&file])?;
    if file.symlink_metadata().is_ok() {
        return Err(Error::new(format!("{} exists already", file.display()))
            .with_help("name another file with `--output`, or delete this one"));
    }
    let network_file = real_folder(network_path)?.join(network_path.file_name().unwrap_or_default());
    let starter = config::starter(&network, &network_file, &real_folder(&file)?)?;
    transaction.stage(&file, &[starter.text.into()])?;
    transaction.commit().map(|()| (file, starter.blanks))
}

/// Free of links, so that `..` from it leads where it seems to.
fn real_folder(file: &Path) -> Result<PathBuf> {
    fs::canonicalize(file.with_file_name(".")).in_file(file)
}
