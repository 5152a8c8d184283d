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
    /// That a server or a fleet sustains the traffic. It needs all of the load too.
    Load,
}

#[derive(Clone, Copy, Debug, Default)]
struct Amount {
    requests: u64,
    input_tokens: u64,
    output_tokens: u64,
}

impl Amount {
    fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            input_tokens: self.input_tokens + other.input_tokens,
            output_tokens: self.output_tokens + other.output_tokens,
        }
    }

    fn total(amounts: &[Self]) -> Self {
        amounts.iter().copied().fold(Self::default(), Self::plus)
    }

    fn of_request(input_tokens: Option<u32>, output_tokens: Option<u32>) -> Self {
        Self {
            requests: 1,
            input_tokens: input_tokens.unwrap_or(0).into(),
            output_tokens: output_tokens.unwrap_or(0).into(),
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
                Amount::of_request(
                    row.asked_input(),
                    row.planned_output_tokens.or(row.output_tokens),
                ),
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
        self.add(
            &row.class,
            losses,
            Amount::of_request(row.asked_input(), row.asked_output()),
        );
    }

    fn add(&mut self, class: &Name, losses: Losses, request: Amount) {
        let amount = self
            .classes
            .entry(class.clone())
            .or_default()
            .entry(losses)
            .or_default();
        *amount = amount.plus(request);
    }

    /// For each class, its requests whose losses `hold`.
    fn amounts(&self, hold: impl Fn(Losses) -> bool) -> Vec<Amount> {
        let of_class = |amounts: &foldhash::HashMap<Losses, Amount>| {
            let holding = amounts.iter().filter(|(losses, _)| hold(**losses));
            holding.fold(Amount::default(), |sum, (_, amount)| sum.plus(*amount))
        };
        self.classes.values().map(of_class).collect()
    }

    /// The caveats for requests that have no row, beside the `rows` that the table has.
    fn of_missing_rows(&self, rows: u64, claim: Claim) -> Vec<Caveat> {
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
                let all = rows + all_missing;
                let lost = Lost {
                    loss,
                    requests: requests.into(),
                    share: share(u64::from(requests), all),
                    classes: BTreeMap::new(),
                };
                caveats.push(if share(all_missing, all) >= LOST_OF_A_CLASS {
                    of_large_loss(lost, claim)
                } else {
                    CaveatDetail::Lost(Box::new(lost)).note()
                });
            }
        }

        caveats
    }

    pub fn caveats(&self, claim: Claim) -> Vec<Caveat> {
        let wholes = self.amounts(|_| true);
        let whole = Amount::total(&wholes);
        let matters = |parts: &[Amount]| {
            let in_a_class = parts.iter().zip(&wholes).any(|(part, class)| {
                class.requests >= MIN_PAIRS as u64
                    && share(part.requests, class.requests) >= LOST_OF_A_CLASS
            });
            let part = Amount::total(parts);
            in_a_class
                || share(part.requests, whole.requests) >= LOST_OF_THE_WORK
                || share(part.input_tokens, whole.input_tokens) >= LOST_OF_THE_WORK
                || share(part.output_tokens, whole.output_tokens) >= LOST_OF_THE_WORK
        };
        let mut caveats = self.of_missing_rows(whole.requests, claim);
        let present = self
            .classes
            .values()
            .flat_map(|amounts| amounts.keys().copied())
            .fold(Losses::default(), Losses::and);
        // These losses have caveats elsewhere. The report of a budget already describes its
        // excerpt, which needs a caveat only if an SLO rests on it.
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
            let requests = Amount::total(&parts).requests;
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
            let together =
                matters(&self.amounts(|losses| losses.iter().any(|other| small.has(other))));
            let lost = Lost {
                loss,
                requests,
                share: share(requests, whole.requests),
                classes,
            };
            caveats.push(if matters(&parts) || together {
                of_large_loss(lost, claim)
            } else {
                CaveatDetail::Lost(Box::new(lost)).note()
            });
        }
        caveats
    }
}

fn of_large_loss(lost: Lost, claim: Claim) -> Caveat {
    let loss = lost.loss;
    let detail = CaveatDetail::Lost(Box::new(lost));
    match (claim, loss.harm()) {
        (Claim::Recorded, _) if matches!(loss, Loss::Dropped | Loss::Unreadable) => {
            detail.with(Effect::NoPass)
        }
        (Claim::Recorded, _) if loss == Loss::PassedOver => detail.narrowing(),
        (Claim::Nothing | Claim::Recorded, _) | (_, Harm::None) => detail.note(),
        (_, Harm::Scope) | (Claim::Comparison, Harm::Load) => detail.narrowing(),
        (Claim::Load, Harm::Load) | (_, Harm::Work) => detail.with(Effect::NoPass),
    }
}
