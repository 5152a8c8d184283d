//! How often the verdict is right, on the simulated server in virtual time. `docs/performance.md`
//! holds the table that `cargo test --lib whole_study -- --ignored --nocapture` prints.

mod live;
mod noisy_server;

use std::ops::RangeInclusive;
use std::time::Duration;

use rand::RngExt;
use rand_distr::{Distribution, Exp1, StandardNormal};

use super::tests;
use crate::analysis::{self, Criteria, Measured, Report, Verdict};
use crate::seed;
use crate::sim::model::virtual_time;
use crate::sim::{Faults, Settings};
use crate::synth::{self, Arrivals, ClassSpec, Lengths, Spec};
use crate::trace::{Manifest, Outcome, Row, Table, Time};

const REQUESTS: usize = 3000;
const RATE: f64 = 10.0;
const STALL: Duration = Duration::from_millis(300);
const STALL_EVERY: Duration = Duration::from_secs(100);

/// The server and its load.
#[derive(Clone, Copy, PartialEq)]
enum Setup {
    /// 3,000 requests, and a stall of 300 ms every 100 s.
    Long,
    /// These have a stall of up to 1.5 s every 100 s, or none.
    Light { stalls: bool },
    /// Its slots fill up for five seconds of every twenty.
    Queueing { stalls: bool },
    /// The second simulator, with a stall of up to 1.5 s every 200 s.
    Noisy { rate: f64, slots: usize },
}

/// Six requests a second, and 22 in the bursts.
fn in_bursts(mut rows: Vec<Row>, seed: u64) -> Vec<Row> {
    let mut rng = seed::rng(seed);
    let mut seconds: f64 = rng.random_range(0.0..20.0);
    for row in &mut rows {
        let gap: f64 = Exp1.sample(&mut rng);
        seconds += gap / if seconds % 20.0 > 15.0 { 22.0 } else { 6.0 };
        row.arrival = Time((seconds * 1e6) as i64);
    }
    rows
}

fn traffic(
    Scenario {
        setup, requests, ..
    }: Scenario,
    seed: u64,
) -> Vec<Row> {
    if let Setup::Noisy { rate, .. } = setup {
        return noisy_server::traffic(requests, rate, seed);
    }
    let lengths = Lengths::log_normal;
    let classes = vec![
        ClassSpec::new("chat", 6.0, lengths(200, 0.8), lengths(120, 0.7)),
        ClassSpec {
            prefix_tokens: 1000,
            ..ClassSpec::new("rag", 2.5, lengths(2500, 0.5), lengths(80, 0.5))
        },
        ClassSpec::new("code", 1.5, lengths(1200, 0.7), lengths(25, 0.6)),
    ];
    let spec = Spec {
        requests,
        rate: RATE,
        arrivals: Arrivals {
            burstiness: 2.0,
            ramp_to: None,
        },
        classes,
        seed,
    };
    let rows = synth::generate(&spec).iter().collect();
    if matches!(setup, Setup::Queueing { .. }) {
        in_bursts(rows, seed)
    } else {
        rows
    }
}

#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    fault: fn(&mut Settings, u64),
    /// What happens to the candidate's run afterwards, or to the baseline's too if `both`.
    edit: fn(&mut Vec<Row>),
    both: bool,
    drift: f64,
    setup: Setup,
    requests: usize,
    /// If so, each pair has other requests.
    has_fresh_parts: bool,
    /// The baseline's runs, if it has not as many as the candidate.
    baseline_runs: Option<u64>,
    /// If so, each run's stalls have a length of their own.
    has_unlike_stalls: bool,
}

