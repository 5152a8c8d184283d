//! Searches on a queue whose capacity is known exactly: `slots` servers that take 100 ms a request.

use std::collections::BTreeMap;

use super::cost::Cost;
use super::*;
use crate::analysis::{Criteria, Measured, Slo, Verdict};
use crate::trace::{Manifest, Measurement, Outcome, Row, RunInfo, Shape, Table, Time};

const FLEET: Fleet = Fleet {
    hourly_cost: Some(3.6),
    gpus_per_replica: 2.0,
    headroom: 0.2,
    spares: 1,
    peak_rate: Some(100.0),
    mean_over_peak: 0.25,
    served_over_peak: 1.0,
    mixed_samples: false,
    mean_tokens: super::cost::Tokens {
        input: 90.0,
        output: 10.0,
    },
};

fn run(rate: f64, slots: usize, seconds: f64) -> Vec<Row> {
    let mut free_at = vec![0; slots];
    let row = |id: u64| {
        let arrival = (id as f64 * 1e6 / rate) as i64;
        let slot = &mut free_at[id as usize % slots];
        *slot = arrival.max(*slot) + 100_000;
        Row {
            id,
            arrival: Time(arrival),
            class: "chat".into(),
            shape: Shape {
                stream: true,
                ..Shape::default()
            },
            served: Measurement {
                outcome: Some(Outcome::Ok),
                input_tokens: Some(90),
                output_tokens: Some(10),
                ttft_us: Some(*slot - arrival - 90_000),
                e2e_us: Some(*slot - arrival),
                ..Measurement::default()
            },
            run: RunInfo {
                planned_output_tokens: Some(10),
                lag_us: Some(0),
                ..RunInfo::default()
            },
            ..Row::default()
        }
    };
    (0..(rate * seconds) as u64).map(row).collect()
}

fn criteria(slo: &str) -> Criteria {
    Criteria {
        slos: vec![Slo::parse(slo).unwrap()],
        ..Criteria::default()
    }
}

fn step(level: f64, rows: Vec<Row>, slo: &str) -> Step {
    Step::of(
        level,
        &[Measured::of(&Table::new(rows, Manifest::default()))],
        &criteria(slo),
    )
}

fn conclude(steps: &[Step], stop: Stop) -> Sweep {
    let [name, trace, trace_checksum, pacing, target] = ["a", "t", "c", "p", "u"].map(String::from);
    let subject = Subject {
        name,
        over: Over::Rate,
        trace,
        trace_checksum,
        pacing,
        router: None,
        predicted: false,
    };
    let setup = Setup {
        drops_bursts: false,
        target,
        labels: BTreeMap::new(),
        settings: BTreeMap::new(),
    };
    Sweep::conclude(subject, setup, &Criteria::default(), &FLEET, steps, stop)
}

fn search(start: f64, max_level: f64, slo: &str, rows: impl Fn(f64) -> Vec<Row>) -> Sweep {
    let search = Search {
        over: Over::Rate,
        levels: Vec::new(),
        start,
        max_level,
        max_steps: 20,
    };
    let mut steps = Vec::new();
    loop {
        match search.next(&steps) {
            Ok(level) => steps.push(step(level, rows(level), slo)),
            Err(stop) => return conclude(&steps, stop),
        }
    }
}

#[test]
fn the_search_lands_within_a_tenth_from_above_and_below_even_if_the_slo_is_lax() {
    for (slots, start, slo) in [
        (3, 1.0, "ttft:p95<200ms"),
        (7, 500.0, "ttft:p95<200ms"),
        (5, 1.0, "e2e:p95<1h"),
    ] {
        let sweep = search(start, 1e9, slo, |rate| run(rate, slots, 30.0));
        let ratio = sweep.configuration.max_passing.unwrap() / (slots as f64 * 10.0);
        assert!((0.9..1.06).contains(&ratio), "{ratio}");
        assert_eq!(
            (
                sweep.configuration.stop_reason,
                sweep.configuration.lower_bound,
                sweep.configuration.verdict
            ),
            (Stop::Converged, false, Verdict::Pass)
        );
        assert_eq!(
            serde_json::to_value(sweep.configuration.bottleneck.unwrap().metric).unwrap(),
            if slo.starts_with("ttft") {
                "ttft"
            } else {
                "rate"
            }
        );
        assert!(sweep.knee.is_none_or(|knee| knee <= slots as f64 * 10.0));
    }
}

