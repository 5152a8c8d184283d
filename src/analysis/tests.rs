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

/// The explanation of a candidate on which `edit` slows the requests. One in eight has a schema.
fn explained(edit: impl Fn(&mut Row)) -> Explanation {
    let with_schemas = |row: &mut Row| {
        row.shape.structured = row.id.is_multiple_of(16);
        row.shape.grammar = row
            .shape
            .structured
            .then_some(crate::trace::GrammarKind::Schema);
        row.shape.tools = u32::from(row.id.is_multiple_of(3));
    };
    let candidate = run(1600, 2, |row| (with_schemas(row), edit(row)).1);
    let report = diff(
        &[run(1600, 1, with_schemas)],
        &[candidate],
        &Criteria::default(),
    )
    .unwrap();
    report.explanations[0].clone()
}

fn delay(row: &mut Row, us: i64) {
    row.served.ttft_us = row.served.ttft_us.map(|ttft_us| ttft_us + us);
    row.served.e2e_us = row.served.e2e_us.map(|e2e_us| e2e_us + us);
}

#[test]
fn the_property_that_sets_the_slower_requests_apart_is_named_and_no_other() {
    let schemas = explained(|row| delay(row, if row.shape.structured { 800_000 } else { 0 }));
    assert_eq!(
        (schemas.property, schemas.summary.to_string().as_str()),
        (
            Some("structured"),
            "requests with a JSON schema, 12.5% of chat, wait 800 ms longer for their first token; \
             the others are unchanged"
        )
    );
    let without_tools = explained(|row| delay(row, if row.shape.tools == 0 { 800_000 } else { 0 }));
    assert!(
        without_tools
            .summary
            .to_string()
            .starts_with("requests without tools")
    );
    let at_random = |row: &mut Row| {
        delay(
            row,
            if seed::fraction(seed::mix(7, row.id)) < 0.1 {
                2_000_000
            } else {
                0
            },
        )
    };
    assert_eq!(explained(at_random).property, None);
    assert_eq!(explained(|row| scale(row, 2.0)).property, None);
}

#[test]
fn a_queue_is_not_blamed_for_a_loss_that_the_servers_queue_time_is_too_small_for() {
    use crate::trace::{ReplayRecord, Signal, Telemetry};
    let cause = |queue_ms: f64| {
        let with_queue = |mut run: Measured, queue_ms: f64| {
            let series = [
                (Signal::QueueSeconds, vec![(0.0, 0.0), (100.0, queue_ms)]),
                (Signal::Requests, vec![(0.0, 0.0), (100.0, 1000.0)]),
            ];
            let telemetry = Telemetry {
                series: series.into(),
                ..Telemetry::default()
            };
            run.manifest.replay = Some(ReplayRecord {
                planned: 1000,
                telemetry: Some(telemetry),
                ..ReplayRecord::default()
            });
            run
        };
        let some_wait = |row: &mut Row| delay(row, if row.id % 10 < 2 { 1_000_000 } else { 0 });
        let (baseline, candidate) = (run(1000, 1, |_| {}), run(1000, 2, some_wait));
        let report = diff(
            &[with_queue(baseline, 1.0)],
            &[with_queue(candidate, queue_ms)],
            &Criteria::default(),
        );
        report.unwrap().explanations[0].cause.to_string()
    };
    assert_eq!([cause(200.0), cause(5.0)], ["queueing", "unclear"]);
}

/// The report on so many pairs. `edit` gets each row with the seed of its run, which is odd on the
/// candidate.
fn many_pairs(pairs: u64, edit: impl Fn(&mut Row, u64)) -> Report {
    let runs = |side: u64| {
        let seeds = (1..=pairs).map(|pair| 2 * pair + side);
        Vec::from_iter(seeds.map(|seed| run(1000, seed, |row| edit(row, seed))))
    };
    diff(&runs(0), &runs(1), &Criteria::default()).unwrap()
}

#[test]
fn a_fault_that_strikes_at_random_is_never_set_aside_as_rare_stalls() {
    for pairs in [3, 6, 12] {
        for (share, factors) in [(0.12, [1.0, 1.9]), (0.08, [2.2, 10.0])] {
            let report = many_pairs(pairs, |row, seed| {
                row.served.ttft_us = Some(100_000 + row.served.ttft_us.unwrap() / 100);
                if seed::fraction(seed::mix(seed, row.id)) < share {
                    scale(row, factors[seed as usize % 2]);
                }
            });
            assert_eq!(
                report.verdict,
                Some(Verdict::Fail),
                "{pairs} pairs: {}",
                report.headline
            );
            let hurt = report.explanations[0].hurt.as_ref().unwrap().share_of_class;
            assert!((0.05..0.15).contains(&hurt), "{hurt}");
        }
    }
}