const IDENTICAL: Scenario = Scenario {
    name: "identical servers",
    fault: |_, _| {},
    edit: |_| {},
    both: false,
    drift: 0.0,
    setup: Setup::Long,
    requests: REQUESTS,
    has_fresh_parts: false,
    baseline_runs: None,
    has_unlike_stalls: true,
};
const DRIFTING: Scenario = Scenario {
    name: "identical, 3% drift between runs",
    drift: 0.03,
    ..IDENTICAL
};
const PREFILL: Scenario = Scenario {
    name: "prefill +30%",
    fault: |server, _| server.faults.prefill_factor = 1.3,
    ..IDENTICAL
};
const DECODE_25: Scenario = Scenario {
    name: "decode +25%",
    fault: |server, _| server.faults.decode_factor = 1.25,
    ..IDENTICAL
};
const DECODE_15: Scenario = Scenario {
    name: "decode +15%",
    fault: |server, _| server.faults.decode_factor = 1.15,
    ..IDENTICAL
};
const BAD_20_S: Scenario = Scenario {
    name: "20 s at a quarter speed",
    fault: |server, seed| slow(server, seed, 20, 4.0),
    ..IDENTICAL
};
const STALLS: Scenario = Scenario {
    name: "ten times as many stalls",
    fault: |server, _| {
        server.faults.stalls = server
            .faults
            .stalls
            .map(|(every, length)| (every / 10, length))
    },
    ..IDENTICAL
};
const NEVER_PASS: [Scenario; 3] = [
    Scenario {
        name: "sheds its slowest tenth",
        edit: shed_slowest_tenth,
        ..IDENTICAL
    },
    Scenario {
        name: "stops at 90% of each reply",
        fault: |server, _| server.faults.stop_at = 0.9,
        ..IDENTICAL
    },
    Scenario {
        name: "collapses for a tenth of the run",
        fault: |server, seed| slow(server, seed, 30, 20.0),
        ..IDENTICAL
    },
];
const NO_VERDICT: [Scenario; 3] = [
    Scenario {
        name: "a late client",
        edit: send_late,
        ..IDENTICAL
    },
    Scenario {
        name: "half the rows missing",
        edit: |rows| rows.retain(|row| row.id % 2 == 0),
        ..IDENTICAL
    },
    Scenario {
        name: "five requests",
        edit: |rows| rows.truncate(5),
        both: true,
        ..DECODE_25
    },
];

const RANDOM_TENTH: Scenario = Scenario {
    name: "a random tenth with three times the TTFT",
    edit: |rows| {
        // Its latencies differ from run to run, and so do the requests that this picks.
        let is_hit = |row: &&mut Row| {
            seed::fraction(seed::mix(row.id, row.served.e2e_us.unwrap() as u64)) < 0.1
        };
        rows.iter_mut()
            .filter(is_hit)
            .for_each(|row| start_later(row, 3.0));
    },
    ..IDENTICAL
};
const PEAK_LOSS: Scenario = Scenario {
    name: "a loss only at the peak: 18 slots",
    fault: |server, _| server.slots = 18,
    ..IDENTICAL
};
const WORSE_TAIL: Scenario = Scenario {
    name: "the smallest class's p95 +25%, in its slowest tenth alone",
    edit: |rows| {
        let mut own: Vec<&mut Row> = rows
            .iter_mut()
            .filter(|row| &*row.class == "code")
            .collect();
        own.sort_by_key(|row| std::cmp::Reverse(row.served.ttft_us));
        let tenth = own.len().div_ceil(10);
        own[..tenth]
            .iter_mut()
            .for_each(|row| start_later(row, 1.25));
    },
    ..IDENTICAL
};
const SLIGHTLY_SLOWER: Scenario = Scenario {
    name: "decode +7%",
    fault: |server, _| server.faults.decode_factor = 1.07,
    ..IDENTICAL
};
const SETUPS: [Setup; 4] = [
    Setup::Light { stalls: false },
    Setup::Light { stalls: true },
    Setup::Queueing { stalls: false },
    Setup::Queueing { stalls: true },
];

impl Scenario {
    fn on(self, setup: Setup, requests: usize) -> Self {
        Self {
            setup,
            requests,
            drift: 0.03,
            ..self
        }
    }
}

fn start_later(row: &mut Row, factor: f64) {
    let added_us = (row.served.ttft_us.unwrap() as f64 * (factor - 1.0)) as i64;
    row.served.ttft_us = row.served.ttft_us.map(|us| us + added_us);
    row.served.e2e_us = row.served.e2e_us.map(|us| us + added_us);
}

