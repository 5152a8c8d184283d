//! Why a command gave no result. A message says what failed, where, and what to try. It never
//! quotes a prompt, a reply or a key.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A flag is wrong, and the caller can fix it.
    #[error("{0}")]
    Input(String),
    #[error("{}: {problem}", path.display())]
    InFile { path: PathBuf, problem: ReadError },
    #[error("cannot {verb} {}: {cause}. {remedy}", path.display())]
    NoAccess {
        verb: &'static str,
        path: PathBuf,
        cause: String,
        remedy: &'static str,
        is_outage: bool,
    },
    #[error("interrupted before anything was measured")]
    Interrupted,
    /// Something failed while running, such as a server or a disk.
    #[error("{0}")]
    Runtime(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with the content of a file.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error("this Parquet file is damaged or cut short. Copy or export it again")]
    Damaged,
    #[error(
        "it has format version {found}, and this tailgate reads up to {known}. Upgrade tailgate"
    )]
    NewerFormat { found: String, known: u32 },
    #[error("cannot read it to its end: {0}. Copy or export it again")]
    CutShort(String),
    #[error("{0}: {1}")]
    At(Place, String),
    /// The file is in no format that has requests. A folder of logs may hold such files too.
    #[error("{0}")]
    NoTrace(String),
    /// A fault of the file as a whole.
    #[error("{0}")]
    Whole(String),
}

/// A location that a person can find in a file. Lines and rows count from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Line(u64),
    Row(u64),
}

impl Place {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Line(_) => "line",
            Self::Row(_) => "row",
        }
    }

    pub fn number(self) -> u64 {
        let (Self::Line(number) | Self::Row(number)) = self;
        number
    }

    pub fn has(self, problem: impl Display) -> ReadError {
        ReadError::At(self, problem.to_string())
    }
}

impl Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {}", self.noun(), self.number())
    }
}

impl From<String> for ReadError {
    fn from(problem: String) -> Self {
        Self::Whole(problem)
    }
}

impl From<&str> for ReadError {
    fn from(problem: &str) -> Self {
        Self::Whole(problem.into())
    }
}

impl From<io::Error> for ReadError {
    /// A reader that enforces a limit passes its complaint through `io::Read`.
    fn from(cause: io::Error) -> Self {
        cause
            .downcast()
            .unwrap_or_else(|cause| Self::CutShort(cause.to_string()))
    }
}

impl Error {
    pub fn input(message: impl Display) -> Self {
        Self::Input(message.to_string())
    }

    pub fn runtime(message: impl Display) -> Self {
        Self::Runtime(message.to_string())
    }

    pub fn in_file(path: &Path, problem: impl Into<ReadError>) -> Self {
        Self::InFile {
            path: path.into(),
            problem: problem.into(),
        }
    }

    pub fn unreadable(path: &Path, cause: &io::Error) -> Self {
        Self::of_access("read", path, cause, "Check the path and its permissions")
    }

    pub fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::Runtime(format!(
            "cannot write {}: {cause}. Check the disk's free space",
            path.display()
        ))
    }

    /// The error for a path that could not be used. `remedy` applies to a local path, since a path
    /// in S3 gets its own advice.
    pub fn of_access(
        verb: &'static str,
        path: &Path,
        cause: &io::Error,
        remedy: &'static str,
    ) -> Self {
        const OF_S3: &str = "Check the path, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION \
                             and AWS_ENDPOINT_URL";
        Self::NoAccess {
            verb,
            path: path.into(),
            cause: cause.to_string(),
            remedy: if path.starts_with("s3:") {
                OF_S3
            } else {
                remedy
            },
            is_outage: cause.kind() == io::ErrorKind::NotConnected,
        }
    }

    /// Whether the caller can fix the error by changing a flag or a file.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Input(_) | Self::InFile { .. } => true,
            Self::NoAccess { is_outage, .. } => !is_outage,
            Self::Interrupted | Self::Runtime(_) => false,
        }
    }
}

/// Says that `given` is no valid `what`, and names the nearest of the `valid` words and all of
/// them.
pub fn unknown_name(what: &str, given: &str, valid: &[&str]) -> String {
    let nearest = valid
        .iter()
        .min_by_key(|name| strsim::damerau_levenshtein(given, name));
    let hint = nearest
        .map(|name| format!("; did you mean `{name}`?"))
        .unwrap_or_default();
    format!(
        "unknown {what} {}{hint} Valid: {}",
        excerpt(given),
        valid.join(", ")
    )
}

/// Shows how a cell of data is written, and not what it says: `2026-01-31` as `9999-99-99`. A
/// shifted column may hold anything, such as a user's name or a PIN.
pub fn form_of(cell: &str) -> String {
    let masked = |c: char| match c {
        _ if c.is_numeric() => '9',
        _ if c.is_ascii_punctuation() || c == ' ' => c,
        _ => 'x',
    };
    if cell.len() > 40 {
        format!("a text of {} bytes", cell.len())
    } else {
        format!(
            "a value of the form `{}`",
            cell.chars().map(masked).collect::<String>()
        )
    }
}

/// Quotes a name in a message. Anything that could be prose or a key is described instead.
pub fn excerpt(value: &str) -> String {
    let words = value
        .split_whitespace()
        .filter(|word| !word.contains(|c: char| c.is_ascii_digit()))
        .count();
    if value.len() > 40
        || words > 1
        || value.starts_with("sk-")
        || value.contains(|c: char| c.is_control() || c == '@')
    {
        format!("(a text of {} bytes)", value.len())
    } else {
        format!("`{value}`")
    }
}
