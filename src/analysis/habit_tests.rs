//! Verdicts on servers that hide work, drop requests or die.

use super::tests::{against_baseline, assert_no_verdict, run, scale};
use super::*;
use crate::trace::{Manifest, Measurement, Outcome, Row, RunInfo, Table, Time};

fn judged(table: &Measured, slo: &str) -> Report {
    report(
        table,
        &Criteria {
            slos: vec![Slo::parse(slo).unwrap()],
            ..Criteria::default()
        },
    )
    .unwrap()
}

fn compared(baseline: impl Fn(&mut Row), candidate: impl Fn(&mut Row)) -> Report {
    diff(
        &[run(1000, 1, baseline)],
        &[run(1000, 2, candidate)],
        &Criteria::default(),
    )
    .unwrap()
}

fn said(report: &Report, kind: CaveatKind) -> String {
    report
        .caveats
        .iter()
        .find(|caveat| caveat.kind() == kind)
        .expect("no such caveat")
        .detail
        .to_string()
}

#[test]
fn streams_that_show_nothing_miss_an_slo_on_ttft_and_withhold_one_on_pace() {
    let table = run(1000, 1, |row| {
        if row.id % 3 == 0 {
            row.served.ttft_us = None;
        }
    });
    assert_eq!(judged(&table, "ttft:p95<9s").verdict, Some(Verdict::Fail));
    assert_eq!(
        judged(&table, "tpot:p95<9s").verdict,
        Some(Verdict::Inconclusive)
    );
    let by_e2e = judged(&table, "e2e:p95<9s");
    assert_eq!(by_e2e.verdict, Some(Verdict::Pass));
    assert!(said(&by_e2e, CaveatKind::NoOutput).starts_with("334 streams"));
    assert_no_verdict(
        &against_baseline(1000, |row| {
            if row.id % 40 == 0 {
                row.served.ttft_us = None;
            }
        }),
        CaveatKind::Unmeasured,
    );
}

#[test]
fn a_client_that_gave_up_waiting_is_a_miss_and_one_that_left_at_once_is_not() {
    let left_after = |us| {
        let leave = |row: &mut Row| {
            if row.id.is_multiple_of(5) {
                *row = Row {
                    served: Measurement {
                        outcome: Some(Outcome::Cancelled),
                        ttft_us: None,
                        output_tokens: Some(0),
                        e2e_us: Some(us),
                        ..row.served.clone()
                    },
                    ..row.clone()
                };
            }
        };
        judged(&run(1000, 1, leave), "ttft:p95<2s").verdict
    };
    assert_eq!(
        [left_after(30_000_000), left_after(1_000)],
        [Some(Verdict::Fail), Some(Verdict::Pass)]
    );
}

#[test]
fn failures_show_their_statuses() {
    let report = against_baseline(1000, |row| {
        if row.id % 4 == 0 {
            row.served.outcome = Some(Outcome::HttpError);
            row.served.status = Some(if row.id % 100 == 0 { 503 } else { 429 });
        }
    });
    assert_eq!(
        report.runs[1].total.failures_by_status,
        [(429, 240), (503, 10)].into()
    );
    assert!(
        report.explanations[0]
            .summary
            .to_string()
            .contains("240 http_error 429, 10 http_error 503")
    );
}

#[test]
fn a_server_that_dies_is_the_headline() {
    let report = against_baseline(1000, |row| {
        if row.id >= 900 {
            *row = Row {
                served: Measurement {
                    outcome: Some(Outcome::ConnectError),
                    ttft_us: None,
                    e2e_us: Some(100),
                    ..row.served.clone()
                },
                ..row.clone()
            };
        }
    });
    assert_no_verdict(&report, CaveatKind::ServerGone);
    assert!(
        report
            .headline
            .to_string()
            .starts_with("candidate: the server went away 1m 3"),
        "{}",
        report.headline
    );
}

/// 40 tokens, one every 10 ms from 30 ms on, in chunks of `size`.
fn in_chunks(size: u32) -> impl Fn(&mut Row) {
    move |row| {
        row.served.output_tokens = Some(40);
        row.served.first_chunk_tokens = Some(size);
        row.served.ttft_us = Some(20_000 + 10_000 * i64::from(size));
        row.served.e2e_us = Some(420_000);
        row.served.gaps_us = vec![10_000 * size; (40 / size - 1) as usize];
        row.served.max_gap_us = Some(10_000 * i64::from(size));
    }
}

#[test]
fn larger_chunks_are_named_and_are_not_faster_decoding() {
    assert_eq!(
        judged(&run(100, 1, in_chunks(20)), "tpot:p50<8ms").slos[0].value,
        Some(10.0)
    );
    let report = compared(in_chunks(1), in_chunks(8));
    assert!(
        report.explanations[0]
            .summary
            .to_string()
            .starts_with("looks like larger chunks: tokens per chunk went from 1.00 to 8.00")
    );
    assert!(
        report
            .cells
            .iter()
            .filter(|cell| cell.metric == Metric::Tpot)
            .all(|cell| cell.ratio == Some(1.0))
    );
}

