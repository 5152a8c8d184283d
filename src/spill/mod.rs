//! Collections whose memory use does not grow with their size. Each keeps its latest items in
//! memory and the rest in one temporary file, which a small table never opens.
//!
//! They stand in for `Vec` and `HashMap`, so like those they return no errors. A disk that fails
//! unwinds to `guard`, as memory that runs out would end the process.

mod file;
mod map;
mod sort;
mod vec;

use bytemuck::{Pod, Zeroable};
pub use file::{guard, prepare_for_a_run};
pub use map::SpillMap;
pub use sort::sorted;
pub use vec::{Cursor, SpillVec};

/// An `Option` of a position in a table, in a form that can be spilled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct OptionalIndex(u32);

impl OptionalIndex {
    pub fn get(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }
}

impl From<Option<usize>> for OptionalIndex {
    fn from(index: Option<usize>) -> Self {
        Self(index.map_or(0, |index| index as u32 + 1))
    }
}
