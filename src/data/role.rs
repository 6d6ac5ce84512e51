//! What each input of a language network takes, by its name.

use super::source::Numbers;

/// What text gives to an input.
#[derive(Debug, Clone, PartialEq)]
pub enum Role {
    Ids,
    Mask,
    Types,
    Positions,
    /// A decoder's keys and values from earlier steps, of which there are none.
    Past,
    /// Whether a merged decoder has a past.
    UsesCache,
    Constant(Numbers),
}

impl Role {
    /// The role that exporters mean by an input's name.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        Some(match () {
            () if name.starts_with("past") => Self::Past,
            () if name == "use_cache_branch" => Self::UsesCache,
            () if has(&["attention_mask", "input_mask"]) || name == "mask" => Self::Mask,
            () if has(&["type_ids", "segment_ids"]) => Self::Types,
            () if has(&["position_ids", "cache_position"]) => Self::Positions,
            () if has(&["input_ids", "word_ids", "token_ids"]) || name == "ids" || name == "tokens" => Self::Ids,
            () => return None,
        })
    }

    /// The same without the inputs that describe an encoder's tokens.
    pub fn in_decoder(name: &str) -> Option<Self> {
        Self::of(name).filter(|_| !name.starts_with("encoder"))
    }
}