#[test]
fn the_worst_requests_of_several_repeats_are_each_named_once() {
    let slow = |row: &mut Row| scale(row, if row.id == 8 { 500.0 } else { 2.0 });
    let report = diff(
        &[1, 2, 3].map(|noise| run(100, noise, |_| {})),
        &[4, 5, 6].map(|noise| run(100, noise, slow)),
        &Criteria::default(),
    );
    let explanations = report.unwrap().explanations;
    let chat = explanations
        .iter()
        .find(|explanation| &*explanation.class == "chat")
        .unwrap();
    let ids: Vec<u64> = chat
        .worst_requests
        .iter()
        .map(|request| request.id)
        .collect();
    assert!(
        ids.len() == 5 && ids[0] == 8 && !ids[1..].contains(&8),
        "{ids:?}"
    );
}

#[test]
fn a_fallback_to_another_model_cannot_pass_and_an_alias_can() {
    let answers_as = |name: &'static str| {
        move |row: &mut Row| {
            row.shape.model = Some("m".into());
            row.served.served_model = Some(name.into());
        }
    };
    let fallback = compared(answers_as("m"), answers_as("small-fallback"));
    assert_no_verdict(&fallback, CaveatKind::ModelDiffers);
    assert!(fallback.headline.to_string().contains("small-fallback"));
    let alias = compared(answers_as("m-2026"), answers_as("m-2026"));
    assert!(
        alias.verdict == Some(Verdict::Pass)
            && alias
                .caveats
                .iter()
                .all(|caveat| caveat.kind() != CaveatKind::ModelDiffers)
    );
}

#[test]
fn an_impossible_count_of_cached_tokens_gives_no_share() {
    let report = judged(
        &run(100, 1, |row| row.served.cached_tokens = Some(224)),
        "e2e:p50<9s",
    );
    assert_eq!(report.runs[0].total.cached_share, None);
    assert!(said(&report, CaveatKind::CacheCount).contains("impossible"));
}

/// Ten requests a second for 15 s, of which the first 5 s may be warm-up.
fn ten_a_second(warms_up: bool, end_us: impl Fn(i64) -> i64) -> Measured {
    let row = |tenth: i64| Row {
        id: tenth as u64,
        arrival: Time(tenth * 100_000),
        served: Measurement {
            outcome: Some(Outcome::Ok),
            e2e_us: Some(end_us(tenth) - tenth * 100_000),
            ..Measurement::default()
        },
        run: RunInfo {
            warmup: warms_up && tenth < 50,
            lag_us: Some(0),
            ..RunInfo::default()
        },
        ..Row::default()
    };
    Measured::of(&Table::new((0..150).map(row), Manifest::default()))
}

#[test]
fn throughput_is_what_the_server_sustained() {
    for warms_up in [true, false] {
        let rate = |table: Measured| judged(&table, "throughput>9").slos[0].value.unwrap();
        let keeps_up = rate(ten_a_second(warms_up, |tenth| tenth * 100_000 + 4_000_000));
        let serves_eight = rate(ten_a_second(warms_up, |tenth| tenth * 125_000 + 4_000_000));
        assert!(
            (keeps_up - 10.0).abs() < 0.1 && (serves_eight - 8.0).abs() < 0.1,
            "{keeps_up} {serves_eight}"
        );
    }
}

#[test]
fn what_a_release_changed_is_never_the_candidates_doing() {
    let of_version = |version: u16| move |row: &mut Row| row.run.replay_version = Some(version);
    assert_no_verdict(&compared(|_| {}, of_version(3)), CaveatKind::OlderRelease);
    assert_no_verdict(
        &compared(of_version(3), of_version(2)),
        CaveatKind::OlderRelease,
    );
    assert_eq!(
        compared(of_version(2), of_version(2)).verdict,
        Some(Verdict::Pass)
    );
}

#[test]
fn a_server_that_omits_a_cached_count_of_zero_has_its_misses_counted() {
    let cached_share = |of_others: Option<u32>| {
        let table = run(100, 1, |row| {
            row.served.input_source = Some(crate::trace::CountSource::Usage);
            row.served.cached_tokens = [Some(80), None, None, of_others][row.id as usize % 4];
        });
        report(&table, &Criteria::default()).unwrap().runs[0]
            .total
            .cached_share
    };
    assert_eq!(cached_share(None), Some(0.2));
    assert_eq!(
        cached_share(Some(0)),
        Some(0.4),
        "this server does say zero, so the rest is unknown"
    );
}
