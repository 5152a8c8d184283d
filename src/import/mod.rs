//! Foreign formats. A log or a benchmark's result that is known by its fields has a reader in
//! `logs`. Any other CSV, JSON or Parquet becomes records of text cells, which one importer turns
//! into rows; `columns` knows what public traces call things.

mod bad_rows;
mod columnar;
mod columns;
mod delimited;
mod documents;
mod file;
mod folder;
mod hints;
mod imported;
mod input_format;
mod json;
mod limits;
mod logs;
mod merge;
mod numbers;
mod open;
mod outcomes;
mod paths;
mod prefixes;
mod pseudonyms;
mod records;
#[cfg(test)]
mod tests;
mod text;
mod times;
mod weka;

pub use columns::parse_mapping;
pub use file::parse_as_text;
pub use hints::{DateOrder, Hints, ReadOptions, TimeUnit};
pub use logs::InputFormat;
pub use numbers::DecimalMark;
pub use open::{open, open_all, scan_in_order};
pub use prefixes::{Assumed, SharedPrefix};
