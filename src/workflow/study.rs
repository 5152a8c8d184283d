//! How often the verdict is right, on the simulated server in virtual time. `docs/statistics.md` holds
//! the table that `cargo test --lib whole_study -- --ignored --nocapture` prints.

use std::ops::RangeInclusive;
use std::time::Duration;

use rand::RngExt;
use rand_distr::{Distribution, StandardNormal};

use crate::analysis::{self, Criteria, Measured, Report, Verdict};
use crate::seed;
use crate::sim::model::virtual_time;
use crate::sim::{Faults, Settings};
use crate::synth::{self, Arrivals, ClassSpec, Lengths, Spec};
use crate::trace::{Manifest, Outcome, Row, Table};

const REQUESTS: usize = 3000;
const RATE: f64 = 10.0;
const STALL: Duration = Duration::from_millis(300);
const STALL_EVERY: Duration = Duration::from_secs(100);

fn traffic(seed: u64) -> Vec<Row> {
    let lengths = Lengths::log_normal;
    let classes = vec![
        ClassSpec::new("chat", 6.0, lengths(200, 0.8), lengths(120, 0.7)),
        ClassSpec { prefix_tokens: 1000, ..ClassSpec::new("rag", 2.5, lengths(2500, 0.5), lengths(80, 0.5)) },
        ClassSpec::new("code", 1.5, lengths(1200, 0.7), lengths(25, 0.6)),
    ];
    let spec = Spec {
        requests: REQUESTS,
        rate: RATE,
        arrivals: Arrivals { burstiness: 2.0, ramp_to: None },
        classes,
        seed,
    };
    synth::generate(&spec).iter().collect()
}

#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    fault: fn(&mut Settings, u64),
    /// What happens to the candidate's run afterwards, or to the baseline's too if `both`.
    edit: fn(&mut Vec<Row>),
    both: bool,
    drift: f64,
}

const IDENTICAL: Scenario =
    Scenario { name: "identical servers", fault: |_, _| {}, edit: |_| {}, both: false, drift: 0.0 };
const DRIFTING: Scenario = Scenario { name: "identical, 3% drift between runs", drift: 0.03, ..IDENTICAL };
const PREFILL: Scenario =
    Scenario { name: "prefill +30%", fault: |server, _| server.faults.prefill_factor = 1.3, ..IDENTICAL };
const DECODE_25: Scenario =
    Scenario { name: "decode +25%", fault: |server, _| server.faults.decode_factor = 1.25, ..IDENTICAL };
const DECODE_15: Scenario =
    Scenario { name: "decode +15%", fault: |server, _| server.faults.decode_factor = 1.15, ..IDENTICAL };
const BAD_20_S: Scenario = Scenario {
    name: "20 s at a quarter speed",
    fault: |server, seed| slow(server, seed, 20, 4.0),
    ..IDENTICAL
};
const STALLS: Scenario = Scenario {
    name: "ten times as many stalls",
    fault: |server, _| server.faults.stalls = Some((STALL_EVERY / 10, STALL)),
    ..IDENTICAL
};
const NEVER_PASS: [Scenario; 3] = [
    Scenario { name: "sheds its slowest tenth", edit: shed_slowest_tenth, ..IDENTICAL },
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
    Scenario { name: "a late client", edit: send_late, ..IDENTICAL },
    Scenario { name: "half the rows missing", edit: |rows| rows.retain(|row| row.id % 2 == 0), ..IDENTICAL },
    Scenario { name: "five requests", edit: |rows| rows.truncate(5), both: true, ..DECODE_25 },
];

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

fn trial(scenario: Scenario, pairs: u64, number: u64) -> Report {
    let trace = traffic(number);
    let run = |is_candidate: bool, repeat: u64| {
        let seed = seed::mix(number, repeat * 2 + u64::from(is_candidate));
        let drift: f64 = StandardNormal.sample(&mut seed::rng(!seed));
        let faults = Faults { stalls: Some((STALL_EVERY, STALL)), ..Faults::default() };
        let mut server = Settings {
            seed,
            speed: (scenario.drift * drift).exp(),
            slots: 64,
            faults,
            ..Settings::default()
        };
        if is_candidate {
            (scenario.fault)(&mut server, seed);
        }
        let mut rows = virtual_time::replay(&trace, server);
        if is_candidate || scenario.both {
            (scenario.edit)(&mut rows);
        }
        Measured::of(&Table::new(rows, Manifest::default()))
    };
    let [baselines, candidates] = [false, true]
        .map(|is_candidate| (0..pairs).map(|repeat| run(is_candidate, repeat)).collect::<Vec<_>>());
    analysis::diff(&baselines, &candidates, &Criteria::default()).unwrap()
}

