//! What keeps two recordings from being compared, and what else than the server could explain a
//! regression in them.

use std::collections::BTreeSet;

use super::finding::Finding;
use super::latencies::Judged;
use super::recording::{Recording, Request};
use super::sides::Sides;
use super::traffic::{Aspect, TrafficChange};
use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::cell::{Cell, Status, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    CACHE_NOTE, FALSE_ALARMS, LEAST_OVERLAP, MIN_OBSERVATIONS, OUTLIER, SHORTEST_REPLIES,
    TOKEN_TOLERANCE, TOLERATED_SHARE, TRAFFIC_CHANGE, UNJUDGED_SHARE, UNSEEN_DRIFT, USUAL_OVERLAP,
};
use crate::analysis::sample::Category;
use crate::analysis::stats::blocks::BlockMean;
use crate::analysis::stats::quantile;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::{Name, classes};
use crate::units::share;

/// A median that is this many tolerances slower is so whatever the load.
const CLEAR_EXCESS: f64 = 1.5;
/// A slower server follows its load more steeply too, but less so than one of this many replicas
/// and one more.
const LEAST_REPLICAS: f64 = 3.0;

/// A candidate is silent once it has missed this many requests, in at least this many seconds.
const MISSED_REQUESTS: f64 = 30.0;
const LEAST_SILENCE_S: f64 = 60.0;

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
    let findings = (unlike_hits(sides).into_iter())
        .chain(unevenly_measured(sides))
        .chain(failures_without_replica(recordings));
    caveats.extend(findings.map(|finding| finding.detail().no_pass()));
    let changed = Vec::from_iter(traffic.changed().cloned());
    if !changed.is_empty() {
        caveats.push(Finding::TrafficChanged(changed).detail().note());
    }
    caveats
}

/// A candidate that had less load is held to what the baseline would do at that load. Where that is
/// too uncertain for a pass, the load is the reason.
pub fn of_lighter_load(traffic: &TrafficChange, cells: &[Cell]) -> Option<Caveat> {
    let detail = Finding::LighterLoad(traffic.lighter_load()?).detail();
    let has_regressed = cells.iter().any(|cell| cell.status == Status::Regressed);
    if cells.iter().any(|cell| cell.suspect) && !has_regressed {
        Some(detail.no_pass())
    } else {
        Some(detail.narrowing())
    }
}

/// Whether the baseline may be several replicas under one name, each with the candidate's load. The
/// reference server is then as large as all of them, and takes the candidate for idle.
pub fn may_be_several_replicas(
    regressed: &[&Cell],
    all: &[Judged],
    traffic: &TrafficChange,
) -> bool {
    let Some(share) = traffic.lighter_load() else {
        return false;
    };
    // Such a loss needs no allowance for load.
    let is_slower_as_measured = |cell: &&Cell| {
        let is_steady =
            cell.quantile == Some(0.5) && matches!(cell.metric, Metric::Tpot | Metric::E2e);
        is_steady && cell.measured_ratio > Some(1.0 + CLEAR_EXCESS * cell.tolerance)
    };
    if regressed.iter().any(is_slower_as_measured) && !traffic.is_heavier() {
        return false;
    }
    // One of n replicas follows its own load about n times as steeply as all follow theirs.
    let least_slope = (1.0 / share - 1.0).max(LEAST_REPLICAS) / 4.0;
    let response = of_largest_class(all, Metric::Tpot).map(|own| own.load_response);
    let is_too_steep = response
        .is_none_or(|own| own.excess_slope > least_slope && own.excess_delay > UNSEEN_DRIFT);
    // A stall is matched on the longest of the others' prompts, which such a baseline overstates.
    is_too_steep || regressed.iter().all(|cell| cell.metric == Metric::Stall)
}

/// Replies that came whole have only an E2E, which then stands in for `metric`.
pub fn of_largest_class(all: &[Judged], metric: Metric) -> Option<&Judged> {
    let largest = |metric| {
        let of_metric = all.iter().filter(|own| own.cells[0].metric == metric);
        of_metric.max_by_key(|own| own.cells[0].requests)
    };
    largest(metric).or(largest(Metric::E2e))
}

