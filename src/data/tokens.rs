//! Turns text into the tensors that a language network asks for, with a Hugging Face tokenizer.

use std::path::Path;

use itertools::Itertools;
use tokenizers::{EncodeOptions, Encoding, PaddingParams, PaddingStrategy, Tokenizer, TruncationParams};

use super::entry::{Entry, Input, first_fit};
use super::files::{MAX_FILE_BYTES, read_text};
use super::role::Role;
use super::source::{Numbers, Source};
use crate::error::{Error, Result, bail};
use crate::tensor::Tensor;

/// The most tokens in a sample.
const MAX_LENGTH: usize = 1 << 20;

pub struct Encoder {
    pub entry: Entry,
    /// One for each input of the entry.
    roles: Vec<Role>,
    tokenizer: Tokenizer,
    options: EncodeOptions,
}

impl Encoder {
    pub fn new(path: &Path, source: &Source, table: &str, entries: &[Entry]) -> Result<Self> {
        let (entry, roles) = first_fit(entries, |entry| roles(source, table, entry))?;
        let tokenizer = load(path).map_err(|error| error.at_key(format!("{table}.tokenizer")))?;
        let options = length(source, entry, &roles).and_then(|length| options(&tokenizer, length, source));
        let options = options.map_err(|error| error.at_key(format!("{table}.length")))?;
        Ok(Self { entry: entry.clone(), roles, tokenizer, options })
    }

    /// One tensor for each input.
    pub fn encode(&self, text: &str, pair: Option<&str>) -> Result<Vec<Tensor>> {
        let pending = match pair {
            Some(second) => self.tokenizer.encode((text, second), &self.options),
            None => self.tokenizer.encode(text, &self.options),
        };
        match pending.wait().map_err(Error::new)?.first() {
            Some(encoding) if (1..=MAX_LENGTH).contains(&encoding.len()) => {
                self.entry.inputs.iter().zip(&self.roles).map(|(input, role)| feed(input, role, encoding)).collect()
            }
            _ => bail!("the text must give 1 to {MAX_LENGTH} tokens"),
        }
    }
}

fn load(path: &Path) -> Result<Tokenizer> {
    tokenizers::from_str(&read_text(path, MAX_FILE_BYTES)?).map_err(|cause| {
        Error::new(format!("{} is not a tokenizer that can be read: {cause}", path.display()))
            .with_help("name the model's `tokenizer.json`, which `save_pretrained` writes for a fast tokenizer")
    })
}

fn roles(source: &Source, table: &str, entry: &Entry) -> Result<Vec<Role>> {
    const OUTPUTS: &str = "`input_ids`, `attention_mask`, `token_type_ids` or `position_ids`";
    let key = format!("{table}.inputs");
    let renamed = entry.by_input(source.inputs.as_ref(), &key)?;
    let fill = entry.by_input(source.fill.as_ref(), &format!("{table}.fill"))?;
    let is_lone = |input: &Input| entry.inputs.len() == 1 && !input.dtype.is_float();
    let role = |(index, input): (usize, &Input)| match (fill[index], renamed[index]) {
        (Some(numbers), _) => Ok(Role::Constant(numbers.clone())),
        (None, Some(output)) => Role::of(output).ok_or_else(|| {
            Error::new(format!("a tokenizer gives no `{output}`")).with_help(format!("write {OUTPUTS}")).at_key(&key)
        }),
        (None, None) => Role::of(&input.short_name).or(is_lone(input).then_some(Role::Ids)).ok_or_else(|| {
            let name = &input.name;
            Error::new(format!("text gives nothing for input `{name}`, which takes {}", input.described())).with_help(
                format!(
                    "give it {OUTPUTS}, as in `inputs = {{ {name:?} = \"input_ids\" }}`, or a constant with `fill`"
                ),
            )
        }),
    };
    let roles: Vec<_> = entry.inputs.iter().enumerate().map(role).try_collect()?;
    if !roles.contains(&Role::Ids) {
        return Err(Error::new("no input takes the tokens").with_help("name it: `inputs = { NAME = \"input_ids\" }`"));
    }
    Ok(roles)
}

/// The length that the table asks for, or the one that the network fixes.
fn length(source: &Source, entry: &Entry, roles: &[Role]) -> Result<Option<usize>> {
    let ids = &entry.inputs[roles.iter().position(|role| *role == Role::Ids).unwrap_or(0)];
    match (source.length, ids.rank().and_then(|rank| ids.size(rank.checked_sub(1)?))) {
        (Some(asked), Some(fixed)) if asked != fixed => {
            Err(Error::new(format!("`length` is {asked}, but input `{}` takes {}", ids.name, ids.described()))
                .with_help("remove `length`: the input's own is the default"))
        }
        (asked, fixed) => Ok(asked.or(fixed)),
    }
}

/// The tokenizer's own padding and truncation give the sides and the pad token, but never the length.
fn options(tokenizer: &Tokenizer, length: Option<usize>, source: &Source) -> Result<EncodeOptions> {
    let Some(length) = length else { return Ok(EncodeOptions::default().without_padding().without_truncation()) };
    let templates = tokenizer.get_post_processor();
    let special = if source.pair_column.is_some() { templates.pair() } else { templates.single() }.n_special();
    if !(special + 1..=MAX_LENGTH).contains(&length) {
        bail!(
            "the length must be above the tokenizer's {special} special tokens and at most {MAX_LENGTH}, not {length}"
        );
    }
    let mut padding = tokenizer.get_padding().cloned().unwrap_or_else(|| {
        // GPT-2 and its like have no pad token, and are padded with their end-of-text token.
        let usual = ["[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "<|end_of_text|>", "</s>"];
        let mut padding = PaddingParams::default();
        padding.pad_id = usual.iter().find_map(|token| tokenizer.token_to_id(token)).unwrap_or(0);
        padding
    });
    padding.strategy = PaddingStrategy::Fixed(length);
    padding.pad_to_multiple_of = None;
    let mut truncation = TruncationParams::new(length);
    if let Some(own) = tokenizer.get_truncation() {
        truncation.direction = own.direction;
    }
    Ok(EncodeOptions::default().with_padding(padding).with_truncation(truncation))
}

fn feed(input: &Input, role: &Role, encoding: &Encoding) -> Result<Tensor> {
    let length = encoding.len();
    let widened = |bytes: Option<&[u8]>, default: i64| {
        bytes.map_or_else(|| vec![default; length], |bytes| bytes.iter().copied().map(i64::from).collect())
    };
    let values = match role {
        Role::Ids => encoding.ids().iter().copied().map(i64::from).collect(),
        Role::Mask => widened(encoding.attention_mask(), 1),
        Role::Types => widened(encoding.type_ids(), 0),
        Role::Positions => {
            let padded = encoding.attention_mask().map_or(0, |mask| mask.iter().take_while(|&&kept| kept == 0).count());
            (0..length).map(|position| position.saturating_sub(padded) as i64).collect()
        }
        Role::Past | Role::UsesCache => return input.filled(&Numbers::All(0.0), &[0; 3]),
        Role::Constant(numbers) => return input.filled(numbers, &[length]),
    };
    let leading = input.rank().unwrap_or(2).saturating_sub(1);
    Ok(Tensor::from_vec([vec![1; leading], vec![length]].concat(), values))
}
