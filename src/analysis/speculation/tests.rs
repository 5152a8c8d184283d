//! Verdicts on servers that speculate. Every reply has 61 tokens.

use crate::analysis::tests::{assert_no_verdict, run};
use crate::analysis::*;
use crate::trace::{CountSource, ProbeFinding, Row};

#[derive(Clone, Copy)]
struct Server {
    step_ms: i64,
    /// The steps of a reply to made-up words.
    steps: u32,
    /// The tokens a step on natural prompts, if it speculates.
    natural: Option<u32>,
    /// Those on made-up words in the probe, if they differ from the run's.
    made_up: Option<u32>,
    findings: &'static [ProbeFinding],
    streams: bool,
    prefill_ms: i64,
    loops: u32,
}

const PLAIN: Server = Server {
    step_ms: 10,
    steps: 61,
    natural: None,
    made_up: None,
    findings: &[],
    streams: true,
    prefill_ms: 0,
    loops: 0,
};
const DRAFTING: Server = Server {
    natural: Some(3),
    ..PLAIN
};

/// In production, `chat` took a step for each token, and `rag` a quarter as many.
fn served_by(server: Server, seed: u64) -> Measured {
    run(600, seed, |row: &mut Row| {
        let decode_us = server.step_ms * 1000 * i64::from(server.steps - 1);
        row.served.ttft_us = row.served.ttft_us.map(|us| us + server.prefill_ms * 1000);
        row.served.e2e_us = row.served.ttft_us.map(|us| us + decode_us);
        if !server.streams {
            (row.shape.stream, row.served.ttft_us) = (false, None);
            row.served.steps_source = Some(CountSource::Usage);
        }
        let made_up_steps = server
            .made_up
            .map_or(1500 * server.steps / 61, |tokens| 1500 / tokens);
        row.run.probe_made_up_steps = Some(made_up_steps);
        row.run.probe_step_us = Some(server.step_ms as u32 * 1000);
        row.run.probe_findings = server.findings.into();
        (row.served.output_tokens, row.run.planned_output_tokens) = (Some(61), Some(61));
        row.served.steps = Some(server.steps);
        row.run.planned_steps = Some(if &*row.class == "chat" { 61 } else { 16 });
        row.run.probe_tokens = server.natural.map(|_| 1500);
        row.run.probe_steps = server.natural.map(|tokens| 1500 / tokens);
        row.run.probe_loop_percent = Some(server.loops);
    })
}

fn compare(baseline: Server, candidate: Server) -> Report {
    diff(
        &[served_by(baseline, 1)],
        &[served_by(candidate, 2)],
        &Criteria::default(),
    )
    .unwrap()
}

fn median_tpot(report: &Report, run: usize) -> Vec<f64> {
    let classes = report.runs[run].classes.iter();
    classes
        .map(|class| (class.latency_ms[&Metric::Tpot].p50 * 10.0).round() / 10.0)
        .collect()
}

#[test]
fn a_candidate_that_lost_its_drafts_fails_in_the_class_that_gained_from_them() {
    for candidate in [
        PLAIN,
        Server {
            natural: Some(1),
            ..PLAIN
        },
    ] {
        let report = compare(DRAFTING, candidate);
        assert_eq!(report.verdict, Some(Verdict::Fail));
        assert_eq!(
            [median_tpot(&report, 0), median_tpot(&report, 1)],
            [[10.0, 2.5], [10.0, 10.0]]
        );
        let [explanation] = &report.explanations[..] else {
            panic!("{:?}", report.explanations)
        };
        assert_eq!(
            (&*explanation.class, explanation.cause.to_string().as_str()),
            ("rag", "acceptance")
        );
    }
}

#[test]
fn slower_steps_fail_and_are_named_however_much_is_accepted_of_made_up_words() {
    let report = compare(
        DRAFTING,
        Server {
            step_ms: 13,
            steps: 11,
            ..DRAFTING
        },
    );
    assert_eq!(report.verdict, Some(Verdict::Fail));
    let of_rag = report
        .explanations
        .iter()
        .find(|explanation| &*explanation.class == "rag");
    let said = of_rag.unwrap().summary.to_string();
    assert!(
        said.contains("slower steps") && said.contains("from 10.0 ms to 13.0 ms"),
        "{said}"
    );
    assert_eq!(
        compare(
            Server {
                steps: 11,
                ..DRAFTING
            },
            DRAFTING
        )
        .verdict,
        Some(Verdict::Pass)
    );
}

#[test]
fn a_candidate_whose_drafts_outweigh_its_slower_steps_passes_unless_it_loops() {
    let candidate = Server {
        step_ms: 13,
        ..DRAFTING
    };
    let report = compare(PLAIN, candidate);
    assert_eq!(report.verdict, Some(Verdict::Pass));
    assert!(report.headline.to_string().contains("that a probe found"));
    assert_no_verdict(
        &compare(
            PLAIN,
            Server {
                loops: 75,
                ..candidate
            },
        ),
        CaveatKind::Loops,
    );
}

