//! The verdict follows from its inputs as sets, and only `--accept` overrules a caveat.

use proptest::prelude::*;

use super::*;

fn detail() -> impl Strategy<Value = CaveatDetail> + Clone {
    (0..6usize, 1..4usize).prop_map(|(kind, number)| match kind {
        0 => CaveatDetail::DuplicateRows { rows: number },
        1 => CaveatDetail::Resent { requests: number },
        2 => CaveatDetail::ClientLag {
            p99_ms: number as f64,
        },
        3 => CaveatDetail::OnePair,
        4 => CaveatDetail::NoOutput { streams: number },
        _ => CaveatDetail::ThinCells(number),
    })
}

type Inputs = (Vec<Failure<u8>>, Vec<Caveat>, Vec<CaveatKind>);

fn inputs() -> impl Strategy<Value = Inputs> {
    let failure =
        (0..4u8, 0..2u8, proptest::option::of(detail())).prop_map(|(reason, severity, doubt)| {
            Failure {
                reason,
                severity: severity.into(),
                doubt,
            }
        });
    let caveat = (detail(), 0..4u8).prop_map(|(detail, effect)| match effect {
        0 => detail.no_verdict(),
        1 => detail.no_pass(),
        2 => detail.narrowing(),
        _ => detail.note(),
    });
    let kind = detail().prop_map(|detail| detail.kind());
    (
        prop::collection::vec(failure, 0..4),
        prop::collection::vec(caveat, 0..6),
        prop::collection::vec(kind, 0..4),
    )
}

fn shuffled((failures, caveats, accepted): Inputs) -> impl Strategy<Value = Inputs> {
    (
        Just(failures).prop_shuffle(),
        Just(caveats).prop_shuffle(),
        Just(accepted).prop_shuffle(),
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded(2000))]

    #[test]
    fn the_order_of_the_inputs_changes_nothing(
        (one, other) in inputs().prop_flat_map(|inputs| (Just(inputs.clone()), shuffled(inputs)))
    ) {
        prop_assert_eq!(decide(one.0, one.1, &one.2), decide(other.0, other.1, &other.2));
    }

    #[test]
    fn one_more_caveat_or_failure_never_makes_a_pass(
        (failures, caveats, accepted) in inputs(),
        more in inputs(),
    ) {
        let before = decide(failures.clone(), caveats.clone(), &accepted).verdict();
        let failures = [failures, more.0].concat();
        let after = decide(failures, [caveats, more.1].concat(), &accepted).verdict();
        prop_assert!(before == Verdict::Pass || after != Verdict::Pass);
    }

    #[test]
    fn an_acceptance_that_changes_the_verdict_is_in_the_headline(
        (failures, caveats, accepted) in inputs()
    ) {
        let without = decide(failures.clone(), caveats.clone(), &[]);
        let with = decide(failures, caveats, &accepted);
        prop_assert!(without.conditions.accepted.is_empty());
        prop_assert!(with.verdict() == without.verdict() || !with.conditions.accepted.is_empty());
        prop_assert!(without.verdict() != Verdict::Fail || with.verdict() == Verdict::Fail);
    }
}

#[test]
fn a_failure_that_something_else_could_explain_stands_only_if_that_is_accepted() {
    let failures = || {
        vec![Failure {
            reason: "slower",
            severity: 0.0,
            doubt: Some(CaveatDetail::OnePair),
        }]
    };
    assert_eq!(
        decide(failures(), Vec::new(), &[]).answer,
        Answer::Withheld(CaveatDetail::OnePair)
    );
    assert_eq!(
        decide(failures(), Vec::new(), &[CaveatKind::OnePair]).answer,
        Answer::Fail(vec!["slower"])
    );
}

#[test]
fn a_doubt_about_one_failure_leaves_another_standing() {
    let doubted = Failure {
        reason: "latency",
        severity: 1.0,
        doubt: Some(CaveatDetail::OnePair),
    };
    let certain = Failure {
        reason: "errors",
        severity: 0.0,
        doubt: None,
    };
    assert_eq!(
        decide(vec![doubted, certain], Vec::new(), &[]).answer,
        Answer::Fail(vec!["errors"])
    );
}
