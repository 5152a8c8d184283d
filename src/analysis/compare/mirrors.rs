//! What differs for the runs of two mirrors, which got real requests at the same moments.

use statrs::statistics::Statistics;

use super::pairing::Pairs;
use super::parts::{self, Part};
use crate::analysis::caveat::{Caveat, CaveatKind, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::live::finding::{Finding, needing_more_traffic};
use crate::analysis::policy::{MIN_PAIRS, REPLY_LENGTH_ERRORS, SHORTEST_REPLIES, TOKEN_TOLERANCE};
use crate::analysis::samples::{Measured, TokensPerStep};
use crate::analysis::verdict::{BySide, Side};
use crate::trace::speculation::LEAST_GAIN;
use crate::trace::{Name, Reason};

/// Real replies end where their server ends them, so a change in length is a finding of its own.
fn reply_lengths(parts: &[Part]) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    for (class, pairs) in parts::pairings(parts).flat_map(|pairing| &pairing.classes) {
        let whole =
            (pairs.iter()).filter(|pair| pair.baseline.succeeded && pair.candidate.succeeded);
        let lengths = whole.filter_map(|pair| {
            Some([pair.baseline.output_tokens?, pair.candidate.output_tokens?].map(f64::from))
        });
        let [baseline, candidate] = [0, 1].map(|side| lengths.clone().map(|own| own[side]).mean());
        let count = lengths.clone().count();
        let error = lengths.map(|own| own[1] - own[0]).std_dev() / (count as f64).sqrt();
        let least = (TOKEN_TOLERANCE * baseline).max(REPLY_LENGTH_ERRORS * error);
        if count >= MIN_PAIRS && (candidate - baseline).abs() > least {
            let tokens = BySide {
                baseline,
                candidate,
            };
            let detail = Finding::ReplyLengths(class.clone(), tokens).detail();
            // A server that does far less must not look as fast for it.
            caveats.push(if candidate < SHORTEST_REPLIES * baseline {
                detail.no_pass()
            } else {
                detail.narrowing()
            });
        }
    }
    caveats
}

/// Drafts need not make a server faster, but a candidate that has lost them is told of either way.
fn lost_acceptance(parts: &[Part]) -> Vec<Caveat> {
    let of_class = |(class, pairs): (&Name, &Pairs)| {
        let mut sides = BySide::<TokensPerStep>::default();
        for pair in pairs.iter().filter(|pair| pair.baseline.has_counted_steps) {
            Side::BOTH
                .into_iter()
                .for_each(|side| sides[side].add(pair.of(side)));
        }
        let tokens = BySide {
            baseline: sides.baseline.mean()?,
            candidate: sides.candidate.mean()?,
        };
        let has_lost = pairs.len() >= MIN_PAIRS && tokens.baseline > LEAST_GAIN * tokens.candidate;
        has_lost.then(|| {
            Finding::LostAcceptance(class.clone(), tokens)
                .detail()
                .narrowing()
        })
    };
    let classes = parts::pairings(parts).flat_map(|pairing| &pairing.classes);
    classes.filter_map(of_class).collect()
}

/// Turns the caveats that a pair of replays would have into those of two mirrors.
pub fn adapt(caveats: &mut Vec<Caveat>, parts: &[Part], baselines: &[Measured]) {
    caveats.retain(|caveat| {
        !matches!(
            caveat.detail,
            CaveatDetail::TokensDiffer { what: "output", .. }
        )
    });
    caveats.extend(reply_lengths(parts));
    caveats.extend(lost_acceptance(parts));
    // A candidate so slow that it was spared some requests can still be shown to be slower.
    let baseline_had_all =
        (baselines.iter()).all(|run| !run.rows.any(|row| row.reason == Some(Reason::InFlightCap)));
    for caveat in caveats {
        if baseline_had_all
            && (caveat.kind(), caveat.effect) == (CaveatKind::Skipped, Effect::NoVerdict)
        {
            caveat.effect = Effect::NoPass;
        }
    }
}

/// More of a mirror's traffic settles what more repeats would in a check.
pub fn with_remedy(caveat: Caveat) -> Caveat {
    match caveat.kind() {
        CaveatKind::TooFewSamples | CaveatKind::Unconfirmed | CaveatKind::OnePair => {
            needing_more_traffic(caveat)
        }
        _ => caveat,
    }
}
