use rand::RngExt;

use super::*;
use crate::seed;
use crate::trace::{Manifest, Measurement, Outcome, Reason, Row, RunInfo, Shape, Table, Time};

type Edit = fn(&mut Row);

/// Widely spread latencies that belong to the requests, with a little noise that belongs to the
/// run.
pub(super) fn run(requests: u64, noise_seed: u64, edit: impl Fn(&mut Row)) -> Measured {
    let mut noise = seed::rng(noise_seed);
    let row = |id| {
        let ttft = 50_000.0
            * (3.0 * seed::fraction(seed::mix(0, id))).exp()
            * noise.random_range(0.98..1.02);
        let mut row = Row {
            id,
            arrival: Time(noise_seed as i64 * 1_000_000_000 + id as i64 * 100_000),
            class: if id % 2 == 0 { "chat" } else { "rag" }.into(),
            shape: Shape {
                stream: true,
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(100),
                output_tokens: Some(51),
                outcome: Some(Outcome::Ok),
                ttft_us: Some(ttft as i64),
                e2e_us: Some(ttft as i64 + 1_000_000),
                ..Measurement::default()
            },
            run: RunInfo {
                lag_us: Some(100),
                ..RunInfo::default()
            },
            ..Row::default()
        };
        edit(&mut row);
        row
    };
    Measured::of(&Table::new((0..requests).map(row), Manifest::default()))
}

pub(super) fn scale(row: &mut Row, factor: f64) {
    let extra = (row.served.ttft_us.unwrap() as f64 * (factor - 1.0)) as i64;
    row.served.ttft_us = row.served.ttft_us.map(|us| us + extra);
    row.served.e2e_us = row.served.e2e_us.map(|us| us + extra);
}

fn fail(row: &mut Row) {
    row.served.outcome = Some(Outcome::HttpError);
    row.served.ttft_us = None;
    row.served.e2e_us = Some(1_000);
}

pub(super) fn against_baseline(requests: u64, edit: impl Fn(&mut Row)) -> Report {
    diff(
        &[run(requests, 1, |_| {})],
        &[run(requests, 2, edit)],
        &Criteria::default(),
    )
    .unwrap()
}

fn status(report: &Report, class: &str, metric: Metric, q: Option<f64>) -> Status {
    report
        .cells
        .iter()
        .find(|cell| &*cell.class == class && cell.metric == metric && cell.quantile == q)
        .unwrap()
        .status
}

#[track_caller]
pub(super) fn assert_no_verdict(report: &Report, kind: CaveatKind) {
    assert_eq!(
        report.verdict,
        Some(Verdict::Inconclusive),
        "{}",
        report.headline
    );
    assert!(
        report
            .caveats
            .iter()
            .any(|caveat| caveat.kind() == kind && caveat.effect != Effect::Note),
        "{:?}",
        report.caveats
    );
}

#[test]
fn a_plain_shift_of_a_well_sampled_median_is_flagged_in_its_class_alone() {
    for (requests, factor) in [(40, 1.15), (40, 1.9), (100, 1.2), (4000, 1.15)] {
        let report = against_baseline(requests, |row| {
            scale(row, if &*row.class == "rag" { factor } else { 1.0 })
        });
        assert_eq!(
            ["rag", "chat"].map(|class| status(&report, class, Metric::Ttft, Some(0.5))),
            [Status::Regressed, Status::Unchanged]
        );
        assert!(
            report.verdict == Some(Verdict::Fail)
                && report.headline.to_string().starts_with("rag got worse")
        );
    }
}

#[test]
fn a_change_within_the_tolerance_passes_and_a_gain_is_called_one() {
    assert_eq!(
        against_baseline(1000, |row| scale(row, 1.07)).verdict,
        Some(Verdict::Pass)
    );
    let faster = against_baseline(1000, |row| scale(row, 0.7));
    assert_eq!(
        (
            faster.verdict,
            status(&faster, "rag", Metric::Ttft, Some(0.95))
        ),
        (Some(Verdict::Pass), Status::Improved)
    );
    let thin = faster
        .cells
        .iter()
        .find(|cell| cell.metric == Metric::Tpot && cell.quantile == Some(0.99))
        .unwrap();
    assert_eq!(
        (thin.status, thin.requests_needed),
        (Status::Unknown, Some(1000))
    );
}

#[test]
fn fast_failures_rank_as_the_slowest() {
    let report = against_baseline(1000, |row| {
        if row.id % 10 == 0 {
            fail(row)
        }
    });
    assert_eq!(
        status(&report, "chat", Metric::ErrorRate, None),
        Status::Regressed
    );
    assert!(
        report
            .cells
            .iter()
            .filter(|cell| &*cell.class == "chat")
            .filter_map(|cell| cell.ratio)
            .all(|ratio| ratio > 0.99)
    );
    assert_eq!(against_baseline(1000, fail).verdict, Some(Verdict::Fail));
}

