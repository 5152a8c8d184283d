//! What to do about an output that exists already.

use std::io::{Read, Write};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Existing {
    Keep,
    Replace,
}
