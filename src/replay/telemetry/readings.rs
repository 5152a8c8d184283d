//! Turns the successive pages of one Prometheus endpoint into signals. No label is kept beyond the run.

use std::collections::{BTreeMap, HashMap};

use super::names::{self, NAMES};
use crate::trace::Signal;

/// When a signal has more points, every second one goes.
const MAX_POINTS: usize = 480;

/// The samples of a page in Prometheus' text format: by name, each one's labels and value.
fn samples(page: &str) -> HashMap<&str, Vec<(&str, f64)>> {
    let mut samples: HashMap<_, Vec<_>> = HashMap::new();
    for line in page.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let (labels, rest) = rest.split_at(end_of_labels(rest));
        let value = rest.split_whitespace().next().and_then(|value| value.parse::<f64>().ok());
        // DCGM gives a value near the largest integer for one that it could not read.
        if let Some(value) = value.filter(|value| (0.0..1e18).contains(value)) {
            samples.entry(name).or_default().push((labels, value));
        }
    }
    samples
}

fn end_of_labels(text: &str) -> usize {
    let (mut quoted, mut escaped) = (false, false);
    let closes = |byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        byte == b'}' && !quoted
    };
    if text.starts_with('{') { text.bytes().position(closes).map_or(text.len(), |end| end + 1) } else { 0 }
}

#[derive(Default)]
pub struct Readings {
    series: BTreeMap<Signal, Vec<(f64, f64)>>,
    /// Each counter's last value, by its labels: one worker may restart while the others count on.
    counters: HashMap<(Signal, String), f64>,
    latest: BTreeMap<Signal, (f64, f64)>,
    pub pages: u64,
    pub counter_was_reset: bool,
    /// One page in two to this power is kept.
    halvings: u32,
}

impl Readings {
    /// False if the page has no signal.
    pub fn add(&mut self, at_seconds: f64, page: &str) -> bool {
        let (samples, mut values) = (samples(page), BTreeMap::new());
        for (signal, names) in NAMES {
            let Some((name, samples)) = names.iter().find_map(|name| samples.get_key_value(name)) else {
                continue;
            };
            let sum = samples.iter().map(|(_, value)| value).sum::<f64>();
            let value = match signal {
                _ if signal.is_counter() => self.count(signal, samples, names::scale(name)),
                Signal::KvCacheUse | Signal::GpuUse => sum * names::scale(name) / samples.len() as f64,
                _ => sum,
            };
            values.insert(signal, value);
        }
        if samples.contains_key(names::DYNAMO_IN_FLIGHT) {
            let waiting = values.get(&Signal::Waiting).copied().unwrap_or(0.0);
            values.entry(Signal::Running).and_modify(|running| *running = (*running - waiting).max(0.0));
        }
        if values.is_empty() {
            return false;
        }
        for (signal, value) in values {
            self.latest.insert(signal, (at_seconds, value));
            if self.pages.trailing_zeros() >= self.halvings {
                self.series.entry(signal).or_default().push((at_seconds, value));
            }
        }
        self.pages += 1;
        if self.series.values().any(|points| points.len() > MAX_POINTS) {
            self.halvings += 1;
            self.series.values_mut().for_each(|points| *points = points.iter().copied().step_by(2).collect());
        }
        true
    }

    fn count(&mut self, signal: Signal, samples: &[(&str, f64)], scale: f64) -> f64 {
        let mut gained = 0.0;
        for &(labels, value) in samples {
            gained += match self.counters.insert((signal, labels.into()), value) {
                Some(before) if value >= before => value - before,
                Some(_) => {
                    self.counter_was_reset = true;
                    value
                }
                // Servers create a counter when they first need it.
                None if self.pages > 0 => value,
                None => 0.0,
            };
        }
        self.latest.get(&signal).map_or(0.0, |(_, so_far)| *so_far) + gained * scale
    }