#[test]
fn a_kind_of_request_that_is_too_rare_to_move_a_percentile_still_fails() {
    let report = many_pairs(3, |row, seed| {
        row.shape.structured = row.id.is_multiple_of(250);
        delay(
            row,
            if row.shape.structured && seed % 2 == 1 {
                4_000_000
            } else {
                0
            },
        );
    });
    assert_eq!(report.verdict, Some(Verdict::Fail), "{}", report.headline);
    assert_eq!(report.explanations[0].property, Some("structured"));
}

#[test]
fn every_run_counts_where_the_sides_ran_the_parts_unequally_often() {
    let part = |part: u64, seed, factor| {
        run(500, seed, |row| {
            row.id += 1000 * part;
            scale(row, factor);
        })
    };
    let verdict = |last_two| {
        let baselines = [part(0, 1, 1.0), part(1, 2, 1.0)];
        let candidates = [
            part(1, 3, 1.0),
            part(0, 4, 1.0),
            part(0, 5, last_two),
            part(1, 6, last_two),
        ];
        diff(&baselines, &candidates, &Criteria::default())
            .unwrap()
            .verdict
            .unwrap()
    };
    assert_eq!(
        [verdict(1.0), verdict(3.0)],
        [Verdict::Pass, Verdict::Inconclusive]
    );
}

#[test]
fn the_headlines_bound_is_the_highest_end_of_the_tables_intervals() {
    for pairs in [1, 3] {
        let report = many_pairs(pairs, |row, seed| {
            scale(row, if seed % 2 == 1 { 1.09 } else { 1.0 })
        });
        let tails = report
            .cells
            .iter()
            .filter(|cell| cell.quantile == Some(0.95));
        let highest = tails
            .map(|cell| cell.interval.unwrap()[1])
            .fold(1.1, f64::max);
        let Headline::NoRegression { least_known, .. } = &report.headline.answer else {
            panic!("{}", report.headline)
        };
        assert_eq!(least_known.as_ref().unwrap().1, highest);
    }
}

#[test]
fn the_others_are_not_called_unchanged_if_a_second_kind_is_slower_too() {
    let two_kinds = explained(|row| {
        let is_slow = row.shape.structured || row.id % 16 == 2;
        delay(row, if is_slow { 800_000 } else { 0 });
    });
    assert!(
        two_kinds
            .summary
            .to_string()
            .ends_with("14.3% of the others lose much too"),
        "{}",
        two_kinds.summary
    );
}

/// One part of a check within a budget. The first five requests of `rag` are in every part.
fn part(number: u64, noise_seed: u64) -> Measured {
    run(300, noise_seed, |row| {
        row.losses.add(crate::trace::Loss::Excerpt);
        if &*row.class == "chat" || row.id >= 10 {
            row.class = "chat".into();
            row.id += 1000 * number;
        }
    })
}

fn diff_of_parts(baseline: u64, candidate: u64) -> Report {
    let parts = |count, seed| Vec::from_iter((0..count).map(|number| part(number, seed + number)));
    diff(
        &parts(baseline, 10),
        &parts(candidate, 20),
        &Criteria::default(),
    )
    .unwrap()
}

#[test]
fn a_part_that_only_the_candidate_ran_withholds_a_pass_and_one_of_the_baselines_is_named() {
    assert_no_verdict(&diff_of_parts(3, 4), CaveatKind::ScheduleDiffers);
    let report = diff_of_parts(4, 3);
    assert_eq!(report.verdict, Some(Verdict::Pass));
    assert!(report.headline.to_string().contains("is left out"));
}

#[test]
fn a_few_requests_that_are_in_every_part_count_once() {
    let report = diff_of_parts(6, 6);
    let of_rag = report.cells.iter().filter(|cell| &*cell.class == "rag");
    assert_eq!(of_rag.map(|cell| cell.requests).max(), Some(5));
}

#[test]
fn a_ranking_names_what_its_passes_rest_on() {
    let criteria = Criteria {
        accepted: vec![CaveatKind::TokensDiffer],
        ..Criteria::default()
    };
    let lighter = run(1000, 2, |row| row.served.input_tokens = Some(90));
    let report = diff(&[run(1000, 1, |_| {})], &[lighter], &criteria).unwrap();
    let candidates = || vec![Candidate::new("a".into(), "a".into(), Some(Ok(&report)))];
    for ranking in [
        Ranking::of(candidates()),
        Ranking::of_bisection(candidates()),
    ] {
        assert!(
            ranking
                .headline
                .to_string()
                .ends_with("accepted: tokens_differ")
        );
    }
}