/// Without the prompts, fewer hits may be a cold cache, a lost one, or other traffic. They are
/// allowed for, and so a lost cache would pass. Hits that only one side tells of cannot be allowed
/// for at all.
pub fn unlike_hits(sides: &Sides) -> Option<Finding> {
    let recordings = sides.recordings;
    if recordings.baseline.has_prompts && recordings.candidate.has_prompts {
        return None;
    }
    let mut all = BySide::<Hits>::default();
    let mut classes = vec![all; sides.classes.len()];
    for side in Side::BOTH {
        for (request, label) in sides.compared(side).filter(|(own, _)| own.has_counts) {
            all[side].add(request);
            classes[label.class][side].add(request);
        }
    }
    if let Some(shares) = fewer_hits(all) {
        return Some(Finding::FewerHits(None, shares));
    }
    // A class has fewer requests, so chance must be ruled out too.
    let level = FALSE_ALARMS / classes.len() as f64;
    for (class, hits) in sides.classes.iter().zip(classes) {
        let shares = hits.each(|own| own.of_tokens);
        if let Some(fewer) = fewer_hits(hits)
            && fewer.baseline - fewer.candidate > shares.margin(level)
        {
            return Some(Finding::FewerHits(Some(class.clone()), fewer));
        }
    }
    (!recordings.baseline.tells_reuse() && all.candidate.of_tokens.mean() > Some(CACHE_NOTE))
        .then_some(Finding::HitsUnknown)
}

/// The cached tokens, as a share of the prompts' and as a mean of the requests.
#[derive(Clone, Copy, Default)]
struct Hits {
    of_tokens: BlockMean,
    per_request: BlockMean,
}

impl Hits {
    fn add(&mut self, request: &Request) {
        let reused = request.reused_tokens.into();
        (self.of_tokens).add(request.block, reused, request.prompt_tokens.into());
        self.per_request.add(request.block, reused, 1.0);
    }
}

/// The cached shares, if the candidate's is less, and not only because its prompts are longer.
fn fewer_hits(hits: BySide<Hits>) -> Option<BySide<f64>> {
    let shares = BySide {
        baseline: hits.baseline.of_tokens.mean()?,
        candidate: hits.candidate.of_tokens.mean()?,
    };
    let kept = hits.candidate.per_request.mean()? / hits.baseline.per_request.mean()?;
    (shares.baseline - shares.candidate > CACHE_NOTE && kept < 1.0 - TRAFFIC_CHANGE)
        .then_some(shares)
}

/// A gateway may log a failure before it knows the replica. A side that names none at all is simply
/// the one without a name.
pub fn failures_without_replica(recordings: BySide<&Recording>) -> Option<Finding> {
    let names_some = |side: Side| recordings[side].replicas.iter().any(|own| own.is_named);
    let failures = recordings.baseline.failures_without_replica;
    let requests = recordings.each(|own| own.measured.rows.len());
    let matters = share(failures, requests.baseline.min(requests.candidate)) > TOLERATED_SHARE;
    (matters && Side::BOTH.into_iter().all(names_some))
        .then_some(Finding::FailuresWithoutReplica(failures))
}

/// A request is logged when it ends, so a candidate that hangs leaves only a gap in the log.
pub fn of_silence(recordings: BySide<&Recording>) -> Option<Caveat> {
    let candidate = &recordings.candidate.measured.rows;
    let seconds = |from_us: i64, to_us: i64| (to_us - from_us) as f64 / 1e6;
    let (first_us, last_us) = (candidate.first()?.arrival.0, candidate.last()?.arrival.0);
    let silence_s = seconds(last_us, recordings.baseline.measured.rows.last()?.arrival.0);
    let missed = silence_s * candidate.len() as f64 / seconds(first_us, last_us);
    (silence_s > LEAST_SILENCE_S && missed > MISSED_REQUESTS)
        .then(|| Finding::Silent(silence_s).detail().no_pass())
}