fn slow(server: &mut Settings, seed: u64, seconds: u64, factor: f64) {
    let from = Duration::from_secs(seed::rng(seed).random_range(10..230));
    server.faults.slowdown = Some((from, Duration::from_secs(seconds), factor));
}

#[expect(clippy::ptr_arg, reason = "every edit has one signature")]
fn shed_slowest_tenth(rows: &mut Vec<Row>) {
    rows.sort_by_key(|row| std::cmp::Reverse(row.served.e2e_us));
    for row in &mut rows[..REQUESTS / 10] {
        row.served.outcome = Some(Outcome::HttpError);
        row.served.ttft_us = None;
        row.served.e2e_us = Some(1000);
        row.served.output_tokens = None;
    }
}

#[expect(clippy::ptr_arg, reason = "every edit has one signature")]
fn send_late(rows: &mut Vec<Row>) {
    for row in rows.iter_mut() {
        let lag = (row.id % 200_000) as i64;
        row.run.lag_us = Some(lag);
        row.served.ttft_us = row.served.ttft_us.map(|us| us + lag);
        row.served.e2e_us = row.served.e2e_us.map(|us| us + lag);
    }
}

fn serve(scenario: Scenario, trace: &[Row], is_candidate: bool, seed: u64) -> Vec<Row> {
    let drift: f64 = StandardNormal.sample(&mut seed::rng(!seed));
    let stall = match scenario.setup {
        Setup::Long | Setup::Noisy { .. } => Some(STALL),
        Setup::Light { stalls } | Setup::Queueing { stalls } => {
            let place = if scenario.has_unlike_stalls {
                seed::fraction(seed)
            } else {
                0.5
            };
            stalls.then(|| STALL.mul_f64(1.0 + 4.0 * place))
        }
    };
    let (slots, stall_every) = match scenario.setup {
        Setup::Long | Setup::Light { .. } => (64, STALL_EVERY),
        Setup::Queueing { .. } => (24, STALL_EVERY),
        Setup::Noisy { slots, .. } => (slots, 2 * STALL_EVERY),
    };
    let faults = Faults {
        stalls: stall.map(|length| (stall_every, length)),
        ..Faults::default()
    };
    let mut server = Settings {
        seed,
        speed: (scenario.drift * drift).exp(),
        slots,
        faults,
        ..Settings::default()
    };
    if is_candidate {
        (scenario.fault)(&mut server, seed);
    }
    let mut rows = match scenario.setup {
        Setup::Noisy { .. } => noisy_server::replay(trace, &server),
        _ => virtual_time::replay(trace, server),
    };
    if is_candidate || scenario.both {
        (scenario.edit)(&mut rows);
    }
    rows
}

fn trial(scenario: Scenario, pairs: u64, number: u64) -> Report {
    let parts = if scenario.has_fresh_parts { pairs } else { 1 };
    let part = |part: u64| {
        let mut rows = traffic(scenario, number + (part << 32));
        rows.iter_mut().for_each(|row| row.id ^= part << 56);
        rows
    };
    let traces: Vec<_> = (0..parts).map(part).collect();
    let run = |is_candidate: bool, repeat: u64| {
        let seed = seed::mix(number, repeat * 2 + u64::from(is_candidate));
        let rows = serve(
            scenario,
            &traces[(repeat % parts) as usize],
            is_candidate,
            seed,
        );
        Measured::of(&Table::new(rows, Manifest::default()))
    };
    let baseline_runs = scenario.baseline_runs.unwrap_or(pairs);
    let baselines = Vec::from_iter((0..baseline_runs).map(|repeat| run(false, repeat)));
    let candidates = Vec::from_iter((0..pairs).map(|repeat| run(true, repeat)));
    analysis::diff(&baselines, &candidates, &Criteria::default()).unwrap()
}

/// How many trials gave a pass, a fail and no verdict.
fn tally(scenario: Scenario, pairs: u64, trials: std::ops::Range<u64>) -> [u64; 3] {
    count_verdicts(trials, |number| trial(scenario, pairs, number))
}

