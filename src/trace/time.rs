//! The time of a row.

use serde::{Deserialize, Serialize};

/// Microseconds since 1970, UTC.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        Self(jiff::Timestamp::now().as_microsecond())
    }

    pub fn is_valid(self) -> bool {
        jiff::Timestamp::from_microsecond(self.0).is_ok()
    }
}
