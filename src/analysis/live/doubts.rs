//! What keeps two recordings from being compared, and what else than the server could explain a
//! regression in them.

use std::collections::BTreeSet;

use super::finding::Finding;
use super::latencies::Judged;
use super::recording::Recording;
use super::sides::Sides;
use super::traffic::{Aspect, TrafficChange};
use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::cell::Cell;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    CACHE_NOTE, LEAST_OVERLAP, MIN_OBSERVATIONS, TOKEN_TOLERANCE, TRAFFIC_CHANGE, UNJUDGED_SHARE,
    USUAL_OVERLAP,
};
use crate::analysis::sample::Category;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::Name;
use crate::units::share;

/// What is known before any request is compared.
pub fn of_sources(sides: &Sides, traffic: &TrafficChange, is_split_by_model: bool) -> Vec<Caveat> {
    let recordings = sides.recordings;
    let mut caveats = Vec::new();
    let shares = recordings.each(|recording| recording.sample_share);
    if (shares.candidate / shares.baseline - 1.0).abs() > TOKEN_TOLERANCE {
        caveats.push(Finding::SampleShares(shares).detail().no_verdict());
    }
    if recordings.baseline.has_bodies != recordings.candidate.has_bodies {
        caveats.push(Finding::OptionsUnknown.detail().narrowing());
    }
    let models = recordings.each(|recording| {
        let categories = recording.measured.rows.categories();
        BTreeSet::from_iter(categories.filter_map(|(category, _)| category.model.clone()))
    });
    let both_name_some = !models.baseline.is_empty() && !models.candidate.is_empty();
    if both_name_some && models.baseline.is_disjoint(&models.candidate) {
        let finding = Finding::Models(models.each(|names| names.iter().cloned().collect()));
        let effect = if is_split_by_model {
            Effect::Note
        } else {
            Effect::NoVerdict
        };
        caveats.push(finding.detail().with(effect));
    }
    caveats.extend(fewer_hits(recordings));
    caveats.extend(unevenly_measured(sides));
    let changed = Vec::from_iter(traffic.changed().cloned());
    for figure in &changed {
        if figure.figure == Aspect::ReplicaLoad && figure.candidate < figure.baseline {
            let finding = Finding::LighterLoad(figure.candidate / figure.baseline);
            caveats.push(finding.detail().narrowing());
        }
    }
    if !changed.is_empty() {
        caveats.push(Finding::TrafficChanged(changed).detail().note());
    }
    caveats
}

/// Without the prompts, fewer hits may be a cold cache, a lost one, or other traffic. They are
/// allowed for, and so a lost cache would pass.
fn fewer_hits(recordings: BySide<&Recording>) -> Option<Caveat> {
    if recordings.baseline.has_prompts && recordings.candidate.has_prompts {
        return None;
    }
    let baseline = recordings.baseline.measured.cached_share()?;
    // Some servers give no count where nothing was cached.
    let candidate = recordings.candidate.measured.cached_share().unwrap_or(0.0);
    let tokens_a_request = recordings.each(|recording| {
        let requests = recording.requests().filter(|own| own.category.is_some());
        let reused: f64 = requests.map(|own| f64::from(own.reused_tokens)).sum();
        reused / recording.measured.rows.len() as f64
    });
    let has_fewer = baseline - candidate > CACHE_NOTE
        && tokens_a_request.candidate < (1.0 - TRAFFIC_CHANGE) * tokens_a_request.baseline;
    let shares = BySide {
        baseline,
        candidate,
    };
    has_fewer.then(|| Finding::FewerHits(shares).detail().no_pass())
}