#[test]
fn what_was_not_pushed_to_its_limit_is_a_lower_bound() {
    let capped = search(1.0, 12.0, "ttft:p95<200ms", |rate| run(rate, 3, 30.0));
    assert_eq!(
        (
            capped.configuration.max_passing,
            capped.configuration.lower_bound,
            capped.configuration.stop_reason
        ),
        (Some(12.0), true, Stop::MaxLevel)
    );
    let late_from_10 = search(1.0, 1e9, "ttft:p95<200ms", |rate| {
        let late = |row: Row| Row {
            served: Measurement {
                ttft_us: Some(510_000),
                e2e_us: Some(600_000),
                ..row.served
            },
            run: RunInfo {
                lag_us: Some(500_000),
                ..row.run
            },
            ..row
        };
        run(rate, 3, 30.0)
            .into_iter()
            .map(|row| if rate > 10.0 { late(row) } else { row })
            .collect()
    });
    assert!(
        late_from_10.configuration.lower_bound
            && late_from_10.configuration.bottleneck.is_none()
            && late_from_10.configuration.max_passing <= Some(10.0)
    );
    assert_eq!(late_from_10.configuration.stop_reason, Stop::ClientLimit);
}

#[test]
fn an_impossible_slo_passes_nowhere() {
    let sweep = search(16.0, 1e9, "ttft:p95<1ms", |rate| run(rate, 3, 30.0));
    assert_eq!(
        (
            sweep.configuration.max_passing,
            sweep.configuration.cost.cost_per_1000
        ),
        (None, None)
    );
    assert_eq!(
        (
            sweep.configuration.verdict,
            sweep.configuration.stop_reason,
            sweep.configuration.lower_bound
        ),
        (Verdict::Fail, Stop::NothingPassed, false)
    );
}

#[test]
fn a_step_that_met_its_slo_without_bearing_the_load_does_not_pass() {
    let cause = |rows| step(1.0, rows, "ttft:p95<1s").cause;
    assert_eq!(cause(run(1000.0, 200, 0.1)), Some(Cause::TooShort));
    assert_eq!(cause(run(1.0, 3, 5.0)), Some(Cause::TooFew));
    let postponed = |row: Row| match row.id % 10 {
        0 => Row {
            arrival: Time(row.arrival.0 + 60_000_000),
            run: RunInfo {
                wait_us: Some(60_000_000),
                ..row.run
            },
            ..row
        },
        _ => row,
    };
    assert_eq!(
        cause(run(10.0, 3, 30.0).into_iter().map(postponed).collect()),
        Some(Cause::Rate)
    );
    let swelling = |row: Row| Row {
        served: Measurement {
            e2e_us: Some(100_000 + row.arrival.0 / 5),
            ..row.served
        },
        ..row
    };
    assert_eq!(
        cause(run(10.0, 3, 30.0).into_iter().map(swelling).collect()),
        Some(Cause::Rate)
    );
    let shed = |row: Row| Row {
        served: Measurement {
            outcome: Some(if row.id.is_multiple_of(5) {
                Outcome::HttpError
            } else {
                Outcome::Ok
            }),
            ..row.served
        },
        ..row
    };
    assert_eq!(
        step(
            1.0,
            run(10.0, 3, 30.0).into_iter().map(shed).collect(),
            "ttft:p50<1s"
        )
        .cause,
        Some(Cause::Errors)
    );
    let short = |row: Row| Row {
        served: Measurement {
            output_tokens: Some(5),
            ..row.served
        },
        ..row
    };
    assert_eq!(
        cause(run(10.0, 3, 30.0).into_iter().map(short).collect()),
        Some(Cause::Untrusted)
    );
}

#[test]
fn a_close_call_stands_only_if_its_repeat_agrees() {
    let at = |slo| step(10.0, run(10.0, 3, 30.0), slo);
    let barely = at("e2e:p95<101ms");
    let nearly = at("e2e:p95<99ms");
    assert!(barely.needs_repeat() && nearly.needs_repeat() && !at("e2e:p95<150ms").needs_repeat());
    assert_eq!(
        barely.clone().with_repeat(barely.clone()).status,
        StepStatus::Pass
    );
    let split = barely.with_repeat(nearly);
    assert_eq!(
        (split.status, split.runs.len()),
        (StepStatus::Unresolved, 2)
    );
    assert_eq!(
        conclude(&[split], Stop::LevelsDone)
            .configuration
            .max_passing,
        None
    );
}

