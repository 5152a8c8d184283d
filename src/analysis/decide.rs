//! The one function that gives a verdict, for every command.

use std::cmp::Reverse;
use std::fmt::Debug;
use std::ops::Deref;

use super::caveat::{Caveat, CaveatKind, Effect};
use super::caveat_detail::CaveatDetail;
use super::verdict::Verdict;

/// A reason to fail.
#[derive(Clone, Debug)]
pub struct Failure<R> {
    pub reason: R,
    /// The most severe failure gives the headline.
    pub severity: f64,
    /// Something other than the server that could explain the failure. If it is set, the failure
    /// only withholds a pass.
    pub doubt: Option<CaveatDetail>,
}

impl Failure<()> {
    /// A failure for a command that has only one way to fail.
    pub(super) fn plain() -> Self {
        Self {
            reason: (),
            severity: 0.0,
            doubt: None,
        }
    }
}

/// What an answer does not account for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conditions {
    /// The kinds of caveat that would have withheld the answer, had the user not accepted them.
    pub accepted: Vec<CaveatKind>,
    pub narrowed_by: Vec<CaveatDetail>,
}

/// A headline with the conditions under which it holds.
#[derive(Clone, Debug)]
pub struct Qualified<H> {
    pub answer: H,
    pub conditions: Conditions,
}

impl<H> Deref for Qualified<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.answer
    }
}

#[derive(Debug, PartialEq)]
pub enum Answer<R> {
    Pass,
    /// The most severe reason comes first.
    Fail(Vec<R>),
    Withheld(CaveatDetail),
}

#[derive(Debug, PartialEq)]
pub struct Decision<R> {
    pub answer: Answer<R>,
    pub conditions: Conditions,
    /// The most severe caveat comes first.
    pub caveats: Vec<Caveat>,
}

impl<R> Decision<R> {
    pub fn verdict(&self) -> Verdict {
        match self.answer {
            Answer::Pass => Verdict::Pass,
            Answer::Fail(_) => Verdict::Fail,
            Answer::Withheld(_) => Verdict::Inconclusive,
        }
    }
}

/// The order of the failures, the caveats and the accepted kinds changes nothing in the result.
pub fn decide<R: Debug>(
    failures: Vec<Failure<R>>,
    mut caveats: Vec<Caveat>,
    accepted: &[CaveatKind],
) -> Decision<R> {
    let mut standing = Vec::new();
    for Failure {
        reason,
        severity,
        doubt,
    } in failures
    {
        if doubt
            .as_ref()
            .is_none_or(|doubt| accepted.contains(&doubt.kind()))
        {
            standing.push((severity, format!("{reason:?}"), reason));
        }
        caveats.extend(doubt.map(CaveatDetail::no_pass));
    }
    standing.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));

    for caveat in &mut caveats {
        if caveat.effect != Effect::Note && accepted.contains(&caveat.kind()) {
            caveat.effect = Effect::Note;
            caveat.is_accepted = true;
        }
    }
    let caveats = most_severe_first(caveats);

    let most_severe = caveats
        .first()
        .filter(|caveat| caveat.effect != Effect::Note);
    let answer = match most_severe {
        Some(caveat) if caveat.effect == Effect::NoVerdict || standing.is_empty() => {
            Answer::Withheld(caveat.detail.clone())
        }
        _ if standing.is_empty() => Answer::Pass,
        _ => Answer::Fail(standing.into_iter().map(|(.., reason)| reason).collect()),
    };

    let mut conditions = Conditions::default();
    conditions.accepted.extend(
        caveats
            .iter()
            .filter(|caveat| caveat.is_accepted)
            .map(Caveat::kind),
    );
    conditions.accepted.dedup();
    if !matches!(answer, Answer::Withheld(_)) {
        let narrowing = caveats.iter().filter(|caveat| caveat.narrows);
        conditions
            .narrowed_by
            .extend(narrowing.map(|caveat| caveat.detail.clone()));
    }
    Decision {
        answer,
        conditions,
        caveats,
    }
}

/// Each caveat is kept once, with its most severe effect.
fn most_severe_first(mut caveats: Vec<Caveat>) -> Vec<Caveat> {
    caveats.sort_by_cached_key(|caveat| {
        let facts = format!("{:?}", caveat.detail);
        (
            caveat.effect,
            Reverse((caveat.is_accepted, caveat.narrows)),
            caveat.kind(),
            facts,
        )
    });
    let mut kept: Vec<Caveat> = Vec::new();
    for caveat in caveats {
        if kept.iter().all(|said| said.detail != caveat.detail) {
            kept.push(caveat);
        }
    }
    kept
}