#[test]
fn an_untrusted_run_gives_neither_a_pass_nor_a_fail() {
    let cases: [(CaveatKind, Edit); 7] = [
        (CaveatKind::ClientLag, |row| row.run.lag_us = Some(200_000)),
        (CaveatKind::MissingRows, |row| {
            row.id += if row.id % 30 == 0 { 10_000 } else { 0 }
        }),
        (CaveatKind::Unpaired, |row| row.id += 10_000),
        (CaveatKind::NotARun, |row| row.run.lag_us = None),
        (CaveatKind::ScheduleDiffers, |row| row.arrival.0 /= 2),
        (CaveatKind::Skipped, |row| {
            row.served.outcome = Some(if row.id % 50 == 0 {
                Outcome::Skipped
            } else {
                Outcome::Ok
            })
        }),
        (CaveatKind::Incomplete, |row| {
            row.run.reason = (row.id == 999).then_some(Reason::Interrupted)
        }),
    ];
    for (kind, spoil) in cases {
        for factor in [1.0, 3.0] {
            let report = against_baseline(1000, |row| (scale(row, factor), spoil(row)).1);
            assert_no_verdict(&report, kind);
            assert!(
                report
                    .cells
                    .iter()
                    .all(|cell| cell.status == Status::Unknown)
                    && report.cells[0].candidate_ms.is_some()
            );
        }
    }
}

#[test]
fn doing_less_or_hiding_a_measurement_cannot_pass() {
    assert_no_verdict(
        &against_baseline(1000, |row| row.served.input_tokens = Some(90)),
        CaveatKind::TokensDiffer,
    );
    assert_no_verdict(
        &against_baseline(1000, |row| row.served.ttft_us = None),
        CaveatKind::Unmeasured,
    );
    assert_no_verdict(&against_baseline(10, |_| {}), CaveatKind::TooFewSamples);
    let cached = |tokens| {
        move |row: &mut Row| {
            (row.served.cached_tokens, row.run.expected_cached_tokens) = (Some(tokens), Some(30))
        }
    };
    assert_no_verdict(
        &diff(
            &[run(1000, 1, cached(30))],
            &[run(1000, 2, cached(99))],
            &Criteria::default(),
        )
        .unwrap(),
        CaveatKind::CacheState,
    );
    assert_no_verdict(
        &diff(
            &[run(1000, 1, fail)],
            &[run(1000, 2, fail)],
            &Criteria::default(),
        )
        .unwrap(),
        CaveatKind::BaselineFailing,
    );
}

#[test]
fn a_collapse_in_a_short_run_or_in_a_tiny_class_does_not_pass() {
    let collapse = against_baseline(100, |row| {
        if (50..60).contains(&row.id) {
            scale(row, 30.0);
        }
    });
    assert_eq!(collapse.verdict, Some(Verdict::Inconclusive));
    let tiny = |factor| {
        move |row: &mut Row| {
            if row.id.is_multiple_of(200) {
                row.class = "rare".into();
                scale(row, factor);
            }
        }
    };
    let verdict = |factor| {
        diff(
            &[run(1000, 1, tiny(1.0))],
            &[run(1000, 2, tiny(factor))],
            &Criteria::default(),
        )
        .unwrap()
        .verdict
    };
    assert_eq!(
        [verdict(1.0), verdict(5.0)],
        [Some(Verdict::Pass), Some(Verdict::Inconclusive)]
    );
}

#[test]
fn waits_warm_up_and_planned_cancellations_do_not_spoil_a_pair() {
    let side = |noise_seed, wait| {
        run(1000, noise_seed, move |row| {
            row.run.wait_us = Some(wait * (row.id % 3) as i64);
            row.arrival.0 += wait * (row.id % 3) as i64;
            row.run.warmup = row.id < 100;
            scale(
                row,
                if row.run.warmup {
                    noise_seed as f64 * 5.0
                } else {
                    1.0
                },
            );
            if row.id % 10 == 1 {
                row.served.outcome = Some(Outcome::Cancelled);
                row.served.ttft_us = None;
                row.run.planned_output_tokens = Some(0);
            }
        })
    };
    assert_eq!(
        diff(&[side(1, 0)], &[side(2, 700_000)], &Criteria::default())
            .unwrap()
            .verdict,
        Some(Verdict::Pass)
    );
}

