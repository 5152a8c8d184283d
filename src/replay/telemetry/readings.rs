//! Turns the successive pages of one Prometheus endpoint into signals. No label is kept beyond the
//! run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::names::{self, NAMES};
use crate::trace::{Engine, Name, Setting, Settings, Signal};

/// When a signal has more points, every second one goes.
const MAX_POINTS: usize = 480;

/// The samples of a page in Prometheus' text format: by name, each one's labels and value.
fn samples(page: &str) -> HashMap<&str, Vec<(&str, f64)>> {
    let mut samples: HashMap<_, Vec<_>> = HashMap::new();
    for line in page
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
    {
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let (labels, rest) = rest.split_at(end_of_labels(rest));
        let value = rest
            .split_whitespace()
            .next()
            .and_then(|value| value.parse::<f64>().ok());
        // DCGM gives a value near the largest integer for one that it could not read.
        if let Some(value) = value.filter(|value| (0.0..1e18).contains(value)) {
            samples.entry(name).or_default().push((labels, value));
        }
    }
    samples
}

fn end_of_labels(text: &str) -> usize {
    let mut quoted = false;
    let mut escaped = false;
    let closes = |byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        byte == b'}' && !quoted
    };
    if text.starts_with('{') {
        text.bytes()
            .position(closes)
            .map_or(text.len(), |end| end + 1)
    } else {
        0
    }
}

/// Each `name="value"` of a sample.
fn label_pairs(labels: &str) -> impl Iterator<Item = (&str, &str)> {
    labels
        .trim_matches(['{', '}'])
        .split("\",")
        .filter_map(|pair| {
            let (name, value) = pair.split_once('=')?;
            Some((name.trim(), value.trim().trim_matches('"')))
        })
}

/// One sample for each group that differs only in its ranks.
fn without_repeats(samples: &[(&str, f64)]) -> BTreeMap<String, f64> {
    let is_total = |labels: &str| label_pairs(labels).any(|pair| pair == names::ALL_PRIORITIES);
    let has_totals = samples.iter().any(|(labels, _)| is_total(labels));
    let mut groups = BTreeMap::new();
    for &(labels, value) in samples
        .iter()
        .filter(|(labels, _)| !has_totals || is_total(labels))
    {
        let kept = label_pairs(labels).filter(|(name, _)| !names::RANK_LABELS.contains(name));
        let highest = groups
            .entry(
                kept.map(|(name, value)| format!("{name}={value},"))
                    .collect(),
            )
            .or_insert(value);
        *highest = value.max(*highest);
    }
    groups
}

/// Whether a sample is of one of these models, or of no model in particular.
fn is_of(models: &[Name], labels: &str) -> bool {
    let model = label_pairs(labels).find(|(name, _)| *name == "model");
    models.is_empty() || model.is_none_or(|(_, own)| models.iter().any(|model| **model == *own))
}

/// A setting in which the workers of these models differ is left out.
fn settings_in(page: &HashMap<&str, Vec<(&str, f64)>>, models: &[Name]) -> Settings {
    let mut settings: Settings = names::SETTINGS
        .iter()
        .filter_map(|(setting, metric, label)| {
            let value_of = |(labels, value): &(&str, f64)| {
                let Some(label) = label else {
                    return Some(*value);
                };
                match label_pairs(labels).find(|(name, _)| name == label)?.1 {
                    "True" => Some(1.0),
                    "False" => Some(0.0),
                    number => number.parse::<u32>().ok().map(f64::from),
                }
            };
            let samples = page.get(metric)?.iter();
            let mut values = samples
                .filter(|(labels, _)| is_of(models, labels))
                .map(value_of);
            let first = values.next()??;
            values
                .all(|other| other == Some(first))
                .then(|| (setting.to_string(), first))
        })
        .collect();
    let is_worker = |labels: &str| labels.contains("worker_type=\"decode\"");
    let counts = [
        (
            Setting::Ranks,
            most_apart(page, &names::DATA_PARALLEL_LABELS, |_| true),
        ),
        (
            Setting::Workers,
            most_apart(page, &["worker_id"], is_worker),
        ),
    ];
    // Dynamo does not say here whose a worker is.
    let has_one_model = page
        .get("dynamo_frontend_model_ready")
        .is_none_or(|all| all.len() == 1);
    for (setting, count) in counts {
        if count > 1 && has_one_model {
            settings.insert(setting.to_string(), count as f64);
        }
    }
    settings
}

