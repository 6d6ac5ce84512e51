//! The short pipeline file that `quantline init` writes for a network.
//!
//! It states only what the network or a file beside it says. The rest is left blank, for the user to fill in.

mod preprocessing;
mod sequences;
mod side_files;
#[cfg(test)]
mod tests;

use std::path::Path;

use itertools::Itertools;
use serde::Serialize;

use crate::data::blanks::{BLANK, PIXEL_SCALES, hint};
use crate::data::{Entry, Geometry, Preprocessing, Role, Size, States};
use crate::error::Result;
use crate::format;
use crate::ir::{Format, Network};
use preprocessing::Described;

/// A commented pipeline file.
pub struct Starter {
    pub text: String,
    /// The keys that are left to fill in.
    pub blanks: Vec<&'static str>,
}

/// The pipeline for the network in `file`, to be saved in `folder`. Neither may lead through a linked folder.
pub fn starter(network: &Network, file: &Path, folder: &Path) -> Result<Starter> {
    let entry = Entry::all(network).swap_remove(0);
    let seen = |path: &Path| {
        let way = pathdiff::diff_paths(path, folder).unwrap_or_else(|| path.to_owned());
        way.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
    };
    let mut samples = Table::default();
    let states = sequences::states(network);
    if sequences::follows_encoder(&entry) {
        samples.decoder(file, &seen)?;
    } else {
        let mut unfed = entry.clone();
        states.iter().rev().for_each(|(position, _)| _ = unfed.inputs.remove(*position));
        samples.describe(network, &unfed, file, &seen)?;
    }
    let samples_note = match states.is_empty() {
        true => "A hundred or so samples like those that the network will meet.",
        false => "Some recordings like those that the network will meet. Each file is one sequence, without the state.",
    };
    for (position, output) in states {
        samples
            .lines
            .push(format!("\n{}", commented("[[state]]", "by name and shape; remove it if it is not fed back")));
        samples.lines.push(format!("input = {}\noutput = {}", written(&entry.inputs[position].name), written(output)));
    }

    let extension = if network.format == Format::Onnx { "onnx" } else { "tflite" };
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let (path, export) = (written(seen(file)), written(format!("out/{stem}.int8.{extension}")));
    let inputs = entry.inputs.iter().take(8).map(|input| format!("{} {}", input.name, input.described())).join(", ");
    let inputs = comment(&format!("Inputs: {inputs}{}", if entry.inputs.len() > 8 { ", ..." } else { "" }));
    let (lines, effort) = (samples.lines.join("\n"), commented("effort = \"balanced\"", "fast, balanced or best"));
    let four_bits = match States::find(network, &[])?.is_cache {
        true => format!(
            "\n{}\n# granularity = \"block\"",
            commented("# weight-bits = 4", "with the next line, a smaller file")
        ),
        false => String::new(),
    };
    let text = format!(
        "# Fill in each \"{BLANK}\" before `quantline run`. `quantline plan` works already.\n\
         # Paths are relative to this file.\n\n\
         [network]\npath = {path}\n{inputs}\n\n\
         # {samples_note}\n[[calibration]]\n{lines}\n\n\
         [quantize]\n{effort}{four_bits}\n\n\
         [export]\npath = {export}\n# report = \"out/report.html\"\n"
    );
    Ok(Starter { text, blanks: samples.blanks })
}

/// Whether a tokenizer can feed every input. A lone integer input takes tokens if there is a tokenizer beside it.
fn takes_text(entry: &Entry, file: &Path) -> bool {
    let roles: Option<Vec<_>> = entry.inputs.iter().map(|input| Role::of(&input.short_name)).collect();
    let is_lone = matches!(&entry.inputs[..], [input] if !input.dtype.is_float() && input.rank() == Some(2));
    roles.is_some_and(|roles| roles.contains(&Role::Ids))
        || is_lone && side_files::find(file, "tokenizer.json").is_some()
}

/// How the first input would hold an image, if images could feed the entry.
fn image_geometry(entry: &Entry) -> Option<Geometry> {
    let (input, others) = entry.inputs.split_first()?;
    let geometry = Geometry::of(input, entry.format, None)?;
    let has_sides = geometry.size.iter().flatten().all(|side| (8..=16384).contains(side));
    let has_axes = input.rank() == Some(4) || input.rank() == Some(3) && geometry.size.iter().all(Option::is_some);
    (has_sides && has_axes && others.iter().all(|other| other.name == "pixel_mask")).then_some(geometry)
}

/// The `[[calibration]]` table.
#[derive(Default)]
struct Table {
    lines: Vec<String>,
    blanks: Vec<&'static str>,
}

impl Table {
    fn set(&mut self, key: &str, value: impl Serialize, note: &str) {
        self.lines.push(commented(&format!("{key} = {}", written(value)), note));
    }

    fn blank(&mut self, key: &'static str) {
        self.set(key, BLANK, hint(key).unwrap_or_default());
        self.blanks.push(key);
    }

    fn set_or_blank(&mut self, key: &'static str, value: Option<impl Serialize>, note: &str) {
        match value {
            Some(value) => self.set(key, value, note),
            None => self.blank(key),
        }
    }

