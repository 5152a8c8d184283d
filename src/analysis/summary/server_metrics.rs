//! The server's own account of a run, and where it disagrees with the client's.

use serde::Serialize;

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::policy::{
    CONCURRENCY_NOISE, FOREIGN_HANDICAP, FOREIGN_NOISE, LEAST_COUNTED_SHARE, MIN_READINGS,
};
use crate::analysis::sample::Sample;
use crate::analysis::samples::{Measured, Samples};
use crate::keyword::Keyword;
use crate::trace::{Engine, Outcome, Signal, Telemetry};

/// A request that its client left may have run on this far past its planned end.
const RAN_ON_TOKENS: u32 = 32;
/// A request that its client left, and that had neither a planned end nor a cap, may have run on to
/// this common default cap.
const UNREAD_TOKENS: u32 = 1024;

/// One quantity, as each side counted it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Tally {
    pub server: f64,
    pub client: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ServerMetrics {
    pub mean_running: Option<f64>,
    pub peak_waiting: Option<f64>,
    pub peak_kv_cache_use: Option<f64>,
    pub prefix_hit_share: Option<f64>,
    pub preemptions: Option<f64>,
    pub mean_queue_ms: Option<f64>,
    pub mean_prefill_ms: Option<f64>,
    pub mean_gpu_use: Option<f64>,
    pub peak_gpu_memory_mib: Option<f64>,
    pub mean_gpu_power_watts: Option<f64>,
    pub requests: Option<Tally>,
    pub prompt_tokens: Option<Tally>,
    pub output_tokens: Option<Tally>,
    /// The mean number of open requests: as the server reports it, and as rate × latency.
    pub concurrency: Option<Tally>,
    /// The share of the server's work that this run cannot have caused.
    pub foreign_share: Option<f64>,
}