/// The most samples of one metric that differ in some labels, among those that `counts` picks.
fn most_apart(
    page: &HashMap<&str, Vec<(&str, f64)>>,
    names: &[&str],
    counts: impl Fn(&str) -> bool,
) -> usize {
    let of_metric = |samples: &Vec<(&str, f64)>| {
        let values = |(labels, _): &(&str, f64)| {
            let pairs = label_pairs(labels)
                .filter(|(name, value)| names.contains(name) && *value != "none");
            Vec::from_iter(pairs.map(|(_, value)| value.to_string()))
        };
        let counted = samples.iter().filter(|(labels, _)| counts(labels));
        BTreeSet::from_iter(counted.map(values).filter(|own| !own.is_empty())).len()
    };
    page.values().map(of_metric).max().unwrap_or(0)
}

#[derive(Default)]
pub struct Readings {
    pub settings: Settings,
    /// The models that the run asks for.
    pub models: Vec<Name>,
    pub engine: Option<Engine>,
    /// The page is of a kind that counts every draft.
    pub counts_drafts: bool,
    series: BTreeMap<Signal, Vec<(f64, f64)>>,
    /// Each counter's last value, by its labels: one worker may restart while the others count on.
    counters: BTreeMap<Signal, BTreeMap<String, f64>>,
    latest: BTreeMap<Signal, (f64, f64)>,
    pub pages: u64,
    /// The pages on which a counter fell or vanished.
    pub falls: u32,
    /// Counters fell too often for restarts: the pages come from several servers in turn.
    pub is_of_several_servers: bool,
    /// One page in two to this power is kept.
    halvings: u32,
}

impl Readings {
    /// Adds the signals of a page. Gives false if the page has none.
    pub fn add(&mut self, at_seconds: f64, page: &str) -> bool {
        let samples = samples(page);
        self.settings.extend(settings_in(&samples, &self.models));
        let mut values = BTreeMap::new();
        let mut has_fallen = false;
        for (signal, name, series) in self.signals_in(&samples) {
            let sum = series.values().sum::<f64>();
            let value = match signal {
                _ if signal.is_counter() => {
                    has_fallen |= self.has_fallen(signal, &series);
                    self.count(signal, series, names::scale(name))
                }
                Signal::KvCacheUse | Signal::GpuUse => {
                    sum * names::scale(name) / series.len() as f64
                }
                _ => sum,
            };
            values.insert(signal, value);
        }
        self.falls += u32::from(has_fallen);
        self.is_of_several_servers |= self.falls > 1;
        let engine = names::ENGINES
            .iter()
            .find(|(name, _)| samples.contains_key(name));
        self.engine = engine.map(|(_, engine)| *engine).or(self.engine);
        self.counts_drafts |= samples.contains_key(names::VLLM_OUTPUT_TOKENS);
        if samples.contains_key(names::DYNAMO_IN_FLIGHT) {
            let waiting = values.get(&Signal::Waiting).copied().unwrap_or(0.0);
            values
                .entry(Signal::Running)
                .and_modify(|running| *running = (*running - waiting).max(0.0));
        }
        if values.is_empty() {
            return false;
        }
        for (signal, value) in values {
            self.latest.insert(signal, (at_seconds, value));
            if self.pages.trailing_zeros() >= self.halvings {
                self.series
                    .entry(signal)
                    .or_default()
                    .push((at_seconds, value));
            }
        }
        self.pages += 1;
        if self.series.values().any(|points| points.len() > MAX_POINTS) {
            self.halvings += 1;
            for points in self.series.values_mut() {
                *points = points.iter().copied().step_by(2).collect();
            }
        }
        true
    }

    /// Takes a page that was read right after the last, only to see whether it is the same
    /// server's.
    pub fn confirm(&mut self, page: &str) {
        for (signal, _, series) in self.signals_in(&samples(page)) {
            if signal.is_counter() {
                self.is_of_several_servers |= self.has_fallen(signal, &series);
                self.counters.insert(signal, series);
            }
        }
    }

