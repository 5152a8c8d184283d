//! The only strings of a client's that are kept: its class, and its model or adapter. Each is kept
//! only if it looks like a name, and only so many different ones, so neither can carry text into a
//! trace.

use std::collections::HashMap;

use crate::scrub::HashKey;
use crate::trace::Name;
use crate::trace::names::{
    MAX_CLASS_BYTES, looks_like_a_name, looks_like_a_replica, looks_like_a_sent_model,
};

pub struct NameFilter {
    kind: &'static str,
    is_name: fn(&str) -> bool,
    max_names: usize,
    key: HashKey,
    stores_only_pseudonyms: bool,
    /// Whether a name that may not be stored gets a pseudonym, so that its requests stay apart from
    /// the others.
    keeps_apart: bool,
    known: HashMap<String, Name>,
    warned: bool,
}

impl NameFilter {
    pub fn for_classes(key: HashKey, stores_only_pseudonyms: bool) -> Self {
        Self {
            kind: "class",
            is_name: |name| looks_like_a_name(name, MAX_CLASS_BYTES),
            max_names: 64,
            key,
            stores_only_pseudonyms,
            keeps_apart: false,
            known: HashMap::new(),
            warned: false,
        }
    }

    pub fn for_models(key: HashKey, stores_only_pseudonyms: bool) -> Self {
        Self {
            kind: "model",
            is_name: looks_like_a_sent_model,
            max_names: 512,
            keeps_apart: true,
            ..Self::for_classes(key, stores_only_pseudonyms)
        }
    }

    pub fn for_replicas(key: HashKey) -> Self {
        Self {
            kind: "replica",
            is_name: looks_like_a_replica,
            // Pods come and go for as long as a recorder runs.
            max_names: 65_536,
            ..Self::for_models(key, false)
        }
    }

    /// The name to store, if any. Requests that the upstream did not accept may fill only half of
    /// `max_names`, so that strangers cannot use them all up.
    pub fn admit(&mut self, name: &str, accepted: bool) -> Option<Name> {
        if let Some(known) = self.known.get(name) {
            return Some(known.clone());
        }
        let has_room = self.known.len()
            < if accepted {
                self.max_names
            } else {
                self.max_names / 2
            };
        let is_name = (self.is_name)(name);
        let gets_pseudonym = self.stores_only_pseudonyms
            || !is_name && self.keeps_apart && accepted && !name.is_empty();
        let is_lost = !has_room || !is_name && !self.stores_only_pseudonyms;
        if is_lost && !self.warned {
            self.warned = true;
            tracing::warn!(
                kind = self.kind,
                "a name was left out: it is not short and plain, or there are too many \
                 (docs/privacy.md)"
            );
        }
        if !has_room || !is_name && !gets_pseudonym {
            return None;
        }
        let stored: Name = if gets_pseudonym {
            format!(
                "{}-{}",
                self.kind,
                hex::encode(&self.key.hash(self.kind, &[name.as_bytes()])[..5])
            )
            .into()
        } else {
            name.into()
        };
        self.known.insert(name.into(), stored.clone());
        Some(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_names_of_models_and_prose_addresses_and_keys_get_pseudonyms() {
        let mut models = NameFilter::for_models(HashKey::random(), false);
        for name in [
            "meta-llama/Llama-3.1-8B:lora_1",
            "/models/llama-70b",
            "./llama.gguf",
        ] {
            assert_eq!(models.admit(name, true).as_deref(), Some(name));
        }
        for text in [
            "two words",
            "ann@example.com",
            "sk-abc123",
            "https://x/y",
            &"m".repeat(97),
        ] {
            assert_eq!(models.admit(text, false), None, "{text}");
            assert!(
                models.admit(text, true).unwrap().starts_with("model-"),
                "{text}"
            );
        }
    }

    #[test]
    fn refused_requests_cannot_use_up_the_names() {
        let mut classes = NameFilter::for_classes(HashKey::random(), false);
        let mut admitted = |prefix, accepted| {
            (0..100)
                .filter(|n| classes.admit(&format!("{prefix}{n}"), accepted).is_some())
                .count()
        };
        assert_eq!([admitted("junk", false), admitted("real", true)], [32, 32]);
    }
}