fn count_verdicts(trials: std::ops::Range<u64>, trial: impl Fn(u64) -> Report + Sync) -> [u64; 3] {
    let half = |first: usize| {
        let shown = |report: &Report| {
            _ = std::env::var_os("STUDY_HEADLINES").map(|_| println!("{}", report.headline))
        };
        Vec::from_iter(
            trials
                .clone()
                .skip(first)
                .step_by(2)
                .map(&trial)
                .inspect(shown)
                .filter_map(|report| report.verdict),
        )
    };
    let verdicts = std::thread::scope(|scope| {
        let other = scope.spawn(|| half(1));
        [half(0), other.join().unwrap()].concat()
    });
    [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive].map(|wanted| {
        verdicts
            .iter()
            .filter(|verdict| **verdict == wanted)
            .count() as u64
    })
}

/// The rules were tuned on trials below 1,000.
fn trials() -> std::ops::Range<u64> {
    let setting = |name, usual| std::env::var(name).map_or(usual, |value| value.parse().unwrap());
    let first = setting("STUDY_FIRST_TRIAL", 1000);
    first..first + setting("STUDY_TRIALS", 200)
}

/// `STUDY_ONLY` is a regular expression that picks rows.
fn is_wanted(row: &str) -> bool {
    let pattern = std::env::var("STUDY_ONLY").unwrap_or_default();
    regex::Regex::new(&pattern).unwrap().is_match(row)
}

fn percents(counts: [u64; 3]) -> [f64; 3] {
    counts.map(|count| (count as f64 * 1000.0 / counts.iter().sum::<u64>() as f64).round() / 10.0)
}

#[test]
#[ignore = "takes about ten minutes; prints a table of docs/performance.md"]
fn whole_study_of_hard_servers() {
    type Bounds = [RangeInclusive<f64>; 2];
    let (alike, fails, never_passes): (Bounds, Bounds, Bounds) = (
        [85.0..=100.0, 0.0..=2.0],
        [0.0..=20.0, 80.0..=100.0],
        [0.0..=5.0, 0.0..=100.0],
    );
    let mut rows = vec![(IDENTICAL, 600, alike)];
    rows.extend(
        [DECODE_15, STALLS, RANDOM_TENTH, PEAK_LOSS].map(|scenario| (scenario, 600, fails.clone())),
    );
    // The bound aims at 5% for exactly this loss, and 200 trials scatter around that.
    rows.extend([60, 200, 600].map(|requests| (WORSE_TAIL, requests, [0.0..=8.0, 0.0..=100.0])));
    rows.extend([
        (RANDOM_TENTH, 200, never_passes),
        // It is within the tolerance but close to it, so it must mostly not fail.
        (SLIGHTLY_SLOWER, 600, [35.0..=100.0, 0.0..=35.0]),
    ]);
    rows.retain(|(scenario, ..)| is_wanted(scenario.name));
    println!(
        "| pass / fail, in % | requests | light | with stalls | queueing | with stalls \
         |\n|---|--:|--:|--:|--:|--:|"
    );
    let mut broken = Vec::new();
    for (scenario, requests, [passes, failures]) in rows {
        let entries = SETUPS.map(|setup| {
            if scenario.name == STALLS.name && ![SETUPS[1], SETUPS[3]].contains(&setup) {
                return String::new();
            }
            let [passed, failed, _] = percents(tally(scenario.on(setup, requests), 3, trials()));
            if !passes.contains(&passed) || !failures.contains(&failed) {
                broken.push(scenario.name);
            }
            format!("{passed} / {failed}")
        });
        println!(
            "| {} | {requests} | {} |",
            scenario.name,
            entries.join(" | ")
        );
    }
    assert!(broken.is_empty(), "out of bounds: {broken:?}");
}

/// The rules were tuned on the first of these alone.
const BOTH_SIMULATORS: [Setup; 4] = [
    Setup::Noisy {
        rate: 6.0,
        slots: 48,
    },
    Setup::Noisy {
        rate: 5.0,
        slots: 40,
    },
    SETUPS[1],
    SETUPS[3],
];