#[test]
fn repeats_tell_drift_from_a_regression_and_one_bad_run_does_not_pass() {
    let verdict = |baseline: [f64; 3], candidate: [f64; 3]| {
        let runs = |factors: [f64; 3], first| {
            factors
                .into_iter()
                .zip(first..)
                .map(|(factor, noise)| run(1000, noise, |row| scale(row, factor)))
                .collect::<Vec<_>>()
        };
        diff(
            &runs(baseline, 1),
            &runs(candidate, 4),
            &Criteria::default(),
        )
        .unwrap()
        .verdict
        .unwrap()
    };
    assert_eq!(verdict([1.0, 1.0, 1.06], [1.06, 1.06, 1.0]), Verdict::Pass);
    assert_eq!(
        verdict([1.0, 1.0, 1.2], [1.2, 1.2, 1.0]),
        Verdict::Inconclusive,
        "these runs rule no loss out"
    );
    assert_eq!(verdict([1.0, 1.02, 1.04], [1.2, 1.18, 1.22]), Verdict::Fail);
    assert_eq!(
        verdict([1.0, 1.0, 1.0], [1.0, 5.0, 1.0]),
        Verdict::Inconclusive
    );
}

#[test]
fn an_slo_binds_each_class_and_failures_miss_it() {
    let judge = |requests, text: &str, edit: fn(&mut Row)| {
        report(
            &run(requests, 1, edit),
            &Criteria {
                slos: vec![Slo::parse(text).unwrap()],
                ..Criteria::default()
            },
        )
    };
    let verdict = |requests, text, edit| judge(requests, text, edit).unwrap().verdict.unwrap();
    let some_fail: fn(&mut Row) = |row| {
        if row.id % 25 == 0 && row.id % 2 == 0 || row.id % 20 == 0 {
            fail(row)
        }
    };
    assert_eq!(verdict(1000, "ttft:p95<1.1s", |_| {}), Verdict::Pass);
    assert_eq!(verdict(1000, "ttft:p95<500ms", |_| {}), Verdict::Fail);
    assert_eq!(verdict(1000, "ttft:p90<1.1s", some_fail), Verdict::Fail);
    assert_eq!(verdict(1000, "rag/ttft:p90<1.1s", some_fail), Verdict::Pass);
    assert_eq!(
        [
            verdict(1000, "errors<1%", some_fail),
            verdict(1000, "errors<1%", |_| {})
        ],
        [Verdict::Fail, Verdict::Pass]
    );
    assert_eq!(
        [
            verdict(1000, "throughput>9", |_| {}),
            verdict(1000, "throughput>11/s", |_| {})
        ],
        [Verdict::Pass, Verdict::Fail]
    );
    assert_eq!(
        [
            verdict(10, "ttft:p99<9s", |_| {}),
            verdict(1000, "ttft:p95<9s", |row| row.served.ttft_us = None)
        ],
        [Verdict::Inconclusive; 2]
    );
    assert!(
        judge(10, "rga/ttft:p95<1s", |_| {})
            .unwrap_err()
            .to_string()
            .contains("did you mean `rag`")
    );
    let goodput = judge(1000, "e2e:p50<1s", |_| {}).unwrap().goodput;
    assert!(goodput.iter().all(|class| class.attainment == 0.0) && goodput.len() == 3);
}

#[test]
fn a_bad_slo_says_what_is_expected() {
    for (text, advice) in [
        ("tftt:p95<1s", "did you mean `ttft`"),
        ("ttft<1s", "such as"),
        ("ttft:p95<500", "unit"),
        ("ttft:p100<1s", "percentile"),
        ("ttft:p95>1s", "such as"),
        ("errors<5", "such as"),
    ] {
        assert!(Slo::parse(text).unwrap_err().contains(advice), "{text}");
    }
}

#[test]
fn tpot_and_itl_follow_their_definitions() {
    let table = run(1, 1, |row| {
        (
            row.served.ttft_us,
            row.served.e2e_us,
            row.served.output_tokens,
            row.served.gaps_us,
        ) = (
            Some(10_000),
            Some(110_000),
            Some(5),
            vec![70_000, 10_000, 20_000],
        )
    });
    let latencies = &report(&table, &Criteria::default()).unwrap().runs[0]
        .total
        .latency_ms;
    assert_eq!(
        (
            latencies[&Metric::Tpot].p50,
            latencies[&Metric::Itl].p50,
            latencies[&Metric::Itl].max
        ),
        (25.0, 20.0, 70.0)
    );
    assert!((latencies[&Metric::Itl].p90 - 60.0).abs() < 1e-9);
}

