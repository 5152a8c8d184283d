//! A stable sort of any number of items: chunks are sorted in memory, and then merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use bytemuck::Pod;

use super::vec::SpillVec;

const CHUNK_BYTES: usize = 8 << 20;

pub fn sorted<T: Pod, K: Ord>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> SpillVec<T> {
    sorted_in_chunks(items, key, CHUNK_BYTES / size_of::<T>())
}

fn sorted_in_chunks<T: Pod, K: Ord>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
    length: usize,
) -> SpillVec<T> {
    let mut items = items.peekable();
    let mut list = SpillVec::default();
    let mut chunk = Vec::new();
    let mut starts = vec![0];
    while items.peek().is_some() {
        chunk.clear();
        chunk.extend(items.by_ref().take(length));
        chunk.sort_by_key(&key);
        if list.last().is_some_and(|last| key(&last) > key(&chunk[0])) {
            starts.push(list.len());
        }
        list.extend_from_slice(&chunk);
    }
    drop(chunk);
    if starts.len() == 1 {
        return list;
    }
    starts.push(list.len());
    let mut sources: Vec<_> = starts
        .windows(2)
        .map(|ends| list.range(ends[0]..ends[1]).peekable())
        .collect();
    let first_key = |source: usize| Reverse((key(&list.get(starts[source])), source));
    let mut next: BinaryHeap<_> = (0..sources.len()).map(first_key).collect();
    let mut merged = SpillVec::default();
    while let Some(mut least) = next.peek_mut() {
        let source = least.0.1;
        merged.push(sources[source].next().expect("its key was in the heap"));
        match sources[source].peek() {
            Some(item) => *least = Reverse((key(item), source)),
            None => drop(PeekMut::pop(least)),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]
        #[test]
        fn it_gives_what_a_stable_sort_does(
            mut items in prop::collection::vec([0..9u32, 0..999], 0..200),
            length in 1..50usize,
        ) {
            let sorted = super::sorted_in_chunks(items.iter().copied(), |item| item[0], length);
            items.sort_by_key(|item| item[0]);
            prop_assert!(sorted.iter().eq(items));
        }
    }
}
