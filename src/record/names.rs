//! The only strings of a client's that are kept: its class, and its model or adapter. Each is kept only if it
//! looks like a name, and only so many different ones, so neither can carry text into a trace.

use std::collections::HashMap;

use crate::scrub::HashKey;
use crate::seed;
use crate::trace::Name;
use crate::trace::names::{MAX_CLASS_BYTES, MAX_MODEL_BYTES, looks_like_a_name};

pub struct NameFilter {
    kind: &'static str,
    max_bytes: usize,
    max_names: usize,
    pseudonym_key: Option<HashKey>,
    known: HashMap<String, Name>,
    warned: bool,
}

impl NameFilter {
    pub fn for_classes(pseudonym_key: Option<HashKey>) -> Self {
        Self {
            kind: "class",
            max_bytes: MAX_CLASS_BYTES,
            max_names: 64,
            pseudonym_key,
            known: HashMap::new(),
            warned: false,
        }
    }

    pub fn for_models(pseudonym_key: Option<HashKey>) -> Self {
        Self { kind: "model", max_bytes: MAX_MODEL_BYTES, max_names: 512, ..Self::for_classes(pseudonym_key) }
    }

    /// The name to store, if any. Requests that the upstream did not accept may fill only half of the
    /// places, so that strangers cannot use them all up.
    pub fn admit(&mut self, name: &str, accepted: bool) -> Option<Name> {
        if let Some(known) = self.known.get(name) {
            return Some(known.clone());
        }
        let has_room = self.known.len() < if accepted { self.max_names } else { self.max_names / 2 };
        let stored: Name = match &self.pseudonym_key {
            Some(key) if has_room => {
                format!("{}-{}", self.kind, seed::hex(&key.hash(self.kind, &[name.as_bytes()])[..5])).into()
            }
            None if has_room && looks_like_a_name(name, self.max_bytes) => name.into(),
            _ => {
                if !std::mem::replace(&mut self.warned, true) {
                    tracing::warn!(
                        kind = self.kind,
                        "a name was left out: it is not short and plain, or there are too many (docs/privacy.md)"
                    );
                }
                return None;
            }
        };
        self.known.insert(name.into(), stored.clone());
        Some(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_paths_addresses_and_keys_are_not_names() {
        let mut models = NameFilter::for_models(None);
        assert!(models.admit("meta-llama/Llama-3.1-8B:lora_1", true).is_some());
        for text in [
            "two words",
            "/home/ann/model.gguf",
            "ann@example.com",
            "sk-abc123",
            "https://x/y",
            "",
            &"m".repeat(97),
        ] {
            assert_eq!(models.admit(text, true), None, "{text}");
        }
    }

    #[test]
    fn refused_requests_cannot_use_up_the_names() {
        let mut classes = NameFilter::for_classes(None);
        let mut admitted = |prefix, accepted| {
            (0..100).filter(|n| classes.admit(&format!("{prefix}{n}"), accepted).is_some()).count()
        };
        assert_eq!([admitted("junk", false), admitted("real", true)], [32, 32]);
    }
}
