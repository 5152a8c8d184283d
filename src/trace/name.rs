//! The type of a class's or a model's name.

use std::sync::Arc;

/// A class or a model.
pub type Name = Arc<str>;
