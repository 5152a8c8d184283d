//! What could explain a failure besides the candidate, and the hang that nothing else explains.

use super::tests::{assert_no_verdict, run, scale};
use super::*;
use crate::trace::{
    Manifest, Measurement, Outcome, Reason, ReplayRecord, Row, RunInfo, Shape, Signal, Table,
    Telemetry, Time,
};

/// One slot whose requests come every 100 ms, and take `service_us`. `stall_us` holds it up once
/// every hundred requests.
fn one_slot(service_us: i64, stall_us: i64) -> Measured {
    let mut free_us = 0;
    let row = |id: i64| {
        let start_us = free_us.max(id * 100_000) + if id % 100 == 50 { stall_us } else { 0 };
        free_us = start_us + service_us;
        let waited_us = start_us - id * 100_000;
        Row {
            id: id as u64,
            arrival: Time(id * 100_000),
            class: "chat".into(),
            shape: Shape {
                stream: true,
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(100),
                output_tokens: Some(10),
                outcome: Some(Outcome::Ok),
                ttft_us: Some(waited_us + service_us / 10),
                e2e_us: Some(waited_us + service_us),
                ..Measurement::default()
            },
            run: RunInfo {
                lag_us: Some(100),
                ..RunInfo::default()
            },
            ..Row::default()
        }
    };
    Measured::of(&Table::new((0..400).map(row), Manifest::default()))
}

#[test]
fn three_percent_of_drift_near_saturation_fails_no_single_pair_and_stalls_still_do() {
    let compare =
        |baseline, candidate| diff(&[baseline], &[candidate], &Criteria::default()).unwrap();
    assert_no_verdict(
        &compare(one_slot(99_000, 0), one_slot(102_000, 0)),
        CaveatKind::OnePair,
    );
    assert_eq!(
        compare(one_slot(99_000, 0), one_slot(115_000, 0)).verdict,
        Some(Verdict::Fail)
    );
    assert_eq!(
        compare(one_slot(50_000, 0), one_slot(51_500, 2_000_000)).verdict,
        Some(Verdict::Fail)
    );
}

#[test]
fn someone_elses_work_on_the_candidate_leaves_no_verdict_and_no_missed_slo() {
    let mut shared = run(600, 2, |row| scale(row, 2.0));
    let telemetry = Telemetry {
        series: [(Signal::Requests, vec![(0.0, 0.0), (60.0, 1700.0)])].into(),
        ..Telemetry::default()
    };
    shared.manifest.replay = Some(ReplayRecord {
        planned: 600,
        telemetry: Some(telemetry),
        ..ReplayRecord::default()
    });
    let slo = Criteria {
        slos: vec![Slo::parse("ttft:p95<100ms").unwrap()],
        ..Criteria::default()
    };
    assert_no_verdict(&report(&shared, &slo).unwrap(), CaveatKind::ForeignTraffic);

    let sides = [run(600, 1, |_| {}), shared];
    assert_no_verdict(
        &diff(&sides[..1], &sides[1..], &Criteria::default()).unwrap(),
        CaveatKind::ForeignTraffic,
    );
    let accepting = Criteria {
        accepted: vec![CaveatKind::ForeignTraffic],
        ..Criteria::default()
    };
    assert_eq!(
        diff(&sides[..1], &sides[1..], &accepting).unwrap().verdict,
        Some(Verdict::Fail)
    );
}

#[test]
fn a_server_that_shows_nothing_until_the_cut_has_hung_and_one_that_still_streams_has_not() {
    let cut_at_20_s = |last_output_s: Option<i64>| {
        run(100, 0, |row| {
            let until = |seconds: i64| seconds * 1_000_000 - row.arrival.0;
            row.served.outcome = Some(Outcome::Cancelled);
            row.served.ttft_us = last_output_s.and(Some(1000));
            row.served.last_output_us = last_output_s.map(until);
            row.served.e2e_us = Some(until(20));
            row.run.reason = Some(Reason::Interrupted);
        })
    };
    let baseline = [run(100, 0, |_| {})];
    assert_eq!(
        hang(&cut_at_20_s(None), &baseline),
        Some(Hang {
            silence_s: 20.0,
            served: 0,
            open: 100
        })
    );
    assert!(hang(&cut_at_20_s(Some(12)), &baseline).is_some());
    assert_eq!(hang(&cut_at_20_s(Some(19)), &baseline), None);
    assert_eq!(hang(&cut_at_20_s(None), &[cut_at_20_s(None)]), None);

    let hung = [cut_at_20_s(None)];
    let mut evidence = compare_runs(&baseline, &hung, &Criteria::default()).unwrap();
    evidence.add_hang(hang(&hung[0], &baseline).unwrap());
    let report = evidence.decide();
    assert!(
        report.verdict == Some(Verdict::Fail) && report.headline.to_string().contains("hung"),
        "{}",
        report.headline
    );
}

#[test]
fn a_part_of_a_run_keeps_the_losses_that_only_its_manifest_has() {
    let logprobs = crate::trace::Loss::Logprobs.description().to_string();
    let part_of_run = |losses_in_rows| {
        let not_reproduced = [(logprobs.clone(), 500)].into();
        let record = ReplayRecord {
            planned: 1000,
            not_reproduced,
            losses_in_rows,
            ..ReplayRecord::default()
        };
        let mut run = one_slot(50_000, 0);
        run.manifest.replay = Some(record);
        run
    };
    let compare = |losses_in_rows| {
        diff(
            &[part_of_run(losses_in_rows)],
            &[part_of_run(losses_in_rows)],
            &Criteria::default(),
        )
        .unwrap()
    };
    assert_no_verdict(&compare(false), CaveatKind::NotReproduced);
    assert_eq!(compare(true).verdict, Some(Verdict::Pass));
}
