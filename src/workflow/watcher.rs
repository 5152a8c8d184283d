//! How a workflow talks to its user.

use std::sync::Arc;

use crate::render::Document;
use crate::replay::Live;

pub trait Watcher {
    /// Says what the workflow is doing, on standard error.
    fn say(&self, line: &str);

    /// Shows a result, on standard output.
    fn show(&self, document: &Document);

    /// Shows a run's progress until the returned value is dropped.
    fn watch(&self, name: &str, live: Arc<Live>) -> Box<dyn Send>;
}
