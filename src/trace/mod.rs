//! The one table that traces and runs share: its rows, and what is derived from them alone.

pub mod any_type;
pub mod block_size;
pub mod classes;
mod columns;
pub mod field;
pub mod filter;
pub mod held_state;
mod keywords;
mod loss;
mod manifest;
mod name;
pub mod names;
mod packing;
mod parameter;
pub mod prefix;
pub mod prefix_tree;
pub mod property;
pub mod request_fields;
mod row;
mod row_losses;
mod rows;
pub mod sessions;
pub mod share;
pub mod speculation;
mod table;
mod telemetry;
mod time;
pub mod window;

pub use columns::{COLUMNS, Column};
pub use field::{Names, Scalar};
pub use keywords::{
    Api, CountSource, Encoding, GrammarKind, Outcome, Part, ProbeFinding, Reason, RequestOption,
    ToolChoice,
};
pub use loss::{Harm, Loss, Losses, Missing};
pub use manifest::{
    CacheCount, CacheState, EndedBy, FORMAT_VERSION, Manifest, ReplayRecord, ReplicaSign, RunEnd,
    ServerIdentity, SlicePart, SliceRequest, WarmUp,
};
pub use name::Name;
pub use parameter::{Parameter, ParameterValue};
pub use request_fields::FieldId;
pub use row::{
    MAX_REQUESTS, MAX_TOKENS, Measurement, REPLAY_VERSION, Row, RunInfo, Shape,
    VERSION_BEFORE_TASKS, key_in_copy,
};
pub use rows::{RowCursor, Rows, RowsBuilder};
pub use table::{GAP_SAMPLE_ROWS, Table};
pub use telemetry::{Engine, Setting, Settings, Signal, Telemetry};
pub use time::Time;