/// Three pairs; `edit` gets each candidate row with the number of its run.
fn three_pairs(requests: u64, edit: impl Fn(&mut Row, u64)) -> Verdict {
    let baselines = [1, 2, 3].map(|noise| run(requests, noise, |_| {}));
    let candidates = [0, 1, 2].map(|repeat| run(requests, 4 + repeat, |row| edit(row, repeat)));
    diff(&baselines, &candidates, &Criteria::default())
        .unwrap()
        .verdict
        .unwrap()
}

#[test]
fn repeats_do_not_wash_out_what_pairs_show() {
    let two_slow_runs = three_pairs(1000, |row, repeat| {
        if repeat < 2 {
            scale(row, 1.9);
        }
    });
    let one_collapse = three_pairs(300, |row, repeat| {
        if repeat == 0 && row.id < 30 {
            scale(row, 100.0);
        }
    });
    assert_eq!(
        [two_slow_runs, one_collapse],
        [Verdict::Inconclusive, Verdict::Inconclusive]
    );
    assert_ne!(
        three_pairs(300, |row, repeat| scale(
            row,
            if repeat == 0 && row.id < 30 {
                100.0
            } else {
                1.0
            }
        )),
        Verdict::Pass
    );
    assert_eq!(
        three_pairs(1000, |row, repeat| if row.id % 250 == 2 * repeat {
            fail(row)
        }),
        Verdict::Fail
    );
}

#[test]
fn a_few_extreme_requests_or_new_failures_do_not_pass_for_being_few() {
    assert_no_verdict(
        &against_baseline(1000, |row| {
            scale(row, if row.id % 120 == 0 { 200.0 } else { 1.0 })
        }),
        CaveatKind::Unconfirmed,
    );
    assert_no_verdict(
        &against_baseline(1000, |row| {
            if row.id % 200 == 0 {
                fail(row)
            }
        }),
        CaveatKind::Unconfirmed,
    );
}

#[test]
fn a_class_that_was_skipped_or_not_measured_cannot_pass() {
    let cases: [(CaveatKind, Edit); 3] = [
        (CaveatKind::Skipped, |row| {
            (row.served.outcome, row.run.reason) =
                (Some(Outcome::Skipped), Some(Reason::OverContext))
        }),
        (CaveatKind::Unmeasured, |row| row.served.e2e_us = None),
        (CaveatKind::Unmeasured, |row| row.run.lag_us = None),
    ];
    for (kind, spoil) in cases {
        let side = |noise| {
            run(1000, noise, |row| {
                if &*row.class == "rag" {
                    spoil(row)
                }
            })
        };
        assert_no_verdict(
            &diff(&[side(1)], &[side(2)], &Criteria::default()).unwrap(),
            kind,
        );
    }
}

#[test]
fn an_slo_is_not_met_by_doing_less_in_one_class() {
    let cases: [(Verdict, Edit); 5] = [
        (Verdict::Inconclusive, |row| {
            row.run.planned_output_tokens = Some(500)
        }),
        (Verdict::Inconclusive, |row| {
            row.served.outcome = Some(Outcome::Skipped)
        }),
        (Verdict::Inconclusive, |row| row.served.ttft_us = None),
        (Verdict::Fail, |row| {
            (row.shape.stream, row.served.outcome) = (false, Some(Outcome::Timeout))
        }),
        (Verdict::Pass, |row| {
            (row.shape.stream, row.served.ttft_us) = (false, None)
        }),
    ];
    let criteria = Criteria {
        slos: vec![Slo::parse("ttft:p95<9s").unwrap()],
        ..Criteria::default()
    };
    for (expected, edit) in cases {
        assert_eq!(
            report(
                &run(1000, 1, |row| if &*row.class == "rag" {
                    edit(row)
                }),
                &criteria
            )
            .unwrap()
            .verdict,
            Some(expected)
        );
    }
}

#[test]
fn closed_loops_may_warm_up_on_different_numbers_of_requests() {
    let side = |noise| {
        run(1000, noise, move |row| {
            (row.run.concurrency, row.run.warmup) = (Some(8), row.id < 200 * noise)
        })
    };
    assert_eq!(
        diff(&[side(1)], &[side(2)], &Criteria::default())
            .unwrap()
            .verdict,
        Some(Verdict::Pass)
    );
}

#[test]
fn a_slow_stretch_in_a_single_run_does_not_pass_for_a_stall() {
    let slowed = |requests: std::ops::Range<u64>| {
        three_pairs(600, |row, repeat| {
            scale(
                row,
                if repeat == 0 && requests.contains(&row.id) {
                    2.5
                } else {
                    1.0
                },
            )
        })
    };
    assert_eq!(
        [slowed(100..280), slowed(100..120)],
        [Verdict::Inconclusive, Verdict::Pass]
    );
}
