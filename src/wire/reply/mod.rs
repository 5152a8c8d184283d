//! Reads a reply of any API as its bytes come.

pub mod decode;
pub mod event_template;
pub mod framing;
pub mod progress;
pub mod reader;
pub mod timing;
