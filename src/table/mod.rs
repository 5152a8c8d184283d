//! Our table's files: Parquet, the journal and the text exports.

mod checksum;
pub mod content;
mod detail;
pub mod export;
pub mod journal;
pub mod parquet;
mod repeats;
pub mod run_file;
pub mod select;

pub use detail::Detail;
