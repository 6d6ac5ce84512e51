//! What tells a streaming network or the decoder of an encoder-decoder, and what they need in a pipeline.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Deserialize;

use super::side_files;
use crate::data::{Entry, Role, read_text};
use crate::ir::{Dim, Network, ValueId};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The inputs that seem to be fed by an output, each with that output's name.
pub fn states(network: &Network) -> Vec<(usize, &str)> {
    let main = network.main();
    let fed = |(position, &input): (usize, &ValueId)| {
        let alike = |other: &&ValueId| have_one_form(network, input, **other);
        let is_named_alike = |output: &&ValueId| stem(&network[**output].name) == stem(&network[input].name);
        let by_name = main.outputs.iter().filter(alike).filter(is_named_alike).exactly_one().ok();
        let is_fixed = network[input].shape.iter().flatten().all(|size| size.fixed().is_some());
        let is_unique = is_fixed && main.inputs.iter().filter(alike).count() == 1;
        let by_shape = main.outputs.iter().filter(alike).exactly_one().ok().filter(|_| is_unique && position > 0);
        let output = by_name.or(by_shape).filter(|_| Role::of(&network[input].name).is_none())?;
        Some((position, network[*output].name.as_str()))
    };
    let pairs = main.inputs.iter().enumerate().filter_map(fed).collect_vec();
    // A stream has an input and a result besides its state.
    if pairs.len() < main.inputs.len().min(main.outputs.len()) { pairs } else { Vec::new() }
}

fn have_one_form(network: &Network, a: ValueId, b: ValueId) -> bool {
    let fit = |(a, b): (&Dim, &Dim)| a.fixed().zip(b.fixed()).is_none_or(|(a, b)| a == b);
    let shapes = network[a].shape.as_ref().zip(network[b].shape.as_ref());
    network[a].dtype == network[b].dtype && shapes.is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(fit))
}

/// A name without what tells a state's two ends apart, as in `cache_out`, `next_state`, `stateN` or `r1o`.
fn stem(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_alphanumeric());
    let kept =
        words.filter(|word| !["in", "out", "new", "next", "prev"].contains(&word.to_lowercase().as_str())).join("");
    let is_marked = |rest: &&str| rest.len() == 1 || rest.ends_with(|last: char| last.is_ascii_digit());
    kept.strip_suffix('N').or(kept.strip_suffix(['n', '0', 'i', 'o']).filter(is_marked)).unwrap_or(&kept).to_owned()
}

/// Whether an entry decodes tokens from what an encoder gives it.
pub fn follows_encoder(entry: &Entry) -> bool {
    let has = |test: &dyn Fn(&str) -> bool| entry.inputs.iter().any(|input| test(&input.short_name));
    has(&|name| Role::of(name) == Some(Role::Ids)) && has(&|name| name == "encoder_hidden_states")
}

pub fn encoder_beside(decoder: &Path) -> Option<PathBuf> {
    ["encoder_model.onnx", "encoder.onnx"].into_iter().find_map(|name| side_files::find(decoder, name))
}

/// `generation_config.json`, or an older `config.json`.
#[derive(Deserialize)]
struct Generation {
    decoder_start_token_id: u32,
    /// Positions and tokens. A token that is left open, such as Whisper's language, fails to parse.
    forced_decoder_ids: Option<Vec<(usize, u32)>>,
}

/// The tokens that decoding starts from, if a file beside the network gives all of them.
pub fn prompt(decoder: &Path) -> Option<Vec<u32>> {
    let of_file = |name| {
        let text = read_text(&side_files::find(decoder, name)?, MAX_FILE_BYTES).ok()?;
        let Generation { decoder_start_token_id, forced_decoder_ids } = serde_json::from_str(&text).ok()?;
        let forced = forced_decoder_ids.into_iter().flatten().sorted().map(|(_, token)| token);
        Some([decoder_start_token_id].into_iter().chain(forced).collect())
    };
    ["generation_config.json", "config.json"].into_iter().find_map(of_file)
}

/// The preprocessor beside a network, if it makes features of sound that quantline can compute.
pub fn sound_preprocessor(network: &Path) -> Option<PathBuf> {
    side_files::find(network, "preprocessor_config.json").filter(|path| crate::data::is_sound_preprocessor(path))
}
