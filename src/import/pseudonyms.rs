//! Replaces the names of sessions, agents and applications where the user has given no key.
//!
//! A random key hides a name, but gives other hashes at each reading, and a schedule depends on
//! them. So each name is known by the id of the first row that had it. That is the same at each
//! reading, and holds nothing of the name.

use super::hints::Hints;
use crate::seed;
use crate::spill::SpillMap;
use crate::trace::Row;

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
        let Some(by_hash) = &mut self.by_hash else {
            return;
        };
        let shape = &mut row.shape;
        let names = [
            &mut shape.session,
            &mut shape.agent_hash,
            &mut shape.parent_agent_hash,
            &mut shape.application_hash,
        ];
        for (name, column) in names.into_iter().zip(0..) {
            let Some(hash) = name else { continue };
            // A table's sessions may be numbered 1, 2, 3, and the map needs keys that are well
            // mixed.
            let key = seed::mix(0, *hash);
            *hash = by_hash.recall(key).unwrap_or_else(|| {
                let pseudonym = seed::mix(row.id, column);
                by_hash.insert(key, pseudonym);
                pseudonym
            });
        }
    }
}
