//! One `[[calibration]]` or `[[evaluation]]` table, and the checks that need no file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::has_extension;
use super::given::Given;
use crate::error::{Error, Result};

/// Samples of one kind: `images`, `arrays`, `text`, `audio` or `manifest`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Source {
    /// A folder or a glob of JPEG, PNG, BMP, WebP, TIFF or GIF files.
    pub images: Option<PathBuf>,
    /// The length of the shorter side after scaling, or `[height, width]`.
    pub resize: Option<Size>,
    /// The filter for scaling. The default is `bilinear`.
    pub interpolation: Option<Interpolation>,
    /// The centre to keep after scaling: a square's side, or `[height, width]`.
    pub crop: Option<Size>,
    /// Scales each image to fit inside the input, or inside `resize`, and pads it with this level, from 0 to 255.
    pub letterbox: Option<u8>,
    /// Where `letterbox` puts the image. The default is `centre`.
    pub anchor: Option<Anchor>,
    /// What pixels of 0 to 255 are divided by. The default is 255, or 1 for an integer input.
    pub divide: Option<f32>,
    /// Subtracted after `divide`: one number, or one per channel.
    pub mean: Option<Numbers>,
    /// The divisor after `mean`: one number, or one per channel.
    pub std: Option<Numbers>,
    /// The order of colours in the input, and in `mean` and `std`. The default is `rgb`.
    pub channel_order: Option<ChannelOrder>,
    /// Where the input has its channels. The default follows the input's shape.
    pub layout: Option<Layout>,
    /// A `.npy` or `.npz` file, or a folder or glob of them. The first axis counts samples.
    /// A `.raw` or `.bin` file is one sample in the input's own type.
    pub arrays: Option<PathBuf>,
    /// For each input whose name differs, the array or the tokenizer output that feeds it.
    pub inputs: Option<BTreeMap<String, String>>,
    /// A `.txt`, `.csv`, `.tsv` or `.jsonl` file, or a folder or glob of them.
    pub text: Option<PathBuf>,
    /// The column that holds the text: its name or, without a header, its position from 0.
    pub column: Option<Column>,
    /// The column that holds the second text of a pair.
    pub pair_column: Option<Column>,
    /// A Hugging Face `tokenizer.json`.
    pub tokenizer: Option<PathBuf>,
    /// Tokens or frames of sound per sample, reached by cutting and padding. Without it each sample keeps its length.
    #[schemars(range(min = 1, max = 1_048_576))]
    pub length: Option<usize>,
    /// A WAV or FLAC file, or a folder or glob of them.
    pub audio: Option<PathBuf>,
    /// Hugging Face's `preprocessor_config.json`, or timm's `config.json`, which gives all of the preprocessing.
    pub preprocessor: Option<PathBuf>,
    /// The rate, in hertz, at which the network takes a plain waveform.
    pub sample_rate: Option<u32>,
    /// For a decoder: the network through which the samples pass first.
    pub encoder: Option<PathBuf>,
    /// With `encoder`: the tokens from which greedy decoding starts.
    pub prompt: Option<Vec<u32>>,
    /// ArmnnQuantizer's CSV, with rows of pass id, input binding id and tensor file.
    pub manifest: Option<PathBuf>,
    /// Constant values for the inputs that images, text or sound do not feed.
    pub fill: Option<BTreeMap<String, Numbers>>,
    /// The TFLite signature to feed. The default is the first whose inputs the samples fit.
    pub signature: Option<String>,
    /// For evaluation: a CSV of `file,label` rows or `"folders"` for images, an array's name or a `.npy` file for
    /// arrays, a column for text.
    pub labels: Option<Column>,
    /// The names of the classes in the network's order: a text file with one on each line, or Hugging Face's
    /// `config.json`. The default is the labels' own names, sorted.
    pub classes: Option<PathBuf>,
    /// Arrays that a program gives. `arrays` then only names them in messages.
    #[serde(skip)]
    pub given: Option<Given>,
    /// The keys that are still to be filled in, in the order in which they are written.
    #[serde(skip)]
    pub blanks: Vec<String>,
}

/// A size in pixels.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Size {
    Side(#[schemars(range(min = 1, max = 16384))] u32),
    HeightWidth(#[schemars(inner(range(min = 1, max = 16384)))] [u32; 2]),
}

/// One number for all places, or one for each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Numbers {
    All(f32),
    Each(Vec<f32>),
}

/// A name, or a position from 0.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Column {
    Position(usize),
    Name(String),
}

/// A filter for scaling, as Pillow defines it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interpolation {
    Nearest,
    #[default]
    Bilinear,
    Bicubic,
    Lanczos,
    Box,
}

/// A place in a frame.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Anchor {
    /// As Ultralytics does.
    #[default]
    Centre,
    /// As YOLOX does.
    TopLeft,
}

/// The order of colour channels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChannelOrder {
    #[default]
    Rgb,
    Bgr,
}

/// Channels first or channels last.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Nchw,
    Nhwc,
}

/// What a source reads. It displays as the key that names the files.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Images,
    Arrays,
    Text,
    Audio,
    Manifest,
}

impl fmt::Display for SourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Size {
    pub fn height_width(self) -> [u32; 2] {
        match self {
            Self::Side(side) => [side; 2],
            Self::HeightWidth(both) => both,
        }
    }
}

impl Numbers {
    pub fn as_slice(&self) -> &[f32] {
        match self {
            Self::All(number) => std::slice::from_ref(number),
            Self::Each(numbers) => numbers,
        }
    }
}

