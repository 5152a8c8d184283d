//! A list that keeps its last pages in memory.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut, zeroed_vec};

use super::file::{PAGE_BYTES, Page};

const DEFAULT_MEMORY: usize = 2 << 20;
/// A cursor reads this part of a page at a time, and remembers this many parts.
const PARTS_PER_PAGE: usize = 8;
const REMEMBERED_PARTS: usize = 251;

pub struct SpillVec<T> {
    on_disk: Vec<Page>,
    in_memory: VecDeque<Vec<T>>,
    most_in_memory: usize,
    len: usize,
}

impl<T: Pod> Default for SpillVec<T> {
    fn default() -> Self {
        Self::with_memory(DEFAULT_MEMORY)
    }
}

impl<T: Pod> SpillVec<T> {
    const PER_PART: usize = PAGE_BYTES / PARTS_PER_PAGE / size_of::<T>();
    const PER_PAGE: usize = Self::PER_PART * PARTS_PER_PAGE;

    pub fn with_memory(bytes: usize) -> Self {
        let most_in_memory = (bytes / PAGE_BYTES).max(1);
        Self {
            on_disk: Vec::new(),
            in_memory: VecDeque::new(),
            most_in_memory,
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, item: T) {
        self.page_with_room().push(item);
        self.len += 1;
    }

    pub fn extend_from_slice(&mut self, mut items: &[T]) {
        while !items.is_empty() {
            let page = self.page_with_room();
            let (fitting, rest) = items.split_at(items.len().min(Self::PER_PAGE - page.len()));
            page.extend_from_slice(fitting);
            self.len += fitting.len();
            items = rest;
        }
    }

    pub fn append(&mut self, other: &Self) {
        for (page, within) in Self::split_at_pages(0..other.len) {
            self.extend_from_slice(&other.items_in_page(page, within));
        }
    }

    #[inline]
    fn page_with_room(&mut self) -> &mut Vec<T> {
        if self.len.is_multiple_of(Self::PER_PAGE) {
            self.add_page();
        }
        self.in_memory
            .back_mut()
            .expect("the last page is always in memory")
    }

    fn add_page(&mut self) {
        let mut page = Vec::new();
        if self.in_memory.len() == self.most_in_memory
            && let Some(stored) = Page::holding(cast_slice(&self.in_memory[0]))
        {
            page = self.in_memory.pop_front().unwrap_or_default();
            self.on_disk.push(stored);
            page.clear();
        } else if self.len > 0 {
            page.reserve_exact(Self::PER_PAGE);
        }
        self.in_memory.push_back(page);
    }

    /// Splits a range of items into each page that it touches and the range within that page.
    fn split_at_pages(
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> + Clone {
        (range.start / Self::PER_PAGE..range.end.div_ceil(Self::PER_PAGE)).map(move |page| {
            let first = page * Self::PER_PAGE;
            (
                page,
                range.start.saturating_sub(first)..(range.end - first).min(Self::PER_PAGE),
            )
        })
    }

    fn items_in_page(&self, page: usize, within: Range<usize>) -> Cow<'_, [T]> {
        let Some(on_disk) = self.on_disk.get(page) else {
            return Cow::Borrowed(&self.in_memory[page - self.on_disk.len()][within]);
        };
        let mut items = zeroed_vec(within.len());
        on_disk.read(within.start * size_of::<T>(), cast_slice_mut(&mut items));
        Cow::Owned(items)
    }

    /// The item at `index`, which costs a system call if it is on disk. A `Cursor` saves that for
    /// items that lie close together.
    pub fn get(&self, index: usize) -> T {
        let (page, within) = (index / Self::PER_PAGE, index % Self::PER_PAGE);
        let Some(on_disk) = self.on_disk.get(page) else {
            return self.in_memory[page - self.on_disk.len()][within];
        };
        let mut item = [T::zeroed()];
        on_disk.read(within * size_of::<T>(), cast_slice_mut(&mut item));
        item[0]
    }

    /// Lets `change` alter each item of a range, which it gets with its index.
    pub fn change(&mut self, range: Range<usize>, mut change: impl FnMut(usize, &mut T)) {
        for (page, within) in Self::split_at_pages(range) {
            let start = page * Self::PER_PAGE + within.start;
            let mut items = self.items_in_page(page, within).into_owned();
            items
                .iter_mut()
                .zip(start..)
                .for_each(|(item, index)| change(index, item));
            self.write(start, &items);
        }
    }

    pub fn first(&self) -> Option<T> {
        (self.len > 0).then(|| self.get(0))
    }

    pub fn last(&self) -> Option<T> {
        Some(self.get(self.len.checked_sub(1)?))
    }

    pub fn set(&mut self, index: usize, item: T) {
        self.write(index, &[item]);
    }

    /// Appends a range of items to `out`.
    pub fn read(&self, range: Range<usize>, out: &mut Vec<T>) {
        Self::split_at_pages(range)
            .for_each(|(page, within)| out.extend_from_slice(&self.items_in_page(page, within)));
    }

    pub fn write(&mut self, start: usize, mut items: &[T]) {
        for (page, within) in Self::split_at_pages(start..start + items.len()) {
            let (fitting, rest) = items.split_at(within.len());
            match self.on_disk.get(page) {
                Some(on_disk) => on_disk.write(within.start * size_of::<T>(), cast_slice(fitting)),
                None => self.in_memory[page - self.on_disk.len()][within].copy_from_slice(fitting),
            }
            items = rest;
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> + Clone {
        self.range(0..self.len)
    }

    pub fn range(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = T> + Clone {
        Self::split_at_pages(range).flat_map(|(page, within)| {
            let items = self.items_in_page(page, within);
            (0..items.len()).map(move |index| items[index])
        })
    }

    /// Iterates over the items, and frees each page on disk once it is read.
    pub fn drain(self) -> impl Iterator<Item = T> {
        let read = |page: Page| {
            let mut items: Vec<T> = zeroed_vec(Self::PER_PAGE);
            page.read(0, cast_slice_mut(&mut items));
            items
        };
        self.on_disk
            .into_iter()
            .map(read)
            .chain(self.in_memory)
            .flatten()
    }

    pub fn cursor(&self) -> Cursor<'_, T> {
        Cursor {
            list: self,
            parts: Vec::new(),
        }
    }
}

impl SpillVec<u8> {
    pub fn reader(&self) -> impl io::Read {
        Reader {
            cursor: self.cursor(),
            position: 0,
        }
    }
}

impl io::Write for SpillVec<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Reader<'a> {
    cursor: Cursor<'a, u8>,
    position: usize,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position == self.cursor.list.len {
            return Ok(0);
        }
        let length = self.cursor.from(self.position).read(out)?;
        self.position += length;
        Ok(length)
    }
}

impl<T: Pod> FromIterator<T> for SpillVec<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|item| list.push(item));
        list
    }
}

