//! A stable sort of any number of items: stretches are sorted in memory, and then merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use bytemuck::Pod;

use super::vec::SpillVec;

const STRETCH_BYTES: usize = 8 << 20;

pub fn sorted<T: Pod, K: Ord>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> SpillVec<T> {
    sorted_in_stretches(items, key, STRETCH_BYTES / size_of::<T>())
}

fn sorted_in_stretches<T: Pod, K: Ord>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
    length: usize,
) -> SpillVec<T> {
    let mut items = items.peekable();
    let mut list = SpillVec::default();
    let mut stretch = Vec::new();
    let mut starts = vec![0];
    while items.peek().is_some() {
        stretch.clear();
        stretch.extend(items.by_ref().take(length));
        stretch.sort_by_key(&key);
        if list
            .last()
            .is_some_and(|last| key(&last) > key(&stretch[0]))
        {
            starts.push(list.len());
        }
        list.extend_from_slice(&stretch);
    }
    drop(stretch);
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
        fn it_gives_what_a_stable_sort_does(mut items in prop::collection::vec([0..9u32, 0..999], 0..200), length in 1..50usize) {
            let sorted = super::sorted_in_stretches(items.iter().copied(), |item| item[0], length);
            items.sort_by_key(|item| item[0]);
            prop_assert!(sorted.iter().eq(items));
        }
    }
}