/// A side whose requests lack their counts or their times could hide anything in them.
fn unevenly_measured(sides: &Sides) -> Vec<Caveat> {
    // For each class: the requests that succeeded, and those of them that can be compared.
    let mut classes = vec![BySide::<[usize; 2]>::default(); sides.classes.len()];
    for side in Side::BOTH {
        for (request, label) in sides.compared(side) {
            let Category {
                succeeded,
                has_e2e,
                has_ttft,
                ..
            } = *label.category;
            let [served, usable] = &mut classes[label.class][side];
            *served += usize::from(succeeded);
            *usable += usize::from(succeeded && (has_e2e || has_ttft) && request.has_counts);
        }
    }
    let of_class = |(class, counts): (&Name, &BySide<[usize; 2]>)| {
        let lacks_many = |side: &Side| {
            let [served, usable] = counts[*side];
            served >= MIN_OBSERVATIONS && share(usable, served) < 1.0 - UNJUDGED_SHARE
        };
        let side = Side::BOTH.into_iter().find(lacks_many)?;
        Some(
            Finding::UnevenlyMeasured(class.clone(), side)
                .detail()
                .no_pass(),
        )
    };
    (sides.classes.iter().zip(&classes).filter_map(of_class)).collect()
}

/// The caveats for the requests that had none like them on the other side.
pub fn of_overlap(judged: &[Judged], all_requests: usize) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    let mut unjudged = Vec::new();
    let mut unjudged_requests = 0;
    for of_class in judged.chunk_by(|a, b| a.cells[0].class == b.cells[0].class) {
        let bounded = of_class.iter().filter(|own| {
            own.cells[0].metric != Metric::Stall && own.cells[0].requests >= MIN_OBSERVATIONS
        });
        let least = |side: Side| {
            (bounded.clone()).min_by(|a, b| a.overlap[side].total_cmp(&b.overlap[side]))
        };
        let Some((worst, least_tried)) = least(Side::Candidate).zip(least(Side::Baseline)) else {
            continue;
        };
        let class = worst.cells[0].class.clone();
        let finding = if worst.over_the_load > (1.0 - worst.overlap.candidate) / 2.0 {
            Finding::OverTheLoad(class.clone(), worst.over_the_load)
        } else {
            Finding::FewAlike(class.clone(), worst.overlap.candidate)
        };
        if worst.overlap.candidate < LEAST_OVERLAP {
            unjudged_requests += worst.cells[0].requests;
            unjudged.push(finding.detail());
        } else if worst.overlap.candidate < USUAL_OVERLAP {
            caveats.push(finding.detail().narrowing());
        } else if least_tried.overlap.baseline < LEAST_OVERLAP {
            let finding = Finding::FewTried(class, least_tried.overlap.baseline);
            caveats.push(finding.detail().narrowing());
        }
    }
    let blocks_a_pass = share(unjudged_requests, all_requests) > UNJUDGED_SHARE;
    for detail in unjudged {
        caveats.push(if blocks_a_pass {
            detail.no_pass()
        } else {
            detail.narrowing()
        });
    }
    let left_out = judged.iter().filter_map(|own| own.busiest_left_out);
    let busiest = left_out.reduce(f64::max).map(Finding::BusiestLeftOut);
    caveats.extend(busiest.map(|finding| finding.detail().narrowing()));
    caveats
}

/// A class that the candidate hardly got has too few requests on its side to weigh much there. But
/// it may be much of the traffic that a pass lets through.
pub fn of_missing_classes(sides: &Sides, cells: &[Cell]) -> Option<Caveat> {
    let is_small = |class: usize| {
        let is_own = |cell: &&Cell| cell.class == sides.classes[class];
        cells
            .iter()
            .filter(is_own)
            .all(|cell| cell.requests < MIN_OBSERVATIONS)
    };
    let are_small = Vec::from_iter((0..sides.classes.len()).map(is_small));
    let unjudged = |side: Side| {
        let own = sides
            .compared(side)
            .filter(|(_, label)| are_small[label.class]);
        share(own.count(), sides.recordings[side].measured.rows.len())
    };
    let side = Side::BOTH
        .into_iter()
        .find(|side| unjudged(*side) > UNJUDGED_SHARE)?;
    Some(
        Finding::MissingClasses(side, unjudged(side))
            .detail()
            .no_pass(),
    )
}
