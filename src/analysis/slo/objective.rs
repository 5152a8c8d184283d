//! What an SLO asks for, and how it is written.

use crate::analysis::metric::Metric;
use crate::analysis::policy::DEFAULT_ERRORS;
use crate::error::unknown_name;
use crate::trace::classes;
use crate::units;

pub const ALL_CLASSES: &str = "all";
const NAMES: [&str; 9] = [
    "ttft",
    "tpot",
    "itl",
    "e2e",
    "stall",
    "task",
    "errors",
    "throughput",
    "output_tokens",
];
const FORMS: &str =
    "expected a form such as ttft:p95<500ms, rag/e2e:p99<8s, errors<1% or throughput>20";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objective {
    Latency {
        metric: Metric,
        quantile: f64,
        ms: f64,
    },
    Errors(f64),
    Requests(f64),
    OutputTokens(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slo {
    text: String,
    pub class: Option<String>,
    pub(super) objective: Objective,
    /// Whether a value equal to the limit meets it.
    inclusive: bool,
}

impl Slo {
    pub fn parse(text: &str) -> Result<Self, String> {
        let at = text.rfind(['<', '>']).ok_or(FORMS)?;
        let subject = text[..at].trim();
        let below = text[at..].starts_with('<');
        let (inclusive, limit) = text[at + 1..]
            .strip_prefix('=')
            .map_or((false, &text[at + 1..]), |limit| (true, limit));
        let (class, subject) = subject
            .rsplit_once('/')
            .map_or((None, subject), |(class, subject)| {
                (Some(class.into()), subject)
            });
        let (name, percentile) = subject
            .split_once(':')
            .map_or((subject, None), |(name, percentile)| {
                (name, Some(percentile))
            });
        let rate = || {
            units::parse_positive(
                limit
                    .trim()
                    .trim_end_matches("/s")
                    .trim_end_matches("rps")
                    .trim_end_matches("req")
                    .trim_end_matches("tok"),
            )
        };
        let objective = match (name.trim().to_ascii_lowercase().as_str(), percentile, below) {
            ("throughput", None, false) => Objective::Requests(rate()?),
            ("output_tokens", None, false) => Objective::OutputTokens(rate()?),
            ("throughput" | "output_tokens", ..) => return Err(FORMS.into()),
            (name, percentile, below) => match (
                Metric::named(name)
                    .ok()
                    .filter(|metric| *metric != Metric::Capacity)
                    .ok_or_else(|| unknown_name("metric", name, &NAMES))?,
                percentile,
                below,
            ) {
                (Metric::ErrorRate, None, true) => Objective::Errors(units::parse_share(limit)?),
                (Metric::ErrorRate, ..) | (_, None, _) | (_, _, false) => return Err(FORMS.into()),
                (metric, Some(percentile), true) => {
                    let number = percentile
                        .trim()
                        .strip_prefix(['p', 'P'])
                        .and_then(|number| number.parse::<f64>().ok());
                    let quantile = number
                        .filter(|number| *number > 0.0 && *number < 100.0)
                        .ok_or("expected a percentile such as p50, p95 or p99.9")?
                        / 100.0;
                    Objective::Latency {
                        metric,
                        quantile,
                        ms: units::parse_positive_duration(limit)?.as_secs_f64() * 1e3,
                    }
                }
            },
        };
        Ok(Self {
            text: text.trim().into(),
            class,
            objective,
            inclusive,
        })
    }

    /// What a class may fail if no SLO says.
    pub fn default_errors() -> Self {
        let text = format!("errors<{}%", DEFAULT_ERRORS * 100.0);
        Self {
            text,
            class: None,
            objective: Objective::Errors(DEFAULT_ERRORS),
            inclusive: false,
        }
    }

    pub fn needs_gaps(&self) -> bool {
        matches!(
            self.objective,
            Objective::Latency {
                metric: Metric::Itl,
                ..
            }
        )
    }

    /// Whether only a reply that streams has its metric.
    pub fn needs_streams(&self) -> bool {
        matches!(
            self.metric(),
            Some(Metric::Ttft | Metric::Tpot | Metric::Itl | Metric::Stall)
        )
    }

    /// Whether its figure is computed from the number of output tokens.
    pub fn counts_tokens(&self) -> bool {
        matches!(
            self.objective,
            Objective::OutputTokens(_)
                | Objective::Latency {
                    metric: Metric::Tpot,
                    ..
                }
        )
    }

    /// Whether both ask the same, as `500ms` and `0.5s` do.
    pub fn means_the_same(&self, other: &Self) -> bool {
        (&self.class, self.objective, self.inclusive)
            == (&other.class, other.objective, other.inclusive)
    }

    /// The one name under which its classes are judged, if they are judged together.
    pub fn pooled_as(&self) -> Option<&str> {
        let name = self.class.as_deref();
        if self.metric().is_none() {
            name.or(Some(ALL_CLASSES))
        } else {
            name.filter(|name| *name == ALL_CLASSES)
        }
    }

    /// Whether a model of a server can judge it.
    pub fn is_modelled(&self) -> bool {
        !matches!(self.metric(), Some(Metric::ErrorRate | Metric::Itl))
    }

    /// `None` for an objective on throughput.
    pub fn metric(&self) -> Option<Metric> {
        match self.objective {
            Objective::Latency { metric, .. } => Some(metric),
            Objective::Errors(_) => Some(Metric::ErrorRate),
            Objective::Requests(_) | Objective::OutputTokens(_) => None,
        }
    }

    pub fn limit_ms(&self) -> Option<f64> {
        if let Objective::Latency { ms, .. } = self.objective {
            Some(ms)
        } else {
            None
        }
    }

    /// The share of requests that may be over the limit.
    pub fn allowed_misses(&self) -> Option<f64> {
        match self.objective {
            Objective::Latency { quantile, .. } => Some(1.0 - quantile),
            Objective::Errors(limit) => Some(limit),
            Objective::Requests(_) | Objective::OutputTokens(_) => None,
        }
    }

    pub fn covers(&self, class: &str) -> bool {
        self.class
            .as_deref()
            .is_none_or(|named| named == ALL_CLASSES || classes::includes(named, class))
    }

    pub(super) fn within(&self, smaller: f64, larger: f64) -> bool {
        smaller < larger || smaller == larger && (self.inclusive || larger == 0.0)
    }
}

impl std::fmt::Display for Slo {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.pad(&self.text)
    }
}