/// A gauge's readings within the run: the first is taken before it, and the last after.
fn during(telemetry: &Telemetry, gauge: Signal) -> Vec<f64> {
    let points = telemetry.points(gauge);
    points
        .get(1..points.len().saturating_sub(1))
        .unwrap_or_default()
        .iter()
        .map(|(_, value)| *value)
        .collect()
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The most output that a request can have caused.
fn most_output(row: &Sample) -> u32 {
    match (row.outcome, row.planned_output_tokens.unwrap_or(0)) {
        (Some(Outcome::Ok), planned) => row.output_tokens.unwrap_or(0).max(planned),
        (_, 0) => row
            .max_tokens
            .unwrap_or(UNREAD_TOKENS)
            .saturating_mul(row.sequences),
        (_, planned) => planned.saturating_add(RAN_ON_TOKENS.saturating_mul(row.sequences)),
    }
}

/// The most requests, and prompt tokens, that an engine can have counted for one row.
fn most_input(row: &Sample, engine: Option<Engine>) -> (u32, u32) {
    const TGI_REQUEUE_TOKENS: u32 = 1024;
    let prompt = row.input_tokens.unwrap_or(u32::MAX);
    let choices = row.n.unwrap_or(1).max(1);
    let runs = choices + u32::from(engine == Some(Engine::Sglang) && choices > 1);
    let requeues = if engine == Some(Engine::Tgi) {
        most_output(row) / TGI_REQUEUE_TOKENS
    } else {
        0
    };
    let resent_output =
        TGI_REQUEUE_TOKENS.saturating_mul(requeues.saturating_mul(requeues + 1) / 2);
    let tries = 1 + u32::from(row.resent);
    let requests = (row.sequences / choices).saturating_mul(runs + requeues);
    let tokens = prompt
        .saturating_mul(runs + requeues)
        .saturating_add(resent_output);
    (requests.saturating_mul(tries), tokens.saturating_mul(tries))
}

/// The prompt tokens that an engine counts for one row. llama.cpp leaves out those that it had
/// cached.
fn counted_input(row: &Sample, engine: Option<Engine>) -> u32 {
    let input = row.input_tokens.unwrap_or(0);
    if engine == Some(Engine::LlamaCpp) {
        input.saturating_sub(row.cached_tokens.unwrap_or(0))
    } else {
        input
    }
}

fn prefix_hit_share(telemetry: &Telemetry) -> Option<f64> {
    let hits = telemetry.total(Signal::PrefixHits)?;
    let queries = telemetry
        .total(Signal::PrefixQueries)
        .or_else(|| Some(hits + telemetry.total(Signal::PrefixMisses)?))?;
    let share = hits / queries;
    (queries > 0.0 && share <= 1.0).then_some(share)
}

impl ServerMetrics {
    pub fn of(run: &Measured) -> Option<Self> {
        let record = run.manifest.replay.as_ref()?;
        let telemetry = record
            .telemetry
            .as_ref()
            .filter(|telemetry| !telemetry.series.is_empty())?;
        let sent = || run.rows.iter().filter(|row| row.lag_us.is_some());
        let sum = |amount: &dyn Fn(&Sample) -> u32| {
            sent().map(|row| amount(&row)).map(f64::from).sum::<f64>()
        };
        let peak = |gauge| during(telemetry, gauge).into_iter().reduce(f64::max);
        let average = |gauge| mean(&during(telemetry, gauge));
        // The counts can be compared only if the rows are all that were sent while the server
        // counted.
        let is_whole =
            record.planned == run.rows.len() as u64 && !run.rows.any(|row| row.shard.is_some());
        let each_ms = |seconds| {
            if !is_whole {
                return None;
            }
            Some(telemetry.total(seconds)? * 1e3 / sum(&|_| 1).max(1.0))
        };
        let counted = |counter| {
            if !is_whole || telemetry.counter_was_reset {
                return None;
            }
            telemetry.total(counter)
        };
        let tally = |counter, client| {
            Some(Tally {
                server: counted(counter)?,
                client,
            })
        };
        let beyond = |counter, most: f64, slack: f64| {
            counted(counter).map(|server| (server - most - slack).max(0.0) / server.max(1.0))
        };
        // An older run names no engine.
        let engine = telemetry
            .engine
            .or_else(|| Engine::parse(&record.server.dialect).ok());
        let foreign = [
            beyond(Signal::Requests, sum(&|row| most_input(row, engine).0), 2.0),
            beyond(
                Signal::PromptTokens,
                sum(&|row| most_input(row, engine).1),
                256.0,
            ),
            beyond(Signal::OutputTokens, sum(&most_output), 32.0),
        ];
        Some(Self {
            mean_running: average(Signal::Running),
            peak_waiting: peak(Signal::Waiting),
            peak_kv_cache_use: peak(Signal::KvCacheUse),
            prefix_hit_share: prefix_hit_share(telemetry),
            preemptions: telemetry.total(Signal::Preemptions),
            mean_queue_ms: each_ms(Signal::QueueSeconds),
            mean_prefill_ms: each_ms(Signal::PrefillSeconds),
            mean_gpu_use: average(Signal::GpuUse),
            peak_gpu_memory_mib: peak(Signal::GpuMemoryMib),
            mean_gpu_power_watts: average(Signal::GpuPowerWatts),
            requests: tally(
                Signal::Requests,
                sum(&|row| (row.outcome == Some(Outcome::Ok)).into()),
            ),
            prompt_tokens: tally(Signal::PromptTokens, sum(&|row| counted_input(row, engine))),
            output_tokens: tally(
                Signal::OutputTokens,
                sum(&|row| row.output_tokens.unwrap_or(0)),
            ),
            concurrency: if is_whole {
                littles_law(&run.rows, telemetry)
            } else {
                None
            },
            foreign_share: foreign.into_iter().flatten().reduce(f64::max),
        })
    }

    fn foreign_traffic(&self) -> Option<CaveatDetail> {
        let share = self.foreign_share.filter(|share| *share > FOREIGN_NOISE)?;
        let (what, Tally { server, client }) = self.tallies().max_by(|(_, a), (_, b)| {
            (a.server / a.client.max(1.0)).total_cmp(&(b.server / b.client.max(1.0)))
        })?;
        Some(CaveatDetail::ForeignTraffic {
            share,
            what,
            server,
            client,
        })
    }

    pub fn tallies(&self) -> impl Iterator<Item = (&'static str, Tally)> {
        [
            ("requests", self.requests),
            ("prompt tokens", self.prompt_tokens),
            ("output tokens", self.output_tokens),
        ]
        .into_iter()
        .filter_map(|(what, tally)| Some((what, tally?)))
    }

    pub fn caveats(&self) -> impl Iterator<Item = Caveat> {
        let is_short = |tally: &Tally| tally.server < LEAST_COUNTED_SHARE * tally.client - 2.0;
        let is_off = |tally: &Tally| {
            (tally.server - tally.client).abs() > (CONCURRENCY_NOISE * tally.client).max(1.0)
        };
        let mut details = Vec::from_iter(self.foreign_traffic());
        if let Some(Tally { server, client }) = self.requests.filter(is_short) {
            details.push(CaveatDetail::FewerCounted { server, client });
        }
        // Foreign traffic or a short count would already explain another concurrency.
        if details.is_empty()
            && let Some(Tally { server, client }) = self.concurrency.filter(is_off)
        {
            details.push(CaveatDetail::OtherConcurrency { server, client });
        }
        details.into_iter().map(CaveatDetail::note)
    }

    /// Gives a caveat if the server did enough of someone else's work to be slowed by it.
    pub fn other_users(&self) -> Option<CaveatDetail> {
        if self.foreign_share? > FOREIGN_HANDICAP {
            self.foreign_traffic()
        } else {
            None
        }
    }
}

fn littles_law(rows: &Samples, telemetry: &Telemetry) -> Option<Tally> {
    let running = during(telemetry, Signal::Running);
    if running.len() < MIN_READINGS {
        return None;
    }
    let server = mean(&running)? + mean(&during(telemetry, Signal::Waiting)).unwrap_or(0.0);
    let lives = || {
        rows.iter()
            .filter_map(|row| Some((row.arrival.0 + row.lag_us?, row.arrival.0 + row.e2e_us?)))
    };
    let span = lives().map(|(_, end)| end).max()? - lives().map(|(start, _)| start).min()?;
    let client = lives()
        .map(|(start, end)| (end - start) as f64)
        .sum::<f64>()
        / span.max(1) as f64;
    Some(Tally { server, client })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerFigure {
    Preemptions,
    QueueTime,
    PrefillTime,
    PrefixHits,
    KvCacheUse,
    GpuUse,
    GpuWatts,
}

#[derive(Clone, Copy, Debug)]
pub struct ServerChange {
    pub figure: ServerFigure,
    pub before: f64,
    pub after: f64,
}

/// What the two sides' servers report differently.
pub fn changes(baselines: &[ServerMetrics], candidates: &[ServerMetrics]) -> Vec<ServerChange> {
    type Figure = (ServerFigure, fn(&ServerMetrics) -> Option<f64>, f64);
    // Each with the least difference that is worth a word, if it is also a fifth of the figure.
    let figures: [Figure; 7] = [
        (ServerFigure::Preemptions, |seen| seen.preemptions, 1.0),
        (ServerFigure::QueueTime, |seen| seen.mean_queue_ms, 3.0),
        (ServerFigure::PrefillTime, |seen| seen.mean_prefill_ms, 3.0),
        (ServerFigure::PrefixHits, |seen| seen.prefix_hit_share, 0.05),
        (ServerFigure::KvCacheUse, |seen| seen.peak_kv_cache_use, 0.1),
        (ServerFigure::GpuUse, |seen| seen.mean_gpu_use, 0.1),
        (
            ServerFigure::GpuWatts,
            |seen| seen.mean_gpu_power_watts,
            20.0,
        ),
    ];
    let change = |(figure, value, least): Figure| {
        let of = |side: &[ServerMetrics]| mean(&Vec::from_iter(side.iter().filter_map(value)));
        let before = of(baselines)?;
        let after = of(candidates)?;
        ((after - before).abs() >= least.max(0.2 * before)).then_some(ServerChange {
            figure,
            before,
            after,
        })
    };
    figures.into_iter().filter_map(change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::CaveatKind;
    use crate::trace::{Manifest, Measurement, ReplayRecord, Row, RunInfo, Shape, Table, Time};

    /// Ten requests a second for 20 s, of half a second each, and a server that claims these
    /// figures.
    fn caveats(requests: f64, running: f64, counter_was_reset: bool) -> Vec<CaveatKind> {
        let row = |tenth: i64| Row {
            arrival: Time(tenth * 100_000),
            served: Measurement {
                outcome: Some(Outcome::Ok),
                e2e_us: Some(500_000),
                ..Measurement::default()
            },
            run: RunInfo {
                lag_us: Some(0),
                ..RunInfo::default()
            },
            ..Row::default()
        };
        let series = [
            (Signal::Requests, vec![(0.0, 0.0), (21.0, requests)]),
            (
                Signal::Running,
                (0..22).map(|second| (second.into(), running)).collect(),
            ),
        ];
        let telemetry = Telemetry {
            series: series.into(),
            counter_was_reset,
            ..Telemetry::default()
        };
        let replay = ReplayRecord {
            planned: 200,
            telemetry: Some(telemetry),
            ..ReplayRecord::default()
        };
        let run = Table::new(
            (0..200).map(row),
            Manifest {
                replay: Some(replay),
                ..Manifest::default()
            },
        );
        ServerMetrics::of(&Measured::of(&run))
            .unwrap()
            .caveats()
            .map(|caveat| caveat.kind())
            .collect()
    }

    #[test]
    fn an_engines_own_way_of_counting_is_nobody_elses_traffic() {
        // 100 requests of 200 tokens. SGLang runs each three times for two choices, and TGI queues
        // each again with 1,024 tokens of its output.
        for (engine, n, requests, prompt_tokens) in [
            (Engine::Sglang, 2, 300.0, 60_000.0),
            (Engine::Tgi, 1, 100.0, 142_400.0),
        ] {
            let row = Row {
                shape: Shape {
                    n: Some(n),
                    ..Shape::default()
                },
                served: Measurement {
                    outcome: Some(Outcome::Ok),
                    input_tokens: Some(200),
                    output_tokens: Some(1100),
                    ..Measurement::default()
                },
                run: RunInfo {
                    lag_us: Some(0),
                    ..RunInfo::default()
                },
                ..Row::default()
            };
            let series = [
                (Signal::Requests, vec![(9.0, requests)]),
                (Signal::PromptTokens, vec![(9.0, prompt_tokens)]),
            ];
            let telemetry = Telemetry {
                series: series.into(),
                engine: Some(engine),
                ..Telemetry::default()
            };
            let replay = Some(ReplayRecord {
                planned: 100,
                telemetry: Some(telemetry),
                ..ReplayRecord::default()
            });
            let run = Table::new(
                vec![row; 100],
                Manifest {
                    replay,
                    ..Manifest::default()
                },
            );
            assert_eq!(
                ServerMetrics::of(&Measured::of(&run))
                    .unwrap()
                    .foreign_share,
                Some(0.0)
            );
        }
    }

    #[test]
    fn the_server_is_believed_only_as_far_as_its_counts_and_littles_law_agree() {
        assert_eq!(caveats(201.0, 5.0, false), []);
        assert_eq!(caveats(220.0, 5.5, false), [CaveatKind::ForeignTraffic]);
        assert_eq!(
            caveats(100.0, 2.5, false),
            [CaveatKind::CountsDiffer],
            "one replica of two"
        );
        assert_eq!(
            caveats(200.0, 2.0, false),
            [CaveatKind::CountsDiffer],
            "requests wait in a gateway"
        );
        assert_eq!(caveats(9000.0, 5.0, true), [], "a reset spoils the count");
    }
}