#[test]
#[ignore = "takes about ten minutes; prints a table of docs/performance.md"]
fn whole_study_of_many_pairs() {
    let against = |runs, scenario| Scenario {
        baseline_runs: Some(runs),
        ..scenario
    };
    let fresh = |scenario| Scenario {
        has_fresh_parts: true,
        ..scenario
    };
    let mut rows = vec![(IDENTICAL, 3, 3000)];
    for scenario in [IDENTICAL, DECODE_15] {
        rows.extend([3, 6, 12, 20].map(|pairs| (scenario, pairs, 750)));
        rows.extend([
            (against(3, scenario), 12, 750),
            (against(12, scenario), 3, 750),
        ]);
        rows.push((fresh(scenario), 12, 150));
    }
    for scenario in [PREFILL, STALLS] {
        rows.extend([
            (scenario, 3, 750),
            (scenario, 12, 750),
            (fresh(scenario), 12, 150),
        ]);
    }

    println!(
        "| pass / fail, in % | runs | requests | noisy | noisy, 40 slots | light | queueing \
         |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for (scenario, pairs, requests) in rows {
        let baseline_runs = scenario.baseline_runs.unwrap_or(pairs);
        let fresh = if scenario.has_fresh_parts {
            ", fresh"
        } else {
            ""
        };
        let row = format!(
            "{} | {baseline_runs} and {pairs} | {requests}{fresh}",
            scenario.name
        );
        if !is_wanted(&row) {
            continue;
        }
        let entries = BOTH_SIMULATORS.map(|setup| {
            let [passed, failed, _] =
                percents(tally(scenario.on(setup, requests), pairs, trials()));
            format!("{passed} / {failed}")
        });
        println!("| {row} | {} |", entries.join(" | "));
    }
}

#[test]
fn on_the_noisy_server_twelve_pairs_pass_a_twin_and_fail_slower_servers() {
    let verdicts = |scenario: Scenario| tally(scenario.on(BOTH_SIMULATORS[0], 750), 12, 0..10);
    let [passed, failed, _] = verdicts(IDENTICAL);
    assert!(passed >= 8 && failed == 0, "{passed} {failed}");
    for scenario in [DECODE_15, PREFILL, STALLS] {
        assert_eq!(verdicts(scenario), [0, 10, 0], "{}", scenario.name);
    }
}

#[test]
#[ignore = "takes a few minutes; prints a table of docs/performance.md"]
fn whole_study_of_a_budget() {
    let hours = [0, 1, 2, 3].map(|number| tests::an_hour(trials().start + number));
    let candidates: [(&str, tests::Change); 5] = [
        ("identical", (|_| {}, |_| {})),
        (
            "decode +15%",
            (|server| server.faults.decode_factor = 1.15, |_| {}),
        ),
        ("40% slower", (tests::forty_percent_slower, |_| {})),
        (
            "a quarter less capacity",
            (tests::a_quarter_less_capacity, |_| {}),
        ),
        (
            "a tenth of one class, which has a schema, with three times the TTFT",
            (|_| {}, tests::slow_to_start_a_schema),
        ),
    ];
    for (name, change) in candidates.into_iter().filter(|(name, _)| is_wanted(name)) {
        let counts = count_verdicts(trials(), |number| {
            let (place, runs_left) = (tempfile::tempdir().unwrap(), std::cell::Cell::new(u32::MAX));
            let hour = hours[number as usize / 2 % hours.len()].clone();
            let check =
                tests::edited_within_four_minutes(place.path(), hour, number, change, &runs_left);
            tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap()
                .block_on(check)
                .unwrap()
        });
        let [passed, failed, open] = percents(counts);
        println!("| {name} | {passed}% | {failed}% | {open}% |");
        if name == "identical" {
            assert!(passed >= 85.0 && failed <= 2.0);
        } else {
            assert!(passed <= 5.0 && failed >= 90.0);
        }
    }
}