/// Sides that had the same clients should give replies of the same length.
pub fn of_reply_lengths(traffic: &TrafficChange) -> impl Iterator<Item = Caveat> {
    let replies = (traffic.changed()).filter(|own| own.figure == Aspect::OutputTokens);
    let shorter = replies.filter(|own| own.candidate < SHORTEST_REPLIES * own.baseline);
    shorter.filter_map(|figure| {
        let tokens = BySide {
            baseline: figure.baseline,
            candidate: figure.candidate,
        };
        Some(
            Finding::ReplyLengths(figure.of.clone()?, tokens)
                .detail()
                .no_pass(),
        )
    })
}

/// For each class and side, the requests that lack their counts and are far over the baseline's tail.
fn slow_without_counts(sides: &Sides, metric: Metric) -> Vec<BySide<BlockMean>> {
    let mut classes = vec![BySide::<BlockMean>::default(); sides.classes.len()];
    let timed = |side| {
        let requests = sides
            .compared(side)
            .filter(|(_, label)| label.category.succeeded);
        requests.filter_map(|(own, label)| Some((own, label.class, own.measured.of(metric)?)))
    };
    if timed(Side::Candidate).all(|(request, ..)| request.has_counts) {
        return classes;
    }
    // An automatic class goes by the counts, so all automatic classes count as their first.
    let is_automatic = |class: &Name| classes::length_in(class).is_some();
    let of_automatic = sides.classes.iter().position(is_automatic);
    let group = |class: usize| {
        (of_automatic.filter(|_| is_automatic(&sides.classes[class]))).unwrap_or(class)
    };
    let mut values = vec![Vec::new(); sides.classes.len()];
    timed(Side::Baseline).for_each(|(_, class, ms)| values[group(class)].push(ms));
    let tails = Vec::from_iter(
        values
            .iter_mut()
            .map(|own| quantile::of_unsorted(own, TAIL)),
    );
    for side in Side::BOTH {
        for (request, class, ms) in timed(side) {
            let is_slow = tails[group(class)].is_some_and(|tail| ms > OUTLIER * tail);
            classes[group(class)][side].add(
                request.block,
                (is_slow && !request.has_counts).into(),
                1.0,
            );
        }
    }
    classes
}

/// A request may be left out of the comparison for the very fault that makes it slow.
pub fn of_slow_ones_left_out(sides: &Sides, judged: &[Judged]) -> Option<Caveat> {
    let steady = judged
        .iter()
        .filter(|own| own.cells[0].metric != Metric::Stall);
    let unmatched = steady.map(|own| (Some(own.cells[0].class.clone()), own.slow_and_unmatched));
    let name = |class: &Name| classes::length_in(class).is_none().then(|| class.clone());
    let uncounted = [Metric::Ttft, Metric::E2e].into_iter().flat_map(|metric| {
        sides
            .classes
            .iter()
            .map(name)
            .zip(slow_without_counts(sides, metric))
    });
    let level = FALSE_ALARMS / judged.len().max(1) as f64;
    let (class, shares) = unmatched.chain(uncounted).find(|(_, shares)| {
        shares.rise() > Some(TOLERATED_SHARE) && shares.has_more(Side::Candidate, level)
    })?;
    let finding = Finding::SlowAndLeftOut(class, shares.candidate.mean()?);
    Some(finding.detail().no_pass())
}

/// A side whose requests lack their counts or their times could hide anything in them.
pub fn unevenly_measured(sides: &Sides) -> Vec<Finding> {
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
        Some(Finding::UnevenlyMeasured(class.clone(), side))
    };
    (sides.classes.iter().zip(&classes).filter_map(of_class)).collect()
}

/// The caveats for the requests that had none like them on the other side.
pub fn of_overlap(judged: &[Judged], traffic: &TrafficChange, all_requests: usize) -> Vec<Caveat> {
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
        // Longer prompts make more load too, but they are then the cause to name.
        let has_other_prompts = (traffic.changed())
            .any(|own| own.figure == Aspect::PromptTokens && own.of.as_ref() == Some(&class));
        let is_for_load = worst.over_the_load > (1.0 - worst.overlap.candidate) / 2.0;
        let finding = if is_for_load && !has_other_prompts {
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
    let mut cells = judged.iter().flat_map(|own| &own.cells);
    let busiest = busiest.filter(|_| cells.all(|cell| cell.status != Status::Regressed));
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
