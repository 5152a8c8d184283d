//! Why a request got no reply.

use std::{fmt, io};

/// Why a request got no reply head.
#[derive(Debug)]
pub enum Failure {
    Connect(io::Error),
    /// The connection broke.
    Broken {
        cause: io::Error,
        /// The server may have been closing the connection, and never have read the request.
        may_be_unread: bool,
    },
    /// The body that we were given to send broke off.
    Upload,
}

impl Failure {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Connect(cause) if cause.kind() == io::ErrorKind::TimedOut)
    }

    /// This machine ran out of files or of ports; the server is not to blame.
    pub fn is_our_limit(&self) -> bool {
        const ENFILE_EMFILE: [i32; 2] = [23, 24];
        matches!(self, Self::Connect(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable
            || cause.raw_os_error().is_some_and(|code| ENFILE_EMFILE.contains(&code)))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(cause) | Self::Broken { cause, .. } => cause.fmt(out),
            Self::Upload => out.write_str("the request's body broke off"),
        }
    }
}
