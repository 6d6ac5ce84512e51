//! The short pipeline file that `quantline init` writes for a network.

use std::path::Path;

use itertools::Itertools;

use crate::data::{Entry, Geometry, Role};
use crate::ir::{Format, Network};

/// A commented pipeline that fits the network's inputs. `network_path` is as seen from the new file.
pub fn starter(network: &Network, network_path: &Path) -> String {
    let entry = Entry::all(network).swap_remove(0);
    let path = quoted(&network_path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/"));
    let extension = if network.format == Format::Onnx { "onnx" } else { "tflite" };
    let stem = network_path.file_stem().unwrap_or_default().to_string_lossy();
    let export = quoted(&format!("out/{stem}.int8.{extension}"));
    let inputs = entry.inputs.iter().take(8).map(|input| format!("{} {}", input.name, input.described())).join(", ");
    let more = if entry.inputs.len() > 8 { ", ..." } else { "" };
    let inputs = inputs.replace(char::is_control, " ");
    let samples = text(&entry).or_else(|| images(&entry)).unwrap_or_else(|| arrays(&entry));
    let samples = samples.iter().map(|(line, comment)| commented(line, comment)).join("\n");
    let effort = commented("effort = \"balanced\"", "fast, balanced or best");
    format!(
        "# Paths are relative to this file. `quantline plan` needs no samples; `quantline run` does.\n\n\
         [network]\npath = {path}\n# Inputs: {inputs}{more}\n\n\
         # A hundred or so samples like those that the network will meet.\n[[calibration]]\n{samples}\n\n\
         [quantize]\n{effort}\n\n\
         [export]\npath = {export}\n# report = \"out/report.html\"\n"
    )
}

/// Lines of the `[[calibration]]` table, each with its comment.
type Lines = Vec<(String, &'static str)>;

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn commented(line: &str, comment: &str) -> String {
    format!("{line:<31} # {comment}")
}

fn text(entry: &Entry) -> Option<Lines> {
    let roles: Vec<_> = entry.inputs.iter().map(|input| Role::of(&input.short_name)).collect::<Option<_>>()?;
    let ids = &entry.inputs[roles.iter().position(|role| *role == Role::Ids)?];
    let length = ids.rank().and_then(|rank| ids.size(rank.checked_sub(1)?)).unwrap_or(128);
    Some(vec![
        ("text = \"sentences.txt\"".into(), "one sample a line; or .csv, .tsv or .jsonl with `column`"),
        ("tokenizer = \"tokenizer.json\"".into(), "the model's Hugging Face tokenizer"),
        (format!("length = {length}"), "tokens a sample, by truncating and padding"),
    ])
}

fn images(entry: &Entry) -> Option<Lines> {
    let (input, others) = entry.inputs.split_first().filter(|(first, _)| first.rank() == Some(4))?;
    let geometry = Geometry::of(input, entry.format, None)?;
    if geometry.channels == 4 || others.iter().any(|other| other.name != "pixel_mask") {
        return None;
    }
    let mut lines = vec![("images = \"images\"".to_owned(), "a folder, or a glob such as \"photos/*.jpg\"")];
    let [height, width] = geometry.size.map(|side| side.unwrap_or(224));
    if ![height, width].iter().all(|side| (8..=16384).contains(side)) {
        return None;
    }
    let is_imagenet = (height, width, geometry.channels) == (224, 224, 3);
    if is_imagenet {
        lines.push(("resize = 256".into(), "the shorter side, or [height, width]"));
        lines.push(("crop = 224".into(), "the centre to keep"));
    } else {
        lines.push((format!("resize = [{height}, {width}]"), "height and width; one number is the shorter side"));
    }
    if input.dtype.is_float() {
        let (mean, std, comment) = match entry.format {
            Format::Onnx if is_imagenet => {
                ("[0.485, 0.456, 0.406]", "[0.229, 0.224, 0.225]", "ImageNet's values: use those of your training")
            }
            _ => ("0.0", "1.0", "this gives 0..1: use the values of your training"),
        };
        lines.push((format!("mean = {mean}"), "the input is (pixel / 255 - mean) / std"));
        lines.push((format!("std = {std}"), comment));
    }
    if !others.is_empty() {
        lines.push(("fill = { pixel_mask = 1 }".into(), "every pixel counts"));
    }
    Some(lines)
}

fn arrays(entry: &Entry) -> Lines {
    vec![match entry.inputs.len() {
        1 => ("arrays = \"samples.npy\"".into(), "from numpy.save; the first axis counts samples"),
        _ => {
            ("arrays = \"samples.npz\"".into(), "from numpy.savez, named as the inputs; the first axis counts samples")
        }
    }]
}