impl Source {
    /// The source's kind and files, if its keys go together. Errors blame keys under `table`.
    pub fn check(&self, table: &str) -> Result<(SourceKind, &Path)> {
        use SourceKind::{Arrays, Audio, Images, Manifest, Text};
        let fault = |key: &str, message: String, help: &str| {
            Err(Error::new(message).with_help(help).at_key(format!("{table}.{key}")))
        };
        let kinds = [
            (Images, &self.images),
            (Arrays, &self.arrays),
            (Text, &self.text),
            (Audio, &self.audio),
            (Manifest, &self.manifest),
        ];
        let mut named = kinds.into_iter().filter_map(|(kind, path)| Some((kind, path.as_deref()?)));
        let Some((kind, path)) = named.next() else {
            let help =
                "add one of `images`, `arrays`, `text`, `audio` and `manifest`, such as `images = \"photos/*.jpg\"`";
            return Err(Error::new("this table names no samples").with_help(help).at_key(table));
        };
        if let Some((second, _)) = named.next() {
            let message = format!("one table names both `{kind}` and `{second}`");
            return fault(&second.to_string(), message, "give each kind of samples a table of its own");
        }
        let keys: [(&str, bool, &[SourceKind]); _] = [
            ("letterbox", self.letterbox.is_some(), &[Images]),
            ("anchor", self.anchor.is_some(), &[Images]),
            ("classes", self.classes.is_some(), &[Images]),
            ("resize", self.resize.is_some(), &[Images]),
            ("interpolation", self.interpolation.is_some(), &[Images]),
            ("crop", self.crop.is_some(), &[Images]),
            ("divide", self.divide.is_some(), &[Images]),
            ("mean", self.mean.is_some(), &[Images]),
            ("std", self.std.is_some(), &[Images]),
            ("channel-order", self.channel_order.is_some(), &[Images]),
            ("layout", self.layout.is_some(), &[Images]),
            ("inputs", self.inputs.is_some(), &[Arrays, Text]),
            ("column", self.column.is_some(), &[Text]),
            ("pair-column", self.pair_column.is_some(), &[Text]),
            ("tokenizer", self.tokenizer.is_some(), &[Text]),
            ("length", self.length.is_some(), &[Text, Audio]),
            ("preprocessor", self.preprocessor.is_some(), &[Images, Audio]),
            ("sample-rate", self.sample_rate.is_some(), &[Audio]),
            ("fill", self.fill.is_some(), &[Images, Text, Audio]),
            ("labels", self.labels.is_some(), &[Images, Arrays, Text]),
        ];
        if let Some((key, _, kinds)) = keys.iter().find(|(_, given, kinds)| *given && !kinds.contains(&kind)) {
            let help = format!("remove it; it goes with `{}`", itertools::join(*kinds, "` or `"));
            return fault(key, format!("`{key}` does not apply to `{kind}`"), &help);
        }
        if self.letterbox.is_some() && self.crop.is_some() {
            return fault("crop", "`letterbox` keeps the whole image".into(), "remove `crop`, or `letterbox`");
        }
        if self.anchor.is_some() && self.letterbox.is_none() {
            return fault(
                "anchor",
                "`anchor` places a letterboxed image".into(),
                "add `letterbox = 114`, or remove it",
            );
        }
        if kind == Text && self.tokenizer.is_none() {
            return fault("text", "text needs a tokenizer".into(), "add `tokenizer = \"tokenizer.json\"`");
        }
        let has_prompt = self.prompt.as_ref().is_some_and(|prompt| !prompt.is_empty());
        if self.encoder.is_some() != has_prompt && self.blanks.is_empty() {
            let key = if self.prompt.is_some() { "prompt" } else { "encoder" };
            let help = "name the encoder's file, and list the decoder's first tokens, as in `prompt = [0]`";
            return fault(key, "a decoder needs both an `encoder` and a `prompt`".into(), help);
        }
        if kind != Text && matches!(self.labels, Some(Column::Position(_))) {
            let help = "name a CSV file for images, or an array for arrays";
            return fault("labels", format!("the labels of `{kind}` are not in a numbered column"), help);
        }
        let numbers = [
            ("divide", self.divide.as_slice(), true),
            ("mean", self.mean.as_ref().map_or(&[][..], Numbers::as_slice), false),
            ("std", self.std.as_ref().map_or(&[][..], Numbers::as_slice), true),
        ];
        for (key, numbers, is_divisor) in numbers {
            if let Some(bad) = numbers.iter().find(|&&number| !number.is_finite() || is_divisor && number == 0.0) {
                let help = if is_divisor { "write 1 to leave pixels as they are" } else { "write a finite number" };
                return fault(key, format!("`{key}` cannot be {bad}"), help);
            }
        }
        Ok((kind, path))
    }

    /// The labels' own file, where `labels` names one.
    pub fn label_file(&self) -> Option<&Path> {
        let Some(Column::Name(name)) = &self.labels else { return None };
        let path = Path::new(name);
        (self.images.is_some() && name != "folders" || self.arrays.is_some() && has_extension(path, &["npy"]))
            .then_some(path)
    }

    /// Replaces each path by what `resolve` makes of its key and itself.
    pub fn resolve_paths(&mut self, resolve: impl Fn(&str, &Path) -> PathBuf) {
        if let Some(file) = self.label_file() {
            self.labels = Some(Column::Name(resolve("labels", file).to_string_lossy().into_owned()));
        }
        let paths = [
            ("images", &mut self.images),
            ("arrays", &mut self.arrays),
            ("text", &mut self.text),
            ("tokenizer", &mut self.tokenizer),
            ("audio", &mut self.audio),
            ("preprocessor", &mut self.preprocessor),
            ("encoder", &mut self.encoder),
            ("manifest", &mut self.manifest),
            ("classes", &mut self.classes),
        ];
        for (key, path) in paths {
            *path = path.as_deref().map(|written| resolve(key, written));
        }
    }
}