    /// The keys for what an entry takes. `seen` gives a path as the pipeline file sees it.
    fn describe(
        &mut self,
        network: &Network,
        entry: &Entry,
        file: &Path,
        seen: &dyn Fn(&Path) -> String,
    ) -> Result<()> {
        if takes_text(entry, file) {
            self.text(entry, side_files::find(file, "tokenizer.json").as_deref().map(seen));
        } else if let Some(preprocessor) = sequences::sound_preprocessor(file) {
            self.blank("audio");
            self.set("preprocessor", seen(&preprocessor), "found beside the network");
        } else if let Some(geometry) = image_geometry(entry) {
            match preprocessing::describe(network, file, &geometry)? {
                Described::Image(known, path) => self.images(entry, &geometry, &known, path.as_deref().map(seen)),
                // A spectrogram has the shape of a grey image, so a shape alone tells only colour images.
                Described::Nothing if geometry.channels == 3 && geometry.has_fixed_channels => {
                    self.images(entry, &geometry, &Preprocessing::default(), None);
                }
                Described::Nothing if geometry.size[0] == geometry.size[1] => self.arrays_or_images(entry, &geometry),
                Described::Nothing | Described::NoImage => self.arrays(entry),
            }
        } else {
            self.arrays(entry);
        }
        Ok(())
    }

    /// A decoder's samples are those of its encoder.
    fn decoder(&mut self, file: &Path, seen: &dyn Fn(&Path) -> String) -> Result<()> {
        let encoder = sequences::encoder_beside(file);
        match &encoder {
            Some(path) => {
                let (network, _) = format::load_with_files(path)?;
                self.describe(&network, &Entry::all(&network)[0], path, seen)?;
            }
            None => {
                self.lines.push(comment("The encoder's samples. `audio`, `images` or `text` can replace `arrays`."));
                self.blank("arrays");
            }
        }
        self.set_or_blank("encoder", encoder.as_deref().map(seen), "found beside the network");
        self.set_or_blank("prompt", sequences::prompt(file), "from the generation settings beside the network");
        Ok(())
    }

    fn text(&mut self, entry: &Entry, tokenizer: Option<String>) {
        self.blank("text");
        self.set_or_blank("tokenizer", tokenizer, "found beside the network");
        let ids = entry.inputs.iter().find(|input| Role::of(&input.short_name).is_none_or(|role| role == Role::Ids));
        match ids.and_then(|ids| ids.size(ids.rank()?.checked_sub(1)?)) {
            Some(length) => self.set("length", length, "the input's own, reached by truncating and padding"),
            None => self.lines.push(commented("# length = 128", "truncates and pads; else each text keeps its length")),
        }
    }

    /// What a preprocessor's file says is shown as a comment, since the file itself is read.
    fn stated(&mut self, key: &'static str, value: Option<impl Serialize>, is_in_file: bool) {
        match value {
            Some(value) if is_in_file => {
                self.lines.push(commented(&format!("# {key} = {}", written(value)), "from the preprocessor"));
            }
            value => self.set_or_blank(key, value, "from the network's metadata"),
        }
    }

    fn images(&mut self, entry: &Entry, geometry: &Geometry, known: &Preprocessing, file: Option<String>) {
        let is_in_file = file.is_some();
        self.blank("images");
        file.into_iter().for_each(|file| self.set("preprocessor", file, "found beside the network"));
        match (known.resize, geometry.size) {
            (None, _) if known.has_size => {}
            (None, [Some(height), Some(width)]) => {
                self.set("resize", Size::HeightWidth([height, width]), "the input's size; remove to crop, not stretch");
            }
            (resize, _) => self.stated("resize", resize, is_in_file),
        }
        if known.letterbox.is_some() {
            self.stated("letterbox", known.letterbox, is_in_file);
        } else if known.resize.is_none() && !is_in_file {
            self.lines.push(commented("# letterbox = 114", "keeps the aspect and pads, as most detectors expect"));
        }
        known.crop.into_iter().for_each(|crop| self.stated("crop", Some(crop), is_in_file));
        known.interpolation.into_iter().for_each(|filter| self.stated("interpolation", Some(filter), is_in_file));
        if geometry.channels > 1 {
            self.stated("channel-order", known.channel_order, is_in_file);
        }
        // An integer input takes pixels as they are.
        if entry.inputs[0].dtype.is_float() {
            if known.scale.is_none() {
                self.lines.extend(PIXEL_SCALES.lines().map(comment));
            }
            let scale = known.scale.as_ref();
            self.stated("divide", scale.map(|scale| shortest(scale.divide)), is_in_file);
            self.stated("mean", scale.map(|scale| per_channel(&scale.mean)), is_in_file);
            self.stated("std", scale.map(|scale| per_channel(&scale.std)), is_in_file);
        }
        if entry.inputs.len() > 1 {
            self.lines.push(commented("fill = { pixel_mask = 1 }", "every pixel counts"));
        }
    }

    fn arrays(&mut self, entry: &Entry) {
        self.blank("arrays");
        if entry.inputs.len() > 1 {
            self.lines.push(comment("Save them with numpy.savez, each array under its input's name."));
        }
    }

    fn arrays_or_images(&mut self, entry: &Entry, geometry: &Geometry) {
        self.arrays(entry);
        let mut images = Self::default();
        images.images(entry, geometry, &Preprocessing::default(), None);
        self.lines.push(format!("\n{}", comment("If the input is an image, these lines can replace `arrays`:")));
        self.lines.extend(images.lines.iter().map(|line| comment(line)));
    }
}

fn written(value: impl Serialize) -> String {
    toml::Value::try_from(value).expect("plain data serializes").to_string()
}

/// The number with the digits that a float32 needs, and not those of its nearest float64.
fn shortest(number: f32) -> f64 {
    number.to_string().parse().expect("a printed number parses")
}

fn per_channel(numbers: &[f32]) -> toml::Value {
    match numbers.iter().all_equal_value() {
        Ok(&all) => shortest(all).into(),
        Err(_) => numbers.iter().copied().map(shortest).collect_vec().into(),
    }
}

/// Names in a comment cannot end it.
fn comment(text: &str) -> String {
    format!("# {}", text.replace(char::is_control, " "))
}

fn commented(line: &str, note: &str) -> String {
    format!("{line:<31} {}", comment(note))
}
