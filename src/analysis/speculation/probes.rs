//! What the probes with natural prompts say about each class.

use std::collections::BTreeMap;

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::policy::MORE_LOOPS;
use crate::analysis::samples::Measured;
use crate::analysis::verdict::BySide;
use crate::trace::Name;
use crate::trace::speculation::{AcceptanceProbe, in_production};

/// The probe of each class's model, averaged over a side's runs.
pub type Probes = BTreeMap<Name, AcceptanceProbe>;

pub fn probes_of(runs: &[Measured]) -> Probes {
    let mut all: BTreeMap<Name, Vec<AcceptanceProbe>> = BTreeMap::new();
    for (category, _) in runs.iter().flat_map(|run| run.rows.categories()) {
        if let Some(probe) = category.probe {
            all.entry(category.class.clone()).or_default().push(probe);
        }
    }
    let mean = |probes: Vec<AcceptanceProbe>| {
        let of = |count: fn(&AcceptanceProbe) -> u32| {
            let sum: u64 = probes.iter().map(|probe| u64::from(count(probe))).sum();
            (sum / probes.len() as u64) as u32
        };
        AcceptanceProbe {
            tokens: of(|probe| probe.tokens),
            steps: of(|probe| probe.steps),
            made_up_steps: of(|probe| probe.made_up_steps),
            step_us: of(|probe| probe.step_us),
            is_certain: probes.iter().any(|probe| probe.is_certain),
            remembers: probes.iter().any(|probe| probe.remembers),
        }
    };
    all.into_iter()
        .map(|(class, probes)| (class, mean(probes)))
        .collect()
}

/// A candidate that repeats itself accepts all of its drafts, and must not win by that.
pub fn looping(runs: BySide<&[Measured]>, probes: &Probes) -> Option<Caveat> {
    let percent_in = |runs: &[Measured], class: &Name| {
        let categories = runs.iter().flat_map(|run| run.rows.categories());
        let of_class = categories.filter(|(category, _)| category.class == *class);
        of_class
            .filter_map(|(category, _)| category.probe_loop_percent)
            .max()
            .unwrap_or(0)
    };
    let mut gaining = probes.iter().filter(|(_, probe)| probe.shows_a_gain());
    gaining.find_map(|(class, _)| {
        let percent = percent_in(runs.candidate, class);
        let loops_more = percent >= percent_in(runs.baseline, class) + MORE_LOOPS;
        loops_more.then(|| CaveatDetail::Loops { percent }.no_pass())
    })
}

/// A server that drafts from its earlier replies does better on prompts that it has seen, so a
/// difference between the probes may be no difference between the servers.
pub fn remembering(probes: &BySide<Probes>) -> Option<Caveat> {
    let is_in_doubt = |(class, own): (&Name, &AcceptanceProbe)| match probes.baseline.get(class) {
        Some(baseline) => (own.remembers || baseline.remembers) && own.differs_from(*baseline),
        None => own.remembers,
    };
    let mut gaining = probes
        .candidate
        .iter()
        .filter(|(_, probe)| probe.shows_a_gain());
    gaining
        .any(is_in_doubt)
        .then(|| CaveatDetail::RemembersReplies.no_verdict())
}

/// The tokens a step that a request's real text would get from a server with the probe `own`. The
/// baseline stands for production, where the request got `recorded`.
pub fn tokens_per_step(
    recorded: Option<f64>,
    own: AcceptanceProbe,
    baseline: Option<AcceptanceProbe>,
) -> f64 {
    let natural = own.tokens_per_step();
    let Some(baseline) = baseline.filter(|probe| probe.shows_a_gain()) else {
        return natural;
    };
    let before = baseline.tokens_per_step();
    let production = in_production(recorded, before);
    if !own.differs_from(baseline) {
        return production;
    }
    // A step gives one token in any case, so only the accepted drafts change.
    let by_accepted = 1.0 + (production - 1.0) * (natural - 1.0) / (before - 1.0);
    if natural < before {
        by_accepted
    } else {
        by_accepted.min(production * natural / before)
    }
}
