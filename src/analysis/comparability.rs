//! Whether two sides did the same work under the same conditions. Doing less must not look faster.

use std::collections::{BTreeMap, BTreeSet};

use super::caveat::{Caveat, Effect, Kind};
use super::failures::Failures;
use super::pairing::{Pair, Pairing};
use super::summary::cached_share;
use super::trust::{TOKEN_TOLERANCE, TOLERATED_SHARE};
use crate::trace::{Row, Table};
use crate::units::{change, counted, percent, share};

/// A baseline that fails more than this is no standard to hold a candidate to.
const BASELINE_FAILURES: f64 = 0.10;
/// A difference in the cached share of prompt tokens that is worth a word, and one that spoils a pass.
const CACHE_NOTE: f64 = 0.05;
const CACHE_ADVANTAGE: f64 = 0.10;

#[derive(Default)]
struct Work {
    /// The pairs that succeeded on both sides, and their prompt and output tokens on each.
    served: usize,
    tokens: [[f64; 2]; 2],
    /// Those of them that lack a measurement on one side only.
    lopsided: usize,
    /// Those that showed output on the baseline and none on the candidate, less those that did the opposite.
    newly_blank: isize,
    baseline_failed: usize,
}

impl Work {
    fn of(pairs: &[Pair]) -> Self {
        let mut work = Self::default();
        let measurements =
            |row: &Row| (row.ttft_us.is_some(), row.input_tokens.is_some(), row.output_tokens.is_some());
        for Pair { baseline, candidate } in pairs {
            work.baseline_failed += usize::from(baseline.failed());
            if baseline.succeeded() && candidate.succeeded() {
                work.served += 1;
                work.lopsided += usize::from(measurements(baseline) != measurements(candidate));
                work.newly_blank +=
                    isize::from(candidate.showed_nothing()) - isize::from(baseline.showed_nothing());
                let counts = [
                    baseline.input_tokens.zip(candidate.input_tokens),
                    baseline.output_tokens.zip(candidate.output_tokens),
                ];
                for (sums, (before, after)) in
                    work.tokens.iter_mut().zip(counts.map(Option::unwrap_or_default))
                {
                    *sums = [sums[0] + f64::from(before), sums[1] + f64::from(after)];
                }
            }
        }
        work
    }
}

pub fn of_work(pairing: &Pairing) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    for (class, pairs) in &pairing.classes {
        let Work { served, tokens, lopsided, newly_blank, baseline_failed: failed } = Work::of(pairs);
        for (what, [baseline, candidate]) in ["prompt", "output"].into_iter().zip(tokens) {
            if (candidate - baseline).abs() > TOKEN_TOLERANCE * baseline {
                let message = format!(
                    "the candidate served {} {what} tokens for {class}, so the sides did different work",
                    change(candidate / baseline.max(1.0))
                );
                caveats.push(Kind::TokensDiffer.caveat(Effect::NoPass, message));
            }
        }
        let hides_a_tail = newly_blank > 2 && share(newly_blank, served) > TOLERATED_SHARE;
        if hides_a_tail || lopsided > 1 && share(lopsided, served) > 5.0 * TOLERATED_SHARE {
            caveats.push(Kind::Unmeasured.caveat(
                Effect::NoPass,
                format!(
                    "{} of {class} have a first token or a token count on one side only",
                    counted(lopsided, "request")
                ),
            ));
        }
        if failed > 1 && share(failed, pairs.len()) > BASELINE_FAILURES {
            caveats.push(Kind::BaselineFailing.caveat(
                Effect::NoPass,
                format!(
                    "the baseline itself failed {} of {class} ({})",
                    percent(share(failed, pairs.len())),
                    Failures::of(pairs.iter().map(|pair| pair.baseline))
                ),
            ));
        }
    }
    caveats.extend(cache(pairing));
    caveats.extend(served_models(pairing));
    caveats
}