    /// The requests in the server now, if it says.
    pub fn open_requests(&self) -> Option<f64> {
        let open =
            [Signal::Running, Signal::Waiting].into_iter().filter_map(|signal| self.latest.get(&signal));
        open.map(|(_, requests)| *requests).reduce(|running, waiting| running + waiting)
    }

    pub fn into_series(mut self) -> BTreeMap<Signal, Vec<(f64, f64)>> {
        for (signal, last) in self.latest {
            let points = self.series.entry(signal).or_default();
            points.extend((points.last() != Some(&last)).then_some(last));
        }
        self.series
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn last_of(pages: &[&str]) -> BTreeMap<Signal, f64> {
        let mut readings = Readings::default();
        pages.iter().zip(0..).for_each(|(page, at)| assert!(readings.add(f64::from(at), page)));
        readings
            .into_series()
            .into_iter()
            .map(|(signal, points)| (signal, points[points.len() - 1].1))
            .collect()
    }

    #[test]
    fn the_pages_of_real_servers_are_read() {
        let vllm = last_of(&[include_str!("../../../fixtures/metrics/vllm.txt")]);
        let llama = last_of(&[include_str!("../../../fixtures/metrics/llama.txt")]);
        for signal in [Signal::Running, Signal::Waiting, Signal::PromptTokens, Signal::OutputTokens] {
            assert!(vllm.contains_key(&signal) && llama.contains_key(&signal), "{signal}");
        }
        assert!(vllm.contains_key(&Signal::KvCacheUse) && llama.contains_key(&Signal::PrefillSeconds));
    }

    #[test]
    fn a_counter_survives_one_workers_restart_and_a_late_first_appearance() {
        let seen = last_of(&[
            "tgi_request_success{w=\"a\"} 100\ntgi_request_success{w=\"b\"} 50",
            "tgi_request_success{w=\"a\"} 110\ntgi_request_success{w=\"b\"} 3\ntgi_request_success{w=\"c\"} 2",
        ]);
        assert_eq!(seen[&Signal::Requests], 15.0);
    }

    #[test]
    fn names_are_not_added_up_shares_are_averaged_and_units_agree() {
        let page = |queued| {
            format!(
                "vllm:kv_cache_usage_perc 0.5\nvllm:gpu_cache_usage_perc 0.5\n\
                 DCGM_FI_DEV_GPU_UTIL{{gpu=\"0\",name=\"a \\\"}} 7\"}} 100 1700000000\nDCGM_FI_DEV_GPU_UTIL{{gpu=\"1\"}} 50\n\
                 DCGM_FI_DEV_POWER_USAGE{{gpu=\"0\"}} 300\nDCGM_FI_DEV_POWER_USAGE{{gpu=\"1\"}} 2e2\nDCGM_FI_DEV_FB_USED NaN\n\
                 dynamo_frontend_inflight_requests 9\ndynamo_frontend_queued_requests 4\nnv_inference_queue_duration_us {queued}"
            )
        };
        let seen: Vec<f64> = last_of(&[&page(0), &page(2_000_000)]).into_values().collect();
        assert_eq!(seen, [5.0, 4.0, 0.5, 0.75, 500.0, 2.0]);
    }

    #[test]
    fn a_long_run_keeps_few_points_and_its_exact_total() {
        let mut readings = Readings::default();
        (0..5000).for_each(|at| _ = readings.add(f64::from(at), &format!("tgi_request_success {at}")));
        let points = &readings.into_series()[&Signal::Requests];
        assert!((MAX_POINTS / 2..=MAX_POINTS + 1).contains(&points.len()));
        assert_eq!(points.last(), Some(&(4999.0, 4999.0)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]
        #[test]
        fn any_page_gives_finite_values(page in r#"(tgi_queue_size|[{}"\\é# \n]|[0-9e.+-]{1,4}|Inf){0,24}"#) {
            let mut readings = Readings::default();
            readings.add(0.0, &page);
            prop_assert!(readings.open_requests().is_none_or(f64::is_finite));
        }
    }
}