    /// Whether the server has counted a request or a token since the first page.
    pub fn has_counted_work(&self) -> bool {
        let counters = [Signal::Requests, Signal::PromptTokens, Signal::OutputTokens];
        counters.iter().any(|counter| {
            self.latest
                .get(counter)
                .is_some_and(|(_, gained)| *gained > 0.0)
        })
    }

    /// Whether the server has made a draft since it started.
    pub fn has_ever_drafted(&self) -> bool {
        let counters = [
            Signal::DraftTokens,
            Signal::AcceptedTokens,
            Signal::VerifySteps,
        ];
        let mut values = counters
            .iter()
            .filter_map(|counter| self.counters.get(counter))
            .flatten();
        values.any(|(_, value)| *value > 0.0)
    }

    pub fn has_counters(&self) -> bool {
        !self.counters.is_empty()
    }

    /// Each signal of a page, with the name that it has there and its values by their labels.
    fn signals_in(
        &self,
        page: &HashMap<&str, Vec<(&str, f64)>>,
    ) -> Vec<(Signal, &'static str, BTreeMap<String, f64>)> {
        let is_asked = |(labels, _): &(&str, f64)| {
            label_pairs(labels).any(|(name, value)| {
                name == "model" && self.models.iter().any(|model| **model == *value)
            })
        };
        let signals = NAMES.iter().filter_map(|(signal, names)| {
            let (name, mut samples) = names
                .iter()
                .find_map(|name| Some((*name, page.get(name)?.clone())))?;
            if name == names::TRITON_REQUESTS && samples.len() > 1 {
                samples.retain(is_asked);
            }
            (!samples.is_empty()).then(|| (*signal, name, without_repeats(&samples)))
        });
        signals.collect()
    }

    fn has_fallen(&self, signal: Signal, series: &BTreeMap<String, f64>) -> bool {
        let mut before = self.counters.get(&signal).into_iter().flatten();
        before.any(|(labels, before)| *before > series.get(labels).copied().unwrap_or(0.0))
    }

    fn count(&mut self, signal: Signal, series: BTreeMap<String, f64>, scale: f64) -> f64 {
        let known = self.counters.entry(signal).or_default();
        let mut gained = 0.0;
        for (labels, &value) in &series {
            gained += match known.get(labels) {
                Some(&before) if value >= before => value - before,
                Some(_) => value,
                // Servers create a counter when they first need it.
                None if self.pages > 0 => value,
                None => 0.0,
            };
        }
        *known = series;
        self.latest.get(&signal).map_or(0.0, |(_, so_far)| *so_far) + gained * scale
    }

    /// The requests in the server now, if it says.
    pub fn open_requests(&self) -> Option<f64> {
        let open = [Signal::Running, Signal::Waiting]
            .into_iter()
            .filter_map(|signal| self.latest.get(&signal));
        open.map(|(_, requests)| *requests)
            .reduce(|running, waiting| running + waiting)
    }

