//! The one table that traces and runs share: its rows, and what is derived from them alone.

pub mod any_type;
pub mod classes;
mod columns;
pub mod field;
pub mod filter;
pub mod held_state;
mod keywords;
mod loss;
mod manifest;
pub mod names;
mod packing;
pub mod prefix;
pub mod prefix_tree;
mod row;
mod rows;
pub mod sessions;
pub mod share;
mod table;
mod telemetry;
mod time;

pub use columns::{COLUMNS, Column};
pub use field::{Names, Scalar};
pub use keywords::{Api, CountSource, Outcome, Part, Reason, RequestOption, ToolChoice};
pub use loss::{Harm, Loss, Losses, Missing};
pub use manifest::{
    CacheCount, FORMAT_VERSION, Manifest, ReplayRecord, ReplicaSign, ServerIdentity, UNFINISHED, WarmUp,
};
pub use row::{
    MAX_REQUESTS, MAX_TOKENS, Measurement, Name, REPLAY_VERSION, Row, RunInfo, Shape, VERSION_BEFORE_TASKS,
    key_in_copy,
};
pub use rows::{RowCursor, Rows, RowsBuilder};
pub use table::{GAP_SAMPLE_ROWS, Table};
pub use telemetry::{Engine, Setting, Settings, Signal, Telemetry};
pub use time::Time;
