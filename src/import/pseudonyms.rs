//! Replaces the names of sessions, agents, applications and replicas where the user has given no key.
//!
//! A random key hides a name, but gives other hashes at each reading, and a schedule depends on
//! them. So each name is known by the id of the first row that had it. That is the same at each
//! reading, and holds nothing of the name.

use super::hints::Hints;
use crate::scrub::HashKey;
use crate::seed;
use crate::spill::SpillMap;
use crate::trace::names::looks_like_a_replica;
use crate::trace::{Name, Row, classes, filter};

/// Starts the hash that stands for a replica until it is named. No real name has a NUL byte.
const HIDDEN_REPLICA: char = '\0';

/// A replica's name if that may be stored, and otherwise its hash for `Pseudonyms::name_replica`.
///
/// Further lines of `names` are other names of it. A mark follows for each of the user's `patterns`
/// that matches only a name which is not stored, so that a condition on an address still finds it.
pub fn of_replica(names: &str, key: &HashKey, patterns: &[String]) -> Name {
    let name = names.lines().next().unwrap_or_default();
    let is_stored = looks_like_a_replica(name);
    let needs_a_mark = |pattern: &&String| {
        let is_matched = |name| classes::matches(pattern, name);
        names.lines().any(is_matched) && !(is_stored && is_matched(name))
    };
    let marks = String::from_iter(
        patterns
            .iter()
            .filter(needs_a_mark)
            .map(|own| filter::mark_of(own)),
    );
    if is_stored {
        format!("{name}{marks}").into()
    } else {
        format!("{HIDDEN_REPLICA}{}{marks}", key.of_name(name)).into()
    }
}

pub struct Pseudonyms {
    /// `None` if the user has given a key, whose hashes must stay so that separate traces join.
    by_hash: Option<SpillMap<u64>>,
}

impl Pseudonyms {
    pub fn new(hints: &Hints) -> Self {
        Self {
            by_hash: hints.hash_key.is_none().then(SpillMap::default),
        }
    }

    /// Replaces the names in a row, which must have its final id already.
    pub fn apply(&mut self, row: &mut Row) {
        let shape = &mut row.shape;
        let names = [
            &mut shape.session,
            &mut shape.agent_hash,
            &mut shape.parent_agent_hash,
            &mut shape.application_hash,
        ];
        for (name, column) in names.into_iter().zip(0..) {
            *name = name.map(|hash| self.of(hash, seed::mix(row.id, column)));
        }
    }

    /// Names a replica whose own name may not be stored.
    pub fn name_replica(&mut self, row: &mut Row) {
        let replica = row.served.replica.as_deref().unwrap_or_default();
        let (hidden, marks) = replica.split_at(replica.find('-').unwrap_or(replica.len()));
        if let Some(Ok(hash)) = hidden.strip_prefix(HIDDEN_REPLICA).map(str::parse) {
            let pseudonym = self.of(hash, seed::mix(row.id, u64::MAX));
            row.served.replica = Some(format!("replica-{:08x}{marks}", pseudonym >> 32).into());
        }
    }

    /// The pseudonym of a name. A name that has none yet gets `unused`.
    fn of(&mut self, hash: u64, unused: u64) -> u64 {
        let Some(by_hash) = &mut self.by_hash else {
            return hash;
        };
        by_hash.recall(hash).unwrap_or_else(|| {
            by_hash.insert(hash, unused);
            unused
        })
    }
}
