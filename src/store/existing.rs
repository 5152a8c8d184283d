//! What to do about an output that exists already.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Existing {
    Keep,
    Replace,
}