/// Reads items by index. It is fast if the order is roughly the list's own, or interleaves a few
/// such orders.
#[derive(Clone)]
pub struct Cursor<'a, T: Pod> {
    list: &'a SpillVec<T>,
    /// The cached parts, each with its number among the parts of the list.
    parts: Vec<(usize, Cow<'a, [T]>)>,
}

impl<T: Pod> Cursor<'_, T> {
    pub fn get(&mut self, index: usize) -> T {
        self.from(index)[0]
    }

    /// Appends a range of items to `out`.
    pub fn read(&mut self, mut range: Range<usize>, out: &mut Vec<T>) {
        while !range.is_empty() {
            let items = self.from(range.start);
            let taken = items.len().min(range.len());
            out.extend_from_slice(&items[..taken]);
            range.start += taken;
        }
    }

    /// The item at `index`, and some that follow it.
    fn from(&mut self, index: usize) -> &[T] {
        let per_page = SpillVec::<T>::PER_PAGE;
        let per_part = SpillVec::<T>::PER_PART;
        if let Some(page) = (index / per_page).checked_sub(self.list.on_disk.len()) {
            return &self.list.in_memory[page][index % per_page..];
        }
        self.parts
            .resize(REMEMBERED_PARTS, (usize::MAX, Cow::Borrowed(&[])));
        let number = index / per_part;
        let part = &mut self.parts[number % REMEMBERED_PARTS];
        if part.0 != number {
            let start = number * per_part % per_page;
            *part = (
                number,
                self.list
                    .items_in_page(index / per_page, start..start + per_part),
            );
        }
        &part.1[index % per_part..]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(24))]
        #[test]
        fn it_holds_what_a_vec_holds(len in 1..20_000usize, from in 0.0..1.0, to in 0.0..1.0) {
            let mut plain: Vec<[u64; 3]> =
                (0..len as u64).map(|number| [number, 1, !number]).collect();
            let mut list = SpillVec::with_memory(2 * PAGE_BYTES);
            list.push(plain[0]);
            list.extend_from_slice(&plain[1..]);
            let start = (from * len as f64) as usize;
            let range = start..start + (to * (len - start) as f64) as usize;
            plain[range.clone()].reverse();
            list.write(start, &plain[range.clone()]);

            let mut read = Vec::new();
            list.cursor().read(range.clone(), &mut read);
            prop_assert_eq!(&read, &plain[range]);
            prop_assert_eq!(list.get(start), plain[start]);
            prop_assert!(list.iter().rev().eq(plain.iter().copied().rev()));
            prop_assert!(list.drain().eq(plain));
        }
    }
}