#[test]
fn a_model_that_loops_on_both_servers_is_no_reason_to_withhold_a_pass() {
    let report = compare(
        Server {
            loops: 100,
            ..PLAIN
        },
        Server {
            loops: 100,
            ..DRAFTING
        },
    );
    assert_eq!(report.verdict, Some(Verdict::Pass));
}

#[test]
fn a_run_from_before_options_and_probes_is_not_compared_with_one_that_has_them() {
    let with_options = run(600, 2, |row| {
        row.shape.parameters = vec!["top_k=20".parse().unwrap()]
    });
    for newer in [with_options, served_by(DRAFTING, 2)] {
        let report = diff(&[run(600, 1, |_| {})], &[newer], &Criteria::default()).unwrap();
        assert_no_verdict(&report, CaveatKind::OlderRelease);
    }
}

#[test]
fn a_probe_that_misses_what_production_gained_gives_no_pass() {
    assert_no_verdict(
        &compare(
            Server {
                natural: Some(1),
                ..PLAIN
            },
            PLAIN,
        ),
        CaveatKind::Speculation,
    );
}

#[test]
fn an_slo_is_judged_at_productions_acceptance_and_not_on_too_light_a_load() {
    let judged = |server, slo| {
        let criteria = Criteria {
            slos: vec![Slo::parse(slo).unwrap()],
            ..Criteria::default()
        };
        report(&served_by(server, 1), &criteria).unwrap()
    };
    assert_eq!(
        judged(DRAFTING, "rag/tpot:p95<3ms").verdict,
        Some(Verdict::Pass)
    );
    let looping = Server {
        steps: 7,
        ..DRAFTING
    };
    assert_eq!(
        judged(looping, "chat/tpot:p95<3ms").verdict,
        Some(Verdict::Fail)
    );
    assert_no_verdict(
        &judged(looping, "chat/tpot:p95<30ms"),
        CaveatKind::Speculation,
    );
}

#[test]
fn a_candidate_that_drafts_only_in_the_probe_fails() {
    let gaining = Server {
        steps: 21,
        ..DRAFTING
    };
    let stops_under_load = Server {
        made_up: Some(3),
        ..DRAFTING
    };
    let drafts_less = Server {
        steps: 31,
        ..stops_under_load
    };
    let stops_for_options = Server {
        findings: &[ProbeFinding::NoDrafts],
        ..DRAFTING
    };
    for (baseline, candidate) in [
        (gaining, stops_under_load),
        (gaining, drafts_less),
        (DRAFTING, stops_for_options),
    ] {
        assert_eq!(compare(baseline, candidate).verdict, Some(Verdict::Fail));
        assert_eq!(compare(candidate, candidate).verdict, Some(Verdict::Pass));
    }
    let slower = Server {
        step_ms: 13,
        ..stops_under_load
    };
    assert_eq!(compare(PLAIN, slower).verdict, Some(Verdict::Fail));
}

#[test]
fn steps_that_the_baselines_probe_contradicts_are_used_on_neither_side() {
    let doubting = Server {
        findings: &[ProbeFinding::DoubtfulSteps],
        ..DRAFTING
    };
    let report = compare(doubting, DRAFTING);
    assert_eq!(
        [median_tpot(&report, 0), median_tpot(&report, 1)],
        [[3.2, 3.2]; 2]
    );
}

#[test]
fn chunks_that_may_be_batches_are_compared_with_counted_steps_on_equal_terms() {
    let counted = Server {
        steps: 24,
        ..DRAFTING
    };
    let uncertain = Server {
        findings: &[ProbeFinding::Uncertain],
        ..counted
    };
    assert_eq!(compare(counted, uncertain).verdict, Some(Verdict::Pass));
    assert_eq!(
        compare(
            uncertain,
            Server {
                step_ms: 13,
                ..counted
            }
        )
        .verdict,
        Some(Verdict::Fail)
    );
}

#[test]
fn probes_that_differ_decide_nothing_if_a_server_remembers_its_replies() {
    let fresh = Server {
        findings: &[ProbeFinding::Remembers],
        ..DRAFTING
    };
    let probed_before = Server {
        natural: Some(5),
        ..fresh
    };
    assert_no_verdict(&compare(probed_before, fresh), CaveatKind::Speculation);
    assert_eq!(compare(fresh, fresh).verdict, Some(Verdict::Pass));
    assert_eq!(compare(probed_before, PLAIN).verdict, Some(Verdict::Fail));
}

#[test]
fn a_slower_prefill_is_not_scaled_away_with_the_steps_of_whole_replies() {
    let whole = Server {
        streams: false,
        prefill_ms: 100,
        ..DRAFTING
    };
    assert_eq!(compare(whole, whole).verdict, Some(Verdict::Pass));
    assert_eq!(
        compare(
            whole,
            Server {
                prefill_ms: 180,
                ..whole
            }
        )
        .verdict,
        Some(Verdict::Fail)
    );
}
