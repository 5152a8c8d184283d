//! Agents in virtual time, on a server whose only cost is a fixed time for each token.

use std::sync::Arc;

use super::capacity::{Cause, Step, StepStatus};
use super::*;
use crate::dispatch::{Load, Pace, Schedule, StopConditions};
use crate::sim::Settings;
use crate::sim::model::costs::Costs;
use crate::sim::model::virtual_time;
use crate::synth::{Arrivals, ClassSpec, Lengths, Spec};
use crate::trace::{Outcome, Row, Table, Time};

/// Sixty tasks of five replies with 40 tokens, and tools that take a second on average.
fn trace() -> Arc<Table> {
    let agent = ClassSpec::new("agent", 1.0, Lengths::fixed(50), Lengths::fixed(40));
    let classes = vec![ClassSpec {
        turns: Lengths::fixed(5),
        tool_seconds: Some(1.0),
        ..agent
    }];
    Arc::new(
        Spec {
            requests: 300,
            rate: 5.0,
            arrivals: Arrivals::POISSON,
            classes,
            seed: 1,
        }
        .table()
        .unwrap(),
    )
}

fn run(token_ms: u64, load: Load) -> Table {
    run_of(trace(), token_ms, load)
}

fn run_of(trace: Arc<Table>, token_ms: u64, load: Load) -> Table {
    let settings = Settings {
        slots: 1000,
        costs: Costs::plain(token_ms as f64, 0.0, 0.0),
        noise: 0.0,
        ..Settings::default()
    };
    virtual_time::run(
        &Schedule::new(trace, load).unwrap(),
        StopConditions::default(),
        settings,
    )
}

fn measured(token_ms: u64) -> Measured {
    Measured::of(&run(token_ms, Load::default()))
}

fn slo(text: &str) -> Criteria {
    Criteria {
        slos: vec![Slo::parse(text).unwrap()],
        ..Criteria::default()
    }
}

#[test]
fn a_server_ten_times_slower_adds_all_of_its_time_to_each_task() {
    let report = diff(&[measured(10)], &[measured(100)], &Criteria::default()).unwrap();
    let [fast, slow] = [0, 1].map(|side| &report.runs[side].total);
    // Five replies take 2 s and 20 s, and each may wait for the end of a step.
    let added_ms = slow.latency_ms[&Metric::Task].mean - fast.latency_ms[&Metric::Task].mean;
    assert!((18_000.0..18_500.0).contains(&added_ms), "{added_ms}");
    let tasks = fast.tasks.as_ref().unwrap();
    assert_eq!(
        (tasks.tasks, tasks.turns_per_task.as_ref().unwrap().mean),
        (60, 5.0)
    );
    assert!(
        (0.3..0.37).contains(&tasks.server_share.unwrap()),
        "{tasks:?}"
    );
    let median = report
        .cells
        .iter()
        .find(|cell| cell.metric == Metric::Task)
        .unwrap();
    assert_eq!((median.status, median.requests), (Status::Regressed, 60));
    let [before, after] = &report.slowest_task[..] else {
        panic!("{:?}", report.slowest_task)
    };
    assert_eq!((before.id, before.requests.len()), (after.id, 5));
    assert_eq!(after.ms, slow.latency_ms[&Metric::Task].max);
    assert!(
        report
            .caveats
            .iter()
            .any(|caveat| caveat.kind() == CaveatKind::LoadFellBehind)
    );
}

#[test]
fn an_slo_counts_tasks_and_one_failed_request_fails_its_task() {
    let verdict = |run: &Measured, text| report(run, &slo(text)).unwrap().verdict.unwrap();
    assert_eq!(verdict(&measured(10), "task:p90<15s"), Verdict::Pass);
    assert_eq!(verdict(&measured(100), "task:p90<15s"), Verdict::Fail);

    // These are 3% of the requests, and 15% of the tasks.
    let whole = run(10, Load::default());
    let mut to_fail = 9;
    let fail_some = |mut row: Row| {
        if row.run.session_turn == Some(3) && to_fail > 0 {
            to_fail -= 1;
            row.served.outcome = Some(Outcome::HttpError);
        }
        row
    };
    let failing = Measured::of(&whole.with_rows(whole.rows.iter().map(fail_some).collect()));
    assert_eq!(verdict(&failing, "e2e:p90<15s"), Verdict::Pass);
    assert_eq!(verdict(&failing, "task:p90<15s"), Verdict::Fail);
}

#[test]
fn tasks_that_were_cut_or_sent_without_their_tool_times_meet_no_slo() {
    let loads = [
        Load {
            limit: Some(40),
            ..Load::default()
        },
        Load {
            pace: Pace::Concurrency(8),
            ..Load::default()
        },
        Load {
            pace: Pace::Rate(50.0),
            ..Load::default()
        },
        Load {
            ignore_dependencies: true,
            ..Load::default()
        },
    ];
    for load in loads {
        let report = report(&Measured::of(&run(10, load.clone())), &slo("task:p75<1h")).unwrap();
        assert_eq!(report.verdict, Some(Verdict::Inconclusive), "{load:?}");
    }
}

#[test]
fn a_step_of_a_sweep_cannot_pass_by_falling_behind() {
    let criteria = slo("ttft:p95<1s");
    let step = |token_ms| Step::of(1.0, &[measured(token_ms)], &criteria);
    assert_eq!(step(25).status, StepStatus::Pass);
    let slow = step(150);
    assert!(
        slow.slos
            .iter()
            .all(|result| result.status == SloStatus::Met)
    );
    assert_eq!(
        (slow.status, slow.cause),
        (StepStatus::Fail, Some(Cause::Rate))
    );
    assert!(slow.offered_rate < slow.scheduled_rate);
}

#[test]
fn a_quiet_end_does_not_make_up_for_a_peak_that_fell_behind() {
    let busy = trace();
    let quiet = (0..100).map(|id| {
        let mut row = Row {
            id,
            arrival: Time(busy.rows.get(0).arrival.0 + 600_000_000),
            ..Row::default()
        };
        (row.served.input_tokens, row.served.output_tokens) = (Some(10), Some(40));
        row
    });
    let trace = Arc::new(busy.with_rows(busy.rows.iter().chain(quiet).collect()));
    let run = Measured::of(&run_of(trace, 150, Load::default()));
    assert_eq!(
        Step::of(1.0, &[run], &slo("ttft:p95<1s")).cause,
        Some(Cause::Rate)
    );
}

#[test]
fn an_slo_on_tasks_is_not_met_by_shortening_their_tools() {
    let mut run = run(
        10,
        Load {
            pace: Pace::Speed(4.0),
            ..Load::default()
        },
    );
    run.manifest
        .replay
        .as_mut()
        .unwrap()
        .flags
        .insert("speed".into(), "4".into());
    tests::assert_no_verdict(
        &report(&Measured::of(&run), &slo("task:p50<4s")).unwrap(),
        CaveatKind::ShortenedTools,
    );
}
