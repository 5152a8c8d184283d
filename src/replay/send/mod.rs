//! Sends requests in real time, and reads their replies.

pub mod builder;
pub mod busy;
pub mod exchange;
pub mod live;
pub mod row_log;
pub mod send_loop;
pub mod target;
