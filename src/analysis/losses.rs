//! Adds up a table's losses by class, and says which claims each of them withholds or narrows.

use std::collections::BTreeMap;

use super::caveat::{Caveat, Effect};
use super::caveat_detail::{CaveatDetail, Lost};
use super::policy::{LOST_OF_A_CLASS, LOST_OF_THE_WORK, MIN_PAIRS};
use super::samples::Samples;
use crate::trace::{Harm, Loss, Losses, Missing, Name, Row};
use crate::units::share;

/// What an answer says, and so what it rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    /// Figures are only shown.
    Nothing,
    /// That recorded requests met their SLOs. It needs their rows, and no replay.
    Recorded,
    /// That one server is no worse than another. It needs equal work that resembles the trace.
    Comparison,
    /// That a server or a fleet bears the traffic. It needs all of the load too.
    Load,
}

#[derive(Clone, Copy, Debug, Default)]
struct Amount {
    requests: u64,
    /// In prompts and in replies.
    tokens: [u64; 2],
}

impl Amount {
    fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            tokens: [
                self.tokens[0] + other.tokens[0],
                self.tokens[1] + other.tokens[1],
            ],
        }
    }
}

/// The requests of each class, by the losses that they have.
#[derive(Clone, Debug, Default)]
pub struct LossTally {
    classes: BTreeMap<Name, foldhash::HashMap<Losses, Amount>>,
    missing: Missing,
}

impl LossTally {
    pub fn of(rows: &Samples) -> Self {
        let mut tally = Self {
            missing: rows.missing,
            ..Self::default()
        };
        if !rows.any(|row| row.losses != Losses::default()) {
            let all = Amount {
                requests: rows.len() as u64,
                ..Amount::default()
            };
            tally
                .classes
                .entry("all".into())
                .or_default()
                .insert(Losses::default(), all);
            return tally;
        }
        for row in rows.iter() {
            tally.add(
                &row.class,
                row.losses,
                [
                    row.asked_input(),
                    row.planned_output_tokens.or(row.output_tokens),
                ],
            );
        }
        tally
    }

    /// For a row of a trace that would be sent, with the `further` losses of sending it.
    pub fn add_unsent(&mut self, row: &Row, further: Losses) {
        self.missing.add(row.missing);
        let inherited = |loss: &Loss| !loss.is_of_server() && *loss != Loss::Sample;
        let losses: Losses = row
            .all_losses()
            .and(row.losses_when_sent())
            .iter()
            .filter(inherited)
            .collect();
        let losses = if row.is_never_sent() {
            row.all_losses()
        } else {
            losses.and(further)
        };
        self.add(&row.class, losses, [row.asked_input(), row.asked_output()]);
    }

    fn add(&mut self, class: &Name, losses: Losses, tokens: [Option<u32>; 2]) {
        let amount = self
            .classes
            .entry(class.clone())
            .or_default()
            .entry(losses)
            .or_default();
        *amount = amount.plus(Amount {
            requests: 1,
            tokens: tokens.map(|tokens| tokens.unwrap_or(0).into()),
        });
    }

    /// For each class, its requests whose losses `hold`.
    fn amounts(&self, hold: impl Fn(Losses) -> bool) -> Vec<Amount> {
        let of_class = |amounts: &foldhash::HashMap<Losses, Amount>| {
            let own = amounts.iter().filter(|(losses, _)| hold(**losses));
            own.fold(Amount::default(), |sum, (_, amount)| sum.plus(*amount))
        };
        self.classes.values().map(of_class).collect()
    }

    pub fn caveats(&self, claim: Claim) -> Vec<Caveat> {
        let wholes = self.amounts(|_| true);
        let total = |amounts: &[Amount]| {
            amounts
                .iter()
                .copied()
                .fold(Amount::default(), Amount::plus)
        };
        let whole = total(&wholes);
        let matters = |parts: &[Amount]| {
            let in_a_class = parts.iter().zip(&wholes).any(|(part, class)| {
                class.requests >= MIN_PAIRS as u64
                    && share(part.requests, class.requests) >= LOST_OF_A_CLASS
            });
            let part = total(parts);
            let shares = [
                (part.requests, whole.requests),
                (part.tokens[0], whole.tokens[0]),
                (part.tokens[1], whole.tokens[1]),
            ];
            in_a_class
                || shares
                    .into_iter()
                    .any(|(part, whole)| share(part, whole) >= LOST_OF_THE_WORK)
        };

        let mut caveats = Vec::new();
        let Missing {
            dropped_requests,
            unreadable_requests,
        } = self.missing;
        let all_missing = u64::from(dropped_requests) + u64::from(unreadable_requests);
        for (loss, requests) in [
            (Loss::Dropped, dropped_requests),
            (Loss::Unreadable, unreadable_requests),
        ] {
            if requests > 0 {
                let all = whole.requests + all_missing;
                let lost = Lost {
                    loss,
                    requests: requests.into(),
                    share: share(u64::from(requests), all),
                    classes: BTreeMap::new(),
                };
                caveats.push(caveat(
                    lost,
                    claim,
                    share(all_missing, all) >= LOST_OF_A_CLASS,
                ));
            }
        }

        let present = self
            .classes
            .values()
            .flat_map(|amounts| amounts.keys().copied())
            .fold(Losses::default(), Losses::and);
        // Other caveats say these. A budget's own lines say enough of its excerpt, unless an SLO
        // rests on that.
        let is_said = |loss: &Loss| {
            matches!(loss, Loss::NoStatus | Loss::NoArrival | Loss::UnknownItems)
                || *loss == Loss::Excerpt && claim != Claim::Load
        };
        for loss in present.iter().filter(|loss| !is_said(loss)) {
            let parts = self.amounts(|losses| losses.has(loss));
            let shares = parts
                .iter()
                .zip(&wholes)
                .map(|(part, class)| share(part.requests, class.requests));
            let classes = self
                .classes
                .keys()
                .cloned()
                .zip(shares)
                .filter(|(_, share)| *share > 0.0)
                .collect();
            let requests = total(&parts).requests;
            // Several small losses of one kind of harm add up.
            let is_alike = |other: Loss| {
                other == loss || other.harm() == loss.harm() && loss.harm() != Harm::Scope
            };
            let small: Losses = present
                .iter()
                .filter(|other| {
                    is_alike(*other) && !matters(&self.amounts(|losses| losses.has(*other)))
                })
                .collect();
            let together = matters(&self.amounts(|losses| losses.iter().any(|own| small.has(own))));
            let lost = Lost {
                loss,
                requests,
                share: share(requests, whole.requests),
                classes,
            };
            caveats.push(caveat(lost, claim, matters(&parts) || together));
        }
        caveats
    }
}

fn caveat(lost: Lost, claim: Claim, matters: bool) -> Caveat {
    let loss = lost.loss;
    let detail = CaveatDetail::Lost(Box::new(lost));
    match (claim, loss.harm()) {
        _ if !matters => detail.note(),
        (Claim::Recorded, _) if matches!(loss, Loss::Dropped | Loss::Unreadable) => {
            detail.with(Effect::NoPass)
        }
        (Claim::Nothing | Claim::Recorded, _) | (_, Harm::None) => detail.note(),
        (_, Harm::Scope) | (Claim::Comparison, Harm::Load) => detail.narrowing(),
        (Claim::Load, Harm::Load) | (_, Harm::Work) => detail.with(Effect::NoPass),
    }
}
