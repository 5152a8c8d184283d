//! Finds out what a server does, before any load is sent.

pub mod acceptance;
pub mod calibrate;
pub mod dialect;
pub mod fields;
mod options;
pub mod probe;
pub mod replicas;
pub mod server;
pub mod template;
mod tool_steps;
