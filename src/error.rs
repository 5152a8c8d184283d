//! The one error type. Its two variants are the two ways in which a command ends without a result.
//!
//! A message says what failed, where, and what to try. It never quotes a prompt, a reply or a key.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// Why a command or a library call gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A flag or a file is wrong, and the caller can mend it.
    #[error("{0}")]
    Input(String),
    /// Something failed while running, such as a server or a disk.
    #[error("{0}")]
    Runtime(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn input(message: impl Display) -> Self {
        Self::Input(message.to_string())
    }

    pub(crate) fn runtime(message: impl Display) -> Self {
        Self::Runtime(message.to_string())
    }

    /// A problem with the content of a file.
    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::Input(format!("{}: {problem}", path.display()))
    }

    pub(crate) fn unreadable(path: &Path, cause: &io::Error) -> Self {
        Self::of_access("read", path, cause, "Check the path and its permissions")
    }

    pub(crate) fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::Runtime(format!("cannot write {}: {cause}. Check the disk's free space", path.display()))
    }

    /// A path that could not be used. `remedy` is for one on a disk.
    pub(crate) fn of_access(verb: &str, path: &Path, cause: &io::Error, remedy: &str) -> Self {
        const OF_S3: &str =
            "Check the path, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL";
        let remedy = if path.starts_with("s3:") { OF_S3 } else { remedy };
        let message = format!("cannot {verb} {}: {cause}. {remedy}", path.display());
        if cause.kind() == io::ErrorKind::NotConnected {
            Self::Runtime(message)
        } else {
            Self::Input(message)
        }
    }
}

/// Says that `given` is no valid `what`, and names the nearest of the `valid` words and all of them.
pub(crate) fn unknown_name(what: &str, given: &str, valid: &[&str]) -> String {
    let nearest = valid.iter().min_by_key(|name| strsim::damerau_levenshtein(given, name));
    let hint = nearest.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    format!("unknown {what} {}{hint} Valid: {}", excerpt(given), valid.join(", "))
}

/// Quotes a value from a file in a message. Anything that could be prose is described instead, since
/// a shifted column may hold a prompt.
pub(crate) fn excerpt(value: &str) -> String {
    let words = value.split_whitespace().filter(|word| !word.contains(|c: char| c.is_ascii_digit())).count();
    if value.len() > 40 || words > 1 || value.starts_with("sk-") || value.contains(char::is_control) {
        format!("(a text of {} bytes)", value.len())
    } else {
        format!("`{value}`")
    }
}
