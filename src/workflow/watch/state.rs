//! What a watch knows so far, and the port on which it tells others.

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Response, StatusCode};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::json;

use crate::analysis::{BySide, Report, Side, Verdict};
use crate::keyword::Keyword;
use crate::net::server::whole_response;

type Gauges = Family<Vec<(&'static str, String)>, Gauge<f64, std::sync::atomic::AtomicU64>>;

#[derive(Default)]
pub struct State {
    pub requests: BySide<usize>,
    pub looks: usize,
    /// The report of the latest look.
    pub report: Option<Report>,
    pub is_finished: bool,
}

impl State {
    /// Until the watch has ended there is no verdict, so that a controller waits.
    pub fn verdict(&self) -> Verdict {
        let report = self.report.as_ref().filter(|_| self.is_finished);
        report
            .and_then(|report| report.verdict)
            .unwrap_or(Verdict::Inconclusive)
    }

    fn json(&self) -> String {
        let mut state = match &self.report {
            Some(report) => json!(report),
            None => json!({"headline": "too few requests have come for a first look"}),
        };
        state["verdict"] = json!(self.verdict());
        state["finished"] = self.is_finished.into();
        state["looks"] = self.looks.into();
        state["requests"] =
            json!({"baseline": self.requests.baseline, "candidate": self.requests.candidate});
        crate::render::json(&state)
    }

    fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("tailgate_watch");
        let mut add = |name: &str, help: &str, values: Vec<(Vec<_>, f64)>| {
            let gauges = Gauges::default();
            for (labels, value) in values {
                gauges.get_or_create(&labels).set(value);
            }
            registry.register(name, help, gauges);
        };
        let of_verdict = |verdict: &Verdict| {
            let holds = *verdict == self.verdict();
            (vec![("verdict", verdict.to_string())], holds.into())
        };
        let verdicts = Verdict::ALL.iter().map(of_verdict);
        add(
            "verdict",
            "1 for the verdict that holds now",
            verdicts.collect(),
        );
        let of_side = |side: Side| (vec![("side", side.to_string())], self.requests[side] as f64);
        add("requests", "Requests read", Side::BOTH.map(of_side).into());
        add(
            "looks",
            "Comparisons made",
            vec![(Vec::new(), self.looks as f64)],
        );
        let cells = self.report.iter().flat_map(|report| &report.cells);
        let ratios = cells.filter_map(|cell| {
            let labels = vec![
                // The encoder does not escape a label.
                ("class", cell.class.replace(['\\', '"', '\n'], "_")),
                ("metric", cell.metric.to_string()),
                ("percentile", (cell.quantile? * 100.0).to_string()),
            ];
            Some((labels, cell.ratio?))
        });
        add(
            "ratio",
            "The candidate's latency over the baseline's, for like requests",
            ratios.collect(),
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &registry)
            .expect("a String takes any text");
        text
    }

    /// No request changes anything, so each path takes any method. Flagger's webhooks post.
    pub fn answer(&self, path: &str) -> Response<Full<Bytes>> {
        const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
        let only_if = |verdict| {
            let status = if self.verdict() == verdict {
                StatusCode::OK
            } else {
                StatusCode::CONFLICT
            };
            whole_response(status, TEXT, format!("{}\n", self.verdict()))
        };
        match path {
            "/" | "/state" => whole_response(StatusCode::OK, "application/json", self.json()),
            "/metrics" => whole_response(StatusCode::OK, TEXT, self.metrics()),
            "/passed" => only_if(Verdict::Pass),
            "/failed" => only_if(Verdict::Fail),
            _ => whole_response(
                StatusCode::NOT_FOUND,
                TEXT,
                "/state, /metrics, /passed or /failed\n",
            ),
        }
    }
}