/// How many trials gave a pass, a fail and no verdict.
fn tally(scenario: Scenario, pairs: u64, trials: std::ops::Range<u64>) -> [u64; 3] {
    let mut counts = [0; 3];
    trials.for_each(|number| counts[trial(scenario, pairs, number).verdict.unwrap() as usize] += 1);
    counts
}

/// For each scenario, the percentage of trials with three pairs in which a verdict may come.
fn bounds() -> Vec<(Scenario, Verdict, RangeInclusive<f64>)> {
    let mut bounds = vec![(IDENTICAL, Verdict::Pass, 98.0..=100.0), (DRIFTING, Verdict::Fail, 0.0..=2.0)];
    let slower = [PREFILL, DECODE_25, DECODE_15, BAD_20_S, STALLS];
    bounds.extend(slower.map(|scenario| (scenario, Verdict::Fail, 95.0..=100.0)));
    bounds.extend(NEVER_PASS.map(|scenario| (scenario, Verdict::Pass, 0.0..=0.0)));
    bounds.extend(NO_VERDICT.map(|scenario| (scenario, Verdict::Inconclusive, 100.0..=100.0)));
    bounds
}

#[test]
#[ignore = "takes about ten minutes; prints the table of docs/statistics.md"]
fn whole_study() {
    // The rules were tuned on trials below 1,000.
    let setting = |name, usual| std::env::var(name).map_or(usual, |value| value.parse().unwrap());
    let (first, trials): (u64, u64) = (setting("STUDY_FIRST_TRIAL", 1000), setting("STUDY_TRIALS", 200));
    println!(
        "| candidate | one pair: pass | fail | no verdict | three pairs: pass | fail | no verdict |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let mut broken = Vec::new();
    for (scenario, verdict, allowed) in bounds() {
        let counts = std::thread::scope(|scope| {
            [1, 3]
                .map(|pairs| scope.spawn(move || tally(scenario, pairs, first..first + trials)))
                .map(|thread| thread.join().unwrap())
        });
        let percent = |count: u64| count as f64 * 100.0 / trials as f64;
        let shares: Vec<_> = counts.iter().flatten().map(|count| format!("{}%", percent(*count))).collect();
        println!("| {} | {} |", scenario.name, shares.join(" | "));
        if !allowed.contains(&percent(counts[1][verdict as usize])) {
            broken.push(scenario.name);
        }
    }
    assert!(broken.is_empty(), "out of bounds with three pairs: {broken:?}");
}

#[test]
fn identical_servers_pass_and_drift_seldom_fails_three_pairs() {
    assert!(tally(IDENTICAL, 1, 0..10)[Verdict::Pass as usize] >= 9);
    assert_eq!(tally(DRIFTING, 3, 0..4)[Verdict::Fail as usize], 0);
}

#[test]
fn slower_servers_fail_and_the_cause_is_named() {
    let few_slots = Scenario { fault: |server, _| server.slots = 24, ..IDENTICAL };
    let no_cache = Scenario { fault: |server, _| server.cache_tokens = 0, ..IDENTICAL };
    for (scenario, cause) in [
        (PREFILL, "prefill"),
        (DECODE_25, "decode"),
        (BAD_20_S, "episode"),
        (STALLS, "stalls"),
        (few_slots, "queueing"),
        (no_cache, "lost_cache_hits"),
    ] {
        let report = trial(scenario, 1, 0);
        let causes: Vec<_> =
            report.explanations.iter().map(|explanation| explanation.cause.to_string()).collect();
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
        assert_eq!(tally(scenario, 1, 0..2)[Verdict::Pass as usize], 0, "{}", scenario.name);
    }
    for scenario in NO_VERDICT {
        assert_eq!(tally(scenario, 1, 0..2), [0, 0, 2], "{}", scenario.name);
    }
}
