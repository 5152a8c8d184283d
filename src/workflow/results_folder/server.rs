//! Tells whether a stored run was made on the server that is there now.

use crate::keyword::Keyword;
use crate::trace::{ReplayRecord, Setting, WarmUp};
use crate::units::latency;

/// A server counts as another one if its tokens take this many times longer or shorter than before,
/// and also differ by `OTHER_TOKEN_MS`.
const OTHER_SPEED: f64 = 1.5;
const OTHER_TOKEN_MS: f64 = 2.0;
/// A first token also waits for a connection and a front end, so it varies more.
const OTHER_FIRST_TOKEN_MS: f64 = 50.0;
/// The room that is left for a cache differs by about this share from start to start.
const SETTING_NOISE: f64 = 0.05;

/// The server that is there now, after its warm-up.
#[derive(Clone)]
pub struct ServerNow {
    pub record: ReplayRecord,
    pub warm_up: WarmUp,
}

/// The server of an earlier run and the present one, each described by what sets them apart.
pub(super) struct ServerChange {
    pub then: String,
    pub now: String,
}

impl ServerChange {
    fn of<T>(then: T, now: T, describe: impl Fn(T) -> String) -> Self {
        Self {
            then: describe(then),
            now: describe(now),
        }
    }
}

impl ServerNow {
    /// `None` if the earlier run was made on this server, as far as can be told.
    pub(super) fn difference_from(&self, earlier: &ReplayRecord) -> Option<ServerChange> {
        let described = ServerChange::of(earlier, &self.record, describe_server);
        if described.then != described.now {
            return Some(described);
        }
        for setting in Setting::ALL {
            if let (Some(then), Some(now)) =
                (earlier.setting(*setting), self.record.setting(*setting))
                && (now - then).abs() > SETTING_NOISE * then
            {
                return Some(ServerChange::of(then, now, |value| {
                    format!("one whose {setting} is {value}")
                }));
            }
        }
        let Some(then) = earlier.warm_up else {
            return Some(ServerChange {
                then: "a server whose speed an older release did not keep".into(),
                now: described.now,
            });
        };
        let times = [
            (
                "a token",
                then.token_ms.zip(self.warm_up.token_ms),
                OTHER_TOKEN_MS,
            ),
            (
                "to a first token",
                then.first_token_ms.zip(self.warm_up.first_token_ms),
                OTHER_FIRST_TOKEN_MS,
            ),
        ];
        times.into_iter().find_map(|(what, both, least_ms)| {
            let (then_ms, now_ms) = both?;
            let differs = then_ms.max(now_ms) > OTHER_SPEED * then_ms.min(now_ms)
                && (now_ms - then_ms).abs() > least_ms;
            differs.then(|| {
                ServerChange::of(then_ms, now_ms, |ms| {
                    format!("one that takes {} {what}", latency(ms))
                })
            })
        })
    }
}

fn describe_server(record: &ReplayRecord) -> String {
    let version = record
        .server
        .version
        .as_deref()
        .unwrap_or("of unknown version");
    let context = record
        .server
        .context_tokens
        .map_or("unknown".into(), |tokens| tokens.to_string());
    format!(
        "{} {version} with {} (context {context})",
        record.server.dialect,
        record.models.join(", ")
    )
}
