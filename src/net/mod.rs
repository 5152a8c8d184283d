//! HTTP and TLS set-up, for the proxy, the replayer and the simulated server alike.

mod body;
mod client;
mod connect;
mod failure;
mod http1;
mod http2;
pub mod listen;
mod pool;
pub mod server;
pub mod signal;
pub mod tls;
mod url;
mod when_woken;

pub use body::ReplyBody;
pub use client::{Client, ClientOptions};
pub use connect::{HttpVersion, Socket};
pub use failure::Failure;
pub use url::BaseUrl;
pub use when_woken::poll_when_woken;

use crate::error::{Error, Result};

/// The limit on a message's headers, and on what waits to be sent of an HTTP/2 stream.
const BUFFER_BYTES: usize = 128 << 10;
/// HTTP/2 windows, far enough apart that it takes 256 streams which nobody reads to stall the rest.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 257 * STREAM_WINDOW;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Has the kernel probe a quiet connection, so that a peer which vanished is noticed within two
/// minutes.
fn keep_alive(socket: &impl std::os::fd::AsFd) -> std::io::Result<()> {
    let seconds = std::time::Duration::from_secs;
    let probes = socket2::TcpKeepalive::new()
        .with_time(seconds(60))
        .with_interval(seconds(6));
    socket2::SockRef::from(socket).set_tcp_keepalive(&probes)
}

fn http2_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a h2::Error> {
    std::iter::successors(Some(error), |error| error.source())
        .find_map(|error| error.downcast_ref())
}

/// Raises the limit on open files as far as the system allows. It is often 1,024, and every stream
/// takes a socket, or two through the proxy.
pub fn raise_file_limit() {
    // Where it stays low, running out is reported as it happens.
    let _ = rlimit::increase_nofile_limit(1 << 20);
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    raise_file_limit();
    tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()
        .map_err(cannot_start)
}

pub fn cannot_start(cause: std::io::Error) -> Error {
    Error::runtime(format!(
        "cannot start a thread: {cause}. Check the limits on processes and open files"
    ))
}

/// A header's value; empty if it is missing or not text.
pub fn header(headers: &hyper::HeaderMap, name: impl hyper::header::AsHeaderName) -> &str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

/// Whether a header that is a list holds `word`, in any case.
pub fn has_token(headers: &hyper::HeaderMap, name: hyper::header::HeaderName, word: &str) -> bool {
    header_tokens(headers, name).any(|token| token.eq_ignore_ascii_case(word))
}

/// The items of a header that is a list.
pub fn header_tokens(
    headers: &hyper::HeaderMap,
    name: hyper::header::HeaderName,
) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}
