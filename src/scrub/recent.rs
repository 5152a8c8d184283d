//! A map of bounded size that forgets what has not been used for the longest.

use foldhash::HashMap;

/// The map has two generations, each of about this size.
const GENERATION_BYTES: usize = 4 << 20;

pub trait HeapBytes {
    fn heap_bytes(&self) -> usize;
}

pub struct Recent<V> {
    newer: HashMap<u128, V>,
    newer_bytes: usize,
    older: HashMap<u128, V>,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self {
            newer: HashMap::default(),
            newer_bytes: 0,
            older: HashMap::default(),
        }
    }
}

/// The memory that an entry takes, with the map's spare room.
fn bytes_of<V: HeapBytes>(value: &V) -> usize {
    2 * size_of::<(u128, V)>() + value.heap_bytes()
}

impl<V: HeapBytes> Recent<V> {
    pub fn get_or(&mut self, key: u128, make: impl FnOnce() -> V) -> &V {
        if self.newer_bytes > GENERATION_BYTES {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.newer_bytes = 0;
        }
        self.newer.entry(key).or_insert_with(|| {
            let value = self.older.remove(&key).unwrap_or_else(make);
            self.newer_bytes += bytes_of(&value);
            value
        })
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.newer.len() + self.older.len()
    }

    pub fn take(&mut self, key: u128) -> Option<V> {
        let Some(value) = self.newer.remove(&key) else {
            return self.older.remove(&key);
        };
        self.newer_bytes -= bytes_of(&value);
        Some(value)
    }

    pub fn put(&mut self, key: u128, value: V) {
        self.take(key);
        self.get_or(key, || value);
    }
}