#[test]
fn cost_and_replicas_follow_from_the_highest_pass_below_every_failure() {
    let slo = "ttft:p95<200ms";
    let steps = [
        step(25.0, run(25.0, 3, 400.0), slo),
        step(40.0, run(40.0, 3, 9.0), slo),
        step(50.0, run(50.0, 9, 9.0), slo),
    ];
    let sweep = conclude(&steps, Stop::LevelsDone);
    assert_eq!(sweep.configuration.max_passing, Some(25.0));
    // Six replicas at 3.60 an hour serve 90,000 requests an hour, where one at its limit serves as
    // many.
    let Cost {
        cost_per_1000,
        cost_per_million_tokens,
        cost_per_million_output_tokens,
        cost_per_1000_at_full_load,
        ..
    } = sweep.configuration.cost;
    for (cost, expected) in [
        (cost_per_1000, 0.24),
        (cost_per_million_tokens, 2.4),
        (cost_per_million_output_tokens, 24.0),
        (cost_per_1000_at_full_load, 0.04),
    ] {
        assert!((cost.unwrap() / expected - 1.0).abs() < 0.001);
    }
    let sizing = sweep.configuration.sizing.unwrap();
    assert_eq!(
        (sizing.replicas, sizing.gpus, sizing.hourly_cost),
        (6, 12.0, Some(21.6))
    );
}

#[test]
fn a_sweep_of_lighter_requests_or_an_unfinished_one_is_never_the_cheapest() {
    let sweep = |rate, input, stop| {
        let rows = run(rate, 9, 30.0).into_iter().map(|row| Row {
            served: Measurement {
                input_tokens: Some(input),
                ..row.served
            },
            ..row
        });
        conclude(&[step(rate, rows.collect(), "ttft:p95<1s")], stop)
    };
    let whole = sweep(20.0, 90, Stop::LevelsDone);
    let light = sweep(80.0, 45, Stop::LevelsDone);
    assert!((light.configuration.sizing.as_ref().unwrap().replica_rate - 40.0).abs() < 0.5);
    let verdict = |other: &Sweep| {
        let stored = |sweep| serde_json::from_value(serde_json::to_value(sweep).unwrap()).unwrap();
        Choice::of(vec![stored(&whole), stored(other)], &[]).verdict
    };
    assert_eq!(verdict(&sweep(80.0, 90, Stop::LevelsDone)), Verdict::Pass);
    assert_eq!(
        [
            verdict(&light),
            verdict(&sweep(80.0, 90, Stop::Interrupted))
        ],
        [Verdict::Inconclusive; 2]
    );
}

#[test]
fn a_sweep_fails_only_if_every_level_did() {
    let slo = "ttft:p95<200ms";
    let too_few = step(2.0, run(2.0, 3, 2.0), slo);
    let missed = step(60.0, run(60.0, 3, 2.0), slo);
    assert_eq!(
        conclude(std::slice::from_ref(&missed), Stop::LevelsDone)
            .configuration
            .verdict,
        Verdict::Fail
    );
    assert_eq!(
        conclude(&[too_few, missed], Stop::LevelsDone)
            .configuration
            .verdict,
        Verdict::Inconclusive
    );
}

#[test]
fn equal_costs_are_a_tie() {
    let configuration = |name: &str| {
        let sweep = conclude(
            &[step(20.0, run(20.0, 3, 30.0), "ttft:p95<1s")],
            Stop::LevelsDone,
        );
        Configuration {
            subject: Subject {
                name: name.into(),
                ..sweep.configuration.subject
            },
            ..sweep.configuration
        }
    };
    let choice = Choice::of(vec![configuration("a"), configuration("b")], &[]);
    assert_eq!(
        (choice.cheapest, choice.tied),
        (None, vec!["a".to_string(), "b".into()])
    );
}

/// How a real run agrees with a prediction under a limit of a second.
fn agreement_of(measured_ms: f64, predicted_ms: f64, fleet_strain: f64) -> Agreement {
    let confirmation = Confirmation {
        run: String::new(),
        replicas: 1,
        class: "chat".into(),
        metric: crate::analysis::Metric::Ttft,
        quantile: 0.95,
        measured_ms,
        predicted_ms: Some(predicted_ms),
        interval_ms: Some([100.0, 5000.0]),
        limit_ms: Some(1000.0),
        fleet_strain,
    };
    confirmation.agreement()
}

#[test]
fn a_small_error_disagrees_if_the_fleet_would_miss_its_limit_with_it() {
    assert_eq!(agreement_of(1120.0, 1040.0, 0.98), Agreement::Slower);
    assert_eq!(agreement_of(1120.0, 1040.0, 0.8), Agreement::Agrees);
    assert_eq!(agreement_of(1020.0, 1040.0, 0.98), Agreement::Agrees);
}

#[test]
fn a_real_run_agrees_within_a_fixed_bound_however_wide_the_interval() {
    let agreement = |measured_ms| agreement_of(measured_ms, 700.0, 0.5);
    assert_eq!(
        [300.0, 600.0, 990.0, 1010.0].map(agreement),
        [
            Agreement::Faster,
            Agreement::Agrees,
            Agreement::Agrees,
            Agreement::Slower
        ]
    );
}