    pub fn into_series(mut self) -> BTreeMap<Signal, Vec<(f64, f64)>> {
        if self.is_of_several_servers {
            return BTreeMap::new();
        }
        for (signal, last) in self.latest {
            let points = self.series.entry(signal).or_default();
            if points.last() != Some(&last) {
                points.push(last);
            }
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
        pages
            .iter()
            .zip(0..)
            .for_each(|(page, at)| assert!(readings.add(f64::from(at), page)));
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
        for signal in [
            Signal::Running,
            Signal::Waiting,
            Signal::PromptTokens,
            Signal::OutputTokens,
        ] {
            assert!(
                vllm.contains_key(&signal) && llama.contains_key(&signal),
                "{signal}"
            );
        }
        assert!(
            vllm.contains_key(&Signal::KvCacheUse) && llama.contains_key(&Signal::PrefillSeconds)
        );
    }

    #[test]
    fn settings_are_read_from_labels_and_from_values_unless_workers_differ() {
        let page = "vllm:cache_config_info{block_size=\"16\",enable_prefix_caching=\"False\",\
                    num_gpu_blocks=\"None\"} 1.0\ndynamo_frontend_model_max_num_seqs{model=\"a\"} \
                    64\ndynamo_frontend_model_total_kv_blocks{model=\"a\"} \
                    1\ndynamo_frontend_model_total_kv_blocks{model=\"b\"} 2";
        let expected = [
            ("block_tokens", 16.0),
            ("max_running", 64.0),
            ("prefix_caching", 0.0),
        ];
        assert_eq!(
            settings_in(&samples(page), &[]),
            expected.map(|(name, value)| (name.into(), value)).into()
        );
    }

    #[test]
    fn a_counter_survives_one_workers_restart_and_a_late_first_appearance() {
        let seen = last_of(&[
            "tgi_request_success{w=\"a\"} 100\ntgi_request_success{w=\"b\"} 50",
            "tgi_request_success{w=\"a\"} 110\ntgi_request_success{w=\"b\"} \
             3\ntgi_request_success{w=\"c\"} 2",
        ]);
        assert_eq!(seen[&Signal::Requests], 15.0);
    }

    #[test]
    fn names_are_not_added_up_shares_are_averaged_and_units_agree() {
        let page = |queued| {
            format!(
                "vllm:kv_cache_usage_perc 0.5\nvllm:gpu_cache_usage_perc \
                 0.5\nDCGM_FI_DEV_GPU_UTIL{{gpu=\"0\",name=\"a \\\"}} 7\"}} 100 \
                 1700000000\nDCGM_FI_DEV_GPU_UTIL{{gpu=\"1\"}} \
                 50\nDCGM_FI_DEV_POWER_USAGE{{gpu=\"0\"}} \
                 300\nDCGM_FI_DEV_POWER_USAGE{{gpu=\"1\"}} 2e2\nDCGM_FI_DEV_FB_USED \
                 NaN\ndynamo_frontend_inflight_requests 9\ndynamo_frontend_queued_requests \
                 4\nnv_inference_queue_duration_us {queued}"
            )
        };
        let seen: Vec<f64> = last_of(&[&page(0), &page(2_000_000)])
            .into_values()
            .collect();
        assert_eq!(seen, [5.0, 4.0, 0.5, 0.75, 500.0, 2.0]);
    }

    #[test]
    fn ranks_that_repeat_a_figure_count_once_for_each_data_parallel_group() {
        let line = |rank| {
            format!(
                "sglang:num_running_reqs{{dp_rank=\"{}\",tp_rank=\"{rank}\"}} 4\n",
                rank / 4
            )
        };
        assert_eq!(
            last_of(&[&(0..8).map(line).collect::<String>()])[&Signal::Running],
            8.0
        );
    }

    #[test]
    fn a_total_over_priorities_is_not_added_to_its_parts() {
        let page = "sglang:num_running_reqs{priority=\"\",tp_rank=\"0\"} 4\n\
                    sglang:num_running_reqs{priority=\"0\",tp_rank=\"0\"} 3\n\
                    sglang:num_running_reqs{priority=\"5\",tp_rank=\"0\"} 1";
        assert_eq!(last_of(&[page])[&Signal::Running], 4.0);
    }

    #[test]
    fn an_ensemble_counts_a_request_once() {
        let mut readings = Readings {
            models: vec!["ensemble".into()],
            ..Readings::default()
        };
        for requests in [0, 40] {
            let line = |model| {
                format!(
                    "nv_inference_request_success{{model=\"{model}\",version=\"1\"}} {requests}\n"
                )
            };
            readings.add(
                0.0,
                &["preprocessing", "ensemble", "tensorrt_llm"]
                    .map(line)
                    .concat(),
            );
        }
        assert_eq!(
            readings.into_series()[&Signal::Requests].last(),
            Some(&(0.0, 40.0))
        );
    }

    #[test]
    fn a_long_run_keeps_few_points_and_its_exact_total() {
        let mut readings = Readings::default();
        (0..5000)
            .for_each(|at| _ = readings.add(f64::from(at), &format!("tgi_request_success {at}")));
        let points = &readings.into_series()[&Signal::Requests];
        assert!((MAX_POINTS / 2..=MAX_POINTS + 1).contains(&points.len()));
        assert_eq!(points.last(), Some(&(4999.0, 4999.0)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]
        #[test]
        fn any_page_gives_finite_values(
            page in r#"(tgi_queue_size|[{}"\\é# \n]|[0-9e.+-]{1,4}|Inf){0,24}"#,
        ) {
            let mut readings = Readings::default();
            readings.add(0.0, &page);
            prop_assert!(readings.open_requests().is_none_or(f64::is_finite));
        }
    }
}
