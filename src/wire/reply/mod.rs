//! Reads a reply of any API as its bytes come.

pub mod decode;
mod drafts;
pub mod event_template;
pub mod framing;
pub mod progress;
pub mod reader;
pub mod timing;
