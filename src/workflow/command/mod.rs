//! The steps of each larger command: claim its outputs, open its inputs, do the work, and deliver
//! the result.

pub mod check;
pub mod compare;
pub mod diff;
pub mod plan;
pub mod predict;
pub mod replay;
mod setup;
pub mod shrink;
pub mod sweep;

pub use setup::{FolderOptions, ServerSetup};
