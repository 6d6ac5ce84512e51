//! The command line.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};

pub const CACHE_LIMIT_MIB: u64 = 2048;

/// Quantizes ONNX and TFLite networks as a pipeline file says, and records the result for review.
#[derive(Parser)]
#[command(name = "quantline", version, args_override_self = true, max_term_width = 110)]
#[command(after_help = "\
Examples:
  quantline init model.onnx     Write model.toml, a pipeline file to fill in
  quantline run model.toml      Write the quantized network, model.recipe and model.snap
  quantline build model.toml    Write the same network again, without the samples
  quantline check model.toml    In CI: fail if the snapshot would change

Exit status: 0 done, 1 a finding (a snapshot differs, or accuracy is under its limit), 2 could not run.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Threads to work on [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = thread_count)]
    pub threads: Option<NonZeroU16>,
    /// Neither read nor write the cache
    #[arg(long, global = true)]
    pub no_cache: bool,
    /// The cache's folder [default: `quantline` in the user's cache folder]
    #[arg(long, global = true, value_name = "FOLDER", value_hint = ValueHint::DirPath)]
    pub cache_dir: Option<PathBuf>,
    /// The most that the cache keeps, in mebibytes
    #[arg(long, global = true, value_name = "MIB", default_value_t = CACHE_LIMIT_MIB)]
    pub cache_limit_mib: u64,
    /// Keep off AVX-512, to try another CPU's kernels
    #[arg(long, global = true, hide = true, requires = "no_cache")]
    pub avx2: bool,
}

fn thread_count(text: &str) -> Result<NonZeroU16, &'static str> {
    text.parse().ok().filter(|count: &NonZeroU16| count.get() <= 1024).ok_or("expected a number from 1 to 1024")
}

#[derive(Args)]
pub struct Sets {
    /// Override one key of the pipeline file; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub sets: Vec<String>,
}

#[derive(Args)]
pub struct Detail {
    /// List everything, not only the first few of each kind
    #[arg(long)]
    all: bool,
}

impl Detail {
    /// How many items of one kind to list.
    pub fn limit(&self) -> usize {
        if self.all { usize::MAX } else { 10 }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a short, commented pipeline file that fits a network
    #[command(after_help = "\
Examples:
  quantline init resnet18.onnx
  quantline init models/kws.tflite --output pipelines/kws.toml")]
    Init {
        /// An .onnx or .tflite file
        network: PathBuf,
        /// The file to write, which must not exist [default: the network's name with .toml, in this folder]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Show what will be quantized, what stays float and why, without reading samples
    #[command(after_help = "\
Examples:
  quantline plan model.toml
  quantline plan model.toml --all --set quantize.target=qnn")]
    Plan {
        /// A pipeline file
        file: PathBuf,
        #[command(flatten)]
        sets: Sets,
        #[command(flatten)]
        detail: Detail,
    },
    /// Run pipelines; write each one's network, recipe, snapshot and report
    #[command(after_help = "\
Examples:
  quantline run model.toml
  quantline run model.toml --set quantize.effort=best --set export.report=out/report.html")]
    Run(Pipelines),
    /// Write each pipeline's network from its float network and its recipe, without the samples
    #[command(after_help = "Example:\n  quantline build model.toml")]
    Build(Pipelines),
    /// Run pipelines without writing; fail where a snapshot would change or a network is not its recipe's
    #[command(after_help = "\
Examples:
  quantline check pipelines/*.toml
  quantline check model.toml --set quantize.scheme=QAsymmS8    What would this setting change?
  quantline check --no-samples model.toml                      In a clone that lacks the samples")]
    Check {
        #[command(flatten)]
        pipelines: Pipelines,
        /// Read no samples: only verify the pipeline, recipe, snapshot and network against one another
        #[arg(long)]
        no_samples: bool,
    },
    /// Compare two snapshots; fail if they differ
    #[command(after_help = "\
Examples:
  quantline diff int8.snap int4.snap
  git show main:model.snap > before.snap && quantline diff before.snap model.snap --markdown")]
    Diff {
        /// The earlier snapshot
        before: PathBuf,
        /// The later snapshot
        after: PathBuf,
        /// Print Markdown, for a pull request
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
        #[command(flatten)]
        detail: Detail,
    },
    /// Put pipelines or snapshots side by side: size, accuracy and estimated speed
    #[command(mut_arg("files", |files| files.help("Pipeline files or snapshots")), after_help = "\
A pipeline without an up-to-date snapshot is run first. Nothing is written.

Examples:
  quantline compare int8.toml int4.toml float16.toml
  quantline compare *.snap --markdown")]
    Compare {
        #[command(flatten)]
        pipelines: Pipelines,
        /// Print Markdown, for a pull request
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
    },
    /// Show a network's inputs, outputs, operators, sizes and quantization parameters
    #[command(after_help = "\
Examples:
  quantline inspect model.onnx
  quantline inspect out/model.int8.tflite --json")]
    Inspect {
        /// An .onnx or .tflite file
        network: PathBuf,
    },
    /// Print the JSON Schema of the pipeline file, for completion in editors
    #[command(after_help = "Example:\n  quantline schema > quantline.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  quantline completions bash > ~/.local/share/bash-completion/completions/quantline"
    )]
    Completions {
        /// The shell to complete in
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Pipelines {
    /// Pipeline files
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub sets: Sets,
    #[command(flatten)]
    pub detail: Detail,
}