/// A gateway that falls back to a smaller model answers faster, and says so only in the name in its replies.
fn served_models(pairing: &Pairing) -> Option<Caveat> {
    let asked_alike =
        pairing.classes.values().flatten().filter(|pair| pair.baseline.model == pair.candidate.model);
    let (mut baseline, mut candidate, mut asked) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let (mut left_its_model, mut pairs) = (0, 0);
    for pair in asked_alike {
        let (Some(before), Some(after)) = (&pair.baseline.served_model, &pair.candidate.served_model) else {
            continue;
        };
        pairs += 1;
        if before != after {
            left_its_model += usize::from(Some(before) == pair.baseline.model.as_ref());
        }
        baseline.insert(&**before);
        candidate.insert(&**after);
        asked.extend(pair.baseline.model.as_deref());
    }
    if baseline == candidate {
        return None;
    }
    // An alias that leads to one other model on each side is how many gateways and llama.cpp show an upgrade.
    let falls_back = share(left_its_model, pairs) > TOLERATED_SHARE || candidate.len() > baseline.len();
    let listed = |names: BTreeSet<&str>| names.into_iter().take(8).collect::<Vec<_>>().join(", ");
    let message = format!(
        "the sides answered as different models: the baseline as {} and the candidate as {}, though both were asked for {}",
        listed(baseline),
        listed(candidate),
        listed(asked)
    );
    Some(Kind::ModelDiffers.caveat(if falls_back { Effect::NoPass } else { Effect::Note }, message))
}

fn cache(pairing: &Pairing) -> Option<Caveat> {
    let pairs = || pairing.classes.values().flatten();
    let baseline = cached_share(pairs().map(|pair| pair.baseline), |row| row.cached_tokens)?;
    let candidate = cached_share(pairs().map(|pair| pair.candidate), |row| row.cached_tokens)?;
    if (candidate - baseline).abs() <= CACHE_NOTE {
        return None;
    }
    // A better cache may reach what the trace allows. More than that was left over from an earlier run.
    let possible = cached_share(pairs().map(|pair| pair.candidate), |row| row.expected_cached_tokens)
        .unwrap_or(baseline);
    let effect =
        if candidate > baseline.max(possible) + CACHE_ADVANTAGE { Effect::NoPass } else { Effect::Note };
    let message = format!(
        "{} of prompt tokens were cached on the baseline and {} on the candidate",
        percent(baseline),
        percent(candidate)
    );
    Some(Kind::CacheState.caveat(effect, message))
}

/// One caveat for each thing that the two sides' manifests say differently.
pub fn of_manifests(baselines: &[Table], candidates: &[Table]) -> Vec<Caveat> {
    let (Some(baseline), Some(candidate)) = (facts(baselines), facts(candidates)) else { return Vec::new() };
    let shown = |values: Option<&BTreeSet<String>>| {
        values.map_or("none".into(), |values| values.iter().cloned().collect::<Vec<_>>().join(", "))
    };
    let names: BTreeSet<&String> = baseline.keys().chain(candidate.keys()).collect();
    let differing =
        names.into_iter().filter(|name| baseline.get(*name) != candidate.get(*name)).map(|name| {
            let kind = if name == "cache state" { Kind::CacheState } else { Kind::ManifestDiffers };
            kind.note(format!(
                "{name} differs: {} → {}",
                shown(baseline.get(name)),
                shown(candidate.get(name))
            ))
        });
    let mut caveats: Vec<Caveat> = differing.collect();
    let records: Vec<_> = baselines
        .iter()
        .chain(candidates)
        .filter_map(|run| run.manifest.replay.as_ref())
        .filter(|record| record.cache_state == "kept_salt")
        .collect();
    let distinct: BTreeSet<_> = records.iter().map(|record| (&record.target, &record.salt)).collect();
    if distinct.len() < records.len() {
        caveats
            .push(Kind::CacheState.note(
                "runs on one address share a salt, so the later may have hit the cache of the earlier",
            ));
    }
    caveats
}

fn facts(runs: &[Table]) -> Option<BTreeMap<String, BTreeSet<String>>> {
    let mut facts: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for run in runs {
        let record = run.manifest.replay.as_ref()?;
        let fixed = [
            ("model", record.models.join(", ")),
            ("server", record.server.dialect.clone()),
            ("server version", record.server.version.clone().unwrap_or("unknown".into())),
            ("context", record.server.context_tokens.map_or("unknown".into(), |tokens| tokens.to_string())),
            ("trace checksum", record.trace_checksum.chars().take(12).collect()),
            ("cache state", record.cache_state.clone()),
            ("client host", record.client_host.clone()),
            ("tailgate version", run.manifest.tailgate_version.clone()),
        ];
        let flags = record.flags.iter().map(|(flag, value)| {
            (format!("--{flag}"), if value.is_empty() { "set".into() } else { value.clone() })
        });
        let labels = record.labels.iter().map(|(label, value)| (format!("label {label}"), value.clone()));
        for (name, value) in
            fixed.into_iter().map(|(name, value)| (name.to_string(), value)).chain(flags).chain(labels)
        {
            facts.entry(name).or_default().insert(value);
        }
    }
    Some(facts)
}
