//! Opens any input as a table. The files of other programs all take one path: `records` cuts a file
//! into JSON values, a reader in `formats` says what each means, and `rows` makes rows of that.

mod bad_rows;
mod batches;
mod clock;
mod dates;
mod detect;
mod field;
mod file;
mod folder;
mod follow;
mod formats;
mod hints;
mod importer;
mod input_format;
mod merge;
mod numbers;
mod open;
mod outcomes;
mod prefixes;
mod pseudonyms;
pub mod records;
#[cfg(any(test, fuzzing))]
pub mod robustness;
mod rows;
mod survey;
#[cfg(test)]
mod tests;

pub use file::{is_a_run, parse_as_text};
pub use follow::Follower;
pub use hints::{DateOrder, Hints, ReadOptions, TimeUnit};
pub use input_format::InputFormat;
pub use numbers::DecimalMark;
pub use open::{open, open_all, scan_in_order};
pub use prefixes::{Assumed, SharedPrefix};
pub use rows::mapping::parse_mapping;
