//! A request's options and its grammar: how they are read from a body, translated between APIs, and
//! written again with stand-ins for all that was text.

pub mod grammar;
pub mod read;
#[cfg(test)]
mod tests;
pub mod translate;
pub mod write;