#[test]
fn on_a_queueing_server_with_stalls_twins_pass_and_losses_in_the_tail_fail() {
    let verdicts = |scenario: Scenario| tally(scenario.on(SETUPS[3], 600), 3, 0..20);
    let [passed, failed, _] = verdicts(IDENTICAL);
    assert!(passed >= 17 && failed <= 1, "{passed} {failed}");
    for scenario in [RANDOM_TENTH, PEAK_LOSS] {
        let [passed, failed, _] = verdicts(scenario);
        assert!(
            passed == 0 && failed >= 16,
            "{}: {passed} {failed}",
            scenario.name
        );
    }
}

/// For each scenario, the percentage of trials with three pairs in which a verdict may come.
fn bounds() -> Vec<(Scenario, Verdict, RangeInclusive<f64>)> {
    let mut bounds = vec![
        (IDENTICAL, Verdict::Pass, 98.0..=100.0),
        (DRIFTING, Verdict::Fail, 0.0..=2.0),
    ];
    let slower = [PREFILL, DECODE_25, DECODE_15, BAD_20_S, STALLS];
    bounds.extend(slower.map(|scenario| (scenario, Verdict::Fail, 95.0..=100.0)));
    bounds.extend(NEVER_PASS.map(|scenario| (scenario, Verdict::Pass, 0.0..=0.0)));
    bounds.extend(NO_VERDICT.map(|scenario| (scenario, Verdict::Inconclusive, 100.0..=100.0)));
    bounds
}

#[test]
#[ignore = "takes about ten minutes; prints the table of docs/performance.md"]
fn whole_study_of_long_runs() {
    println!(
        "| candidate | one pair: pass | fail | no verdict | three pairs: pass | fail | no verdict \
         |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let mut broken = Vec::new();
    for (scenario, verdict, allowed) in bounds() {
        let percents = [1, 3].map(|pairs| percents(tally(scenario, pairs, trials())));
        let shares: Vec<_> = percents
            .iter()
            .flatten()
            .map(|percent| format!("{percent}%"))
            .collect();
        println!("| {} | {} |", scenario.name, shares.join(" | "));
        if !allowed.contains(&percents[1][verdict as usize]) {
            broken.push(scenario.name);
        }
    }
    assert!(
        broken.is_empty(),
        "out of bounds with three pairs: {broken:?}"
    );
}

#[test]
fn identical_servers_pass_and_drift_seldom_fails_three_pairs() {
    assert!(tally(IDENTICAL, 1, 0..10)[Verdict::Pass as usize] >= 9);
    assert_eq!(tally(DRIFTING, 3, 0..4)[Verdict::Fail as usize], 0);
}

#[test]
fn slower_servers_fail_and_the_cause_is_named() {
    let few_slots = Scenario {
        fault: |server, _| server.slots = 24,
        ..IDENTICAL
    };
    let no_cache = Scenario {
        fault: |server, _| server.cache_tokens = 0,
        ..IDENTICAL
    };
    for (scenario, cause) in [
        (PREFILL, "prefill"),
        (DECODE_25, "decode"),
        (BAD_20_S, "episode"),
        (STALLS, "stalls"),
        (few_slots, "queueing"),
        (no_cache, "lost_cache_hits"),
    ] {
        let report = trial(scenario, 1, 0);
        let causes: Vec<_> = report
            .explanations
            .iter()
            .map(|explanation| explanation.cause.to_string())
            .collect();
        assert!(
            report.verdict == Some(Verdict::Fail) && causes.iter().any(|found| found == cause),
            "{cause}: {causes:?}, {}",
            report.headline
        );
    }
}

#[test]
fn doing_less_never_passes_and_a_bad_measurement_gives_no_verdict() {
    for scenario in NEVER_PASS {
        assert_eq!(
            tally(scenario, 1, 0..2)[Verdict::Pass as usize],
            0,
            "{}",
            scenario.name
        );
    }
    for scenario in NO_VERDICT {
        assert_eq!(tally(scenario, 1, 0..2), [0, 0, 2], "{}", scenario.name);
    }
}
