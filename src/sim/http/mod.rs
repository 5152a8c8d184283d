//! Serves the scheduler over HTTP, in real time.

pub mod live;
pub mod replies;
pub mod routes;
pub mod text;
