//! Makes the text of each request.

pub mod build;
pub mod fit;
pub mod history;
pub mod layout;
pub mod lengths;
pub mod media;
pub mod options;
pub mod texts;
