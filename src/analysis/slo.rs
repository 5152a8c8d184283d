//! Absolute objectives, such as `ttft:p95<500ms`, `rag/errors<1%` or `throughput>20`.
//!
//! One without a class binds every class on its own, so a large class cannot hide a small one. Only a
//! rate is then taken over all traffic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::failures::Failures;
use super::metric::Metric;
use super::quantile::{self, binomial_tail, quantile};
use super::summary::by_class;
use super::throughput::served_seconds;
use crate::error::unknown_name;
use crate::trace::{Name, Row, Table, words};
use crate::units::{self, counted, latency, percent, quantity, share};

const NAMES: [&str; 8] = ["ttft", "tpot", "itl", "e2e", "stall", "errors", "throughput", "output_tokens"];
const FORMS: &str = "expected a form such as ttft:p95<500ms, rag/e2e:p99<8s, errors<1% or throughput>20";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Objective {
    Latency { metric: Metric, quantile: f64, ms: f64 },
    Errors(f64),
    Requests(f64),
    OutputTokens(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slo {
    pub text: String,
    pub class: Option<String>,
    objective: Objective,
    /// Whether a value equal to the limit meets it.
    inclusive: bool,
}

words! {
    SloStatus, "status" {
        Met = "met",
        Missed = "missed",
        Unknown = "unknown",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct SloResult {
    pub slo: String,
    pub class: Name,
    pub status: SloStatus,
    /// In `unit`. Null where failures reach the quantile, or nothing was measured.
    pub value: Option<f64>,
    pub limit: f64,
    pub unit: &'static str,
    pub requests: usize,
    /// The share of requests within the limit.
    pub attainment: Option<f64>,
    pub reason: String,
    /// An unknown result that must keep the whole from passing.
    #[serde(skip)]
    pub blocks_pass: bool,
}

/// The requests that met the limit of every latency objective for their class.
#[derive(Clone, Debug, Serialize)]
pub struct Goodput {
    pub class: Name,
    pub attainment: f64,
    pub requests_per_second: f64,
}

impl Slo {
    pub fn parse(text: &str) -> Result<Self, String> {
        let at = text.rfind(['<', '>']).ok_or(FORMS)?;
        let (subject, below) = (text[..at].trim(), text[at..].starts_with('<'));
        let (inclusive, limit) =
            text[at + 1..].strip_prefix('=').map_or((false, &text[at + 1..]), |limit| (true, limit));
        let (class, subject) = subject
            .rsplit_once('/')
            .map_or((None, subject), |(class, subject)| (Some(class.into()), subject));
        let (name, percentile) =
            subject.split_once(':').map_or((subject, None), |(name, percentile)| (name, Some(percentile)));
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
                Metric::named(name).map_err(|_| unknown_name("metric", name, &NAMES))?,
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
        Ok(Self { text: text.trim().into(), class, objective, inclusive })
    }

    pub fn needs_gaps(&self) -> bool {
        matches!(self.objective, Objective::Latency { metric: Metric::Itl, .. })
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
        if let Objective::Latency { ms, .. } = self.objective { Some(ms) } else { None }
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
        self.class.as_deref().is_none_or(|own| own == class)
    }

    fn within(&self, smaller: f64, larger: f64) -> bool {
        smaller < larger || smaller == larger && (self.inclusive || larger == 0.0)
    }

    /// `None` where the objective does not apply, as TTFT does not to a class that never streams.
    /// `abandoned` are the requests whose clients left before any output.
    fn judge(&self, class: Name, rows: &[&Row], abandoned: &[&Row], seconds: f64) -> Option<SloResult> {
        let succeeded = || rows.iter().filter(|row| row.succeeded());
        let rate = |amount: f64, limit, unit| {
            let value = amount.abs() / seconds.max(1e-6);
            (
                Some(value),
                limit,
                unit,
                None,
                if self.within(limit, value) { SloStatus::Met } else { SloStatus::Missed },
                format!("{} {unit}", quantity(value)),
            )
        };
        let (value, limit, unit, attainment, status, reason) = match self.objective {
            Objective::Requests(limit) => rate(succeeded().count() as f64, limit, "requests/s"),
            Objective::OutputTokens(limit) => {
                rate(succeeded().filter_map(|row| row.output_tokens).map(f64::from).sum(), limit, "tokens/s")
            }
            Objective::Errors(limit) => {
                let failed = rows.len() - succeeded().count();
                let rate = share(failed, rows.len());
                let (status, shortfall) = decide(self.within(rate, limit), failed, rows.len(), limit);
                let kinds = if failed > 0 {
                    format!(" ({})", Failures::of(rows.iter().copied()))
                } else {
                    String::new()
                };
                (
                    Some(rate),
                    limit,
                    "share",
                    Some(1.0 - rate),
                    status,
                    format!(
                        "{} of {} failed{kinds}{shortfall}",
                        percent(rate),
                        counted(rows.len(), "request")
                    ),
                )
            }
            Objective::Latency { metric, quantile, ms } => {
                let judged = self.judge_latency(metric, quantile, ms, rows, abandoned)?;
                return Some(SloResult { class, requests: rows.len(), ..judged });
            }
        };
        Some(SloResult {
            slo: self.text.clone(),
            class,
            status,
            value,
            limit,
            unit,
            requests: rows.len(),
            attainment,
            reason,
            blocks_pass: false,
        })
    }

    fn judge_latency(
        &self,
        metric: Metric,
        q: f64,
        ms: f64,
        rows: &[&Row],
        abandoned: &[&Row],
    ) -> Option<SloResult> {
        let succeeded = || rows.iter().filter(|row| row.succeeded());
        let has_value = |row: &Row| {
            if metric == Metric::Itl { !row.gaps_us.is_empty() } else { metric.of(row).is_some() }
        };
        let lacking = || succeeded().filter(|row| metric.applies_to(row) && !has_value(row));
        if lacking().next().is_some() && !succeeded().any(|row| has_value(row)) {
            return Some(self.unmeasured());
        }
        // No first token came for these, though others had one.
        let blank = lacking().filter(|row| metric == Metric::Ttft && row.showed_nothing()).count();
        let hidden = lacking().count() - blank;
        let waited_too_long = abandoned.iter().filter(|row| {
            let applies = metric == Metric::E2e || metric == Metric::Ttft && row.stream;
            applies && row.e2e_us.is_some_and(|us| !self.within(us as f64 / 1e3, ms))
        });
        let never_came = blank + waited_too_long.count();
        let gaps = succeeded()
            .filter(|_| metric == Metric::Itl)
            .flat_map(|row| &row.gaps_us)
            .map(|us| f64::from(*us) / 1e3);
        let values = rows.iter().filter_map(|row| metric.ranking_failures(row)).chain(gaps);
        let values = quantile::sorted(values.chain(std::iter::repeat_n(f64::INFINITY, never_came)));
        // Among thousands of gaps, or among requests that have no such value, failures would vanish.
        // So they are also counted by request.
        let (failed, allowed) = (rows.len() - succeeded().count(), 1.0 - q + 1e-9);
        let failing = share(failed, rows.len()) > allowed;
        let value = quantile(&values, q).or(failing.then_some(f64::INFINITY))?;
        let within = values.partition_point(|value| self.within(*value, ms));
        let (misses, count) =
            if failing { (failed, rows.len()) } else { (values.len() - within, values.len()) };
        let (mut status, shortfall) = decide(self.within(value, ms) && !failing, misses, count, 1.0 - q);
        let hidden_share = share(hidden, rows.len());
        let attainment = share(within, values.len()) * (1.0 - hidden_share);
        if status == SloStatus::Met && hidden > 0 && 1.0 - attainment > allowed {
            status = SloStatus::Unknown;
        }
        let value = Some(value).filter(|value| value.is_finite() && !failing);
        let shown = match value {
            Some(ms) => latency(ms),
            None if never_came > failed => "requests that showed no output reach this percentile".into(),
            None => format!("failed requests ({}) reach this percentile", Failures::of(rows.iter().copied())),
        };
        let unknown = if hidden > 0 {
            format!(", and {} without this measurement", percent(hidden_share))
        } else {
            String::new()
        };
        Some(SloResult {
            status,
            value,
            attainment: Some(attainment),
            reason: format!("{shown}; {} within the limit{unknown}{shortfall}", percent(attainment)),
            blocks_pass: false,
            ..self.unmeasured()
        })
    }

    fn unmeasured(&self) -> SloResult {
        let (limit, unit) = match self.objective {
            Objective::Latency { ms, .. } => (ms, "ms"),
            Objective::Errors(limit) => (limit, "share"),
            Objective::Requests(limit) => (limit, "requests/s"),
            Objective::OutputTokens(limit) => (limit, "tokens/s"),
        };
        let (class, reason) =
            (self.class.as_deref().unwrap_or("all").into(), "no request has this measurement".into());
        SloResult {
            slo: self.text.clone(),
            class,
            status: SloStatus::Unknown,
            value: None,
            limit,
            unit,
            requests: 0,
            attainment: None,
            reason,
            blocks_pass: true,
        }
    }
}

/// An objective that allows a share of misses needs enough requests for one miss to be allowed. With
/// fewer, only misses that are too many to be chance decide it.
fn decide(holds: bool, misses: usize, count: usize, allowed: f64) -> (SloStatus, String) {
    let needed = if allowed > 0.0 { (1.0 / allowed).round() as usize } else { 1 };
    match (holds, count >= needed) {
        (true, true) => (SloStatus::Met, String::new()),
        (false, enough) if enough || binomial_tail(misses, count, allowed) < 0.05 => {
            (SloStatus::Missed, String::new())
        }
        _ => (SloStatus::Unknown, format!("; needs {}", counted(needed, "request"))),
    }
}

/// Judges the requests of all `runs` together.
pub fn judge(slos: &[Slo], runs: &[Table]) -> (Vec<SloResult>, Vec<Goodput>) {
    /// A class this small, and too small to judge, is shown as such but does not hold up the rest.
    const MINOR_SHARE: f64 = 0.1;
    if slos.is_empty() {
        return Default::default();
    }
    let all: Vec<&Row> = runs.iter().flat_map(|run| &run.rows).filter(|row| row.scored()).collect();
    let classes: BTreeMap<Name, Vec<&Row>> = by_class(all.iter().copied());
    let seconds: f64 = runs.iter().filter_map(served_seconds).sum();
    let abandoned = by_class(
        runs.iter()
            .flat_map(|run| &run.rows)
            .filter(|row| !row.warmup && row.reason.is_none() && row.cancelled_before_output()),
    );
    let abandoned_in = |class: &Name| abandoned.get(class).map_or(&[][..], Vec::as_slice);
    let mut results = Vec::new();
    for slo in slos {
        let mut own: Vec<SloResult> = match (slo.objective, &slo.class) {
            (Objective::Requests(_) | Objective::OutputTokens(_), None) => {
                slo.judge("all".into(), &all, &[], seconds).into_iter().filter(|_| seconds > 0.0).collect()
            }
            _ => classes
                .iter()
                .filter(|(class, _)| slo.covers(class))
                .filter_map(|(class, rows)| slo.judge(class.clone(), rows, abandoned_in(class), seconds))
                .collect(),
        };
        let is_unknown = |result: &SloResult| result.status == SloStatus::Unknown;
        let requests = |pick: &dyn Fn(&SloResult) -> bool| {
            own.iter().filter(|result| pick(result)).map(|result| result.requests).sum::<usize>()
        };
        let too_much_unknown = share(requests(&is_unknown), requests(&|_| true)) > MINOR_SHARE;
        for result in own.iter_mut().filter(|result| is_unknown(result)) {
            result.blocks_pass = too_much_unknown || result.attainment < Some(1.0);
        }
        results.extend(if own.is_empty() { vec![slo.unmeasured()] } else { own });
    }
    let is_good = |row: &Row| {
        let meets = |slo: &Slo| match slo.objective {
            Objective::Latency { metric, ms, .. } if slo.covers(&row.class) => metric
                .of(row)
                .map_or(metric != Metric::Ttft || !metric.applies_to(row), |value| slo.within(value, ms)),
            _ => true,
        };
        row.succeeded() && slos.iter().all(meets)
    };
    let goodput = classes
        .iter()
        .map(|(class, rows)| (class.clone(), rows))
        .chain([("all".into(), &all)])
        .filter(|_| seconds > 0.0)
        .map(|(class, rows)| {
            let good = rows.iter().filter(|row| is_good(row)).count();
            Goodput { class, attainment: share(good, rows.len()), requests_per_second: good as f64 / seconds }
        });
    (results, goodput.collect())
}
