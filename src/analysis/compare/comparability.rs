//! Whether two sides did the same work under the same conditions. Doing less must not look faster.

use std::collections::{BTreeMap, BTreeSet};

use super::pairing::{Pair, Pairing};
use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::failures::Failures;
use crate::analysis::policy::{
    BASELINE_FAILURES, CACHE_ADVANTAGE, CACHE_NOTE, TOKEN_TOLERANCE, TOLERATED_SHARE,
};
use crate::analysis::sample::{Category, Sample};
use crate::analysis::samples::{CachedShare, Measured};
use crate::analysis::verdict::BySide;
use crate::trace::{CacheState, Loss, Name};
use crate::units::share;

#[derive(Default)]
struct Work {
    /// The pairs that succeeded on both sides. The token sums are over these pairs.
    served: usize,
    input_tokens: BySide<f64>,
    output_tokens: BySide<f64>,
    /// The served pairs that lack a measurement on one side only.
    lopsided: usize,
    /// The served pairs that showed output only on the baseline, less those that showed it only on
    /// the candidate.
    newly_blank: isize,
    baseline_failures: Failures,
}

impl Work {
    fn add(
        &mut self,
        Pair {
            baseline,
            candidate,
        }: &Pair,
    ) {
        let measurements = |row: &Sample| {
            (
                row.ttft_us.is_some(),
                row.input_tokens.is_some(),
                row.output_tokens.is_some(),
            )
        };
        self.baseline_failures.add(baseline, 1);
        if !baseline.succeeded || !candidate.succeeded {
            return;
        }
        self.served += 1;
        self.lopsided += usize::from(measurements(baseline) != measurements(candidate));
        self.newly_blank +=
            isize::from(candidate.showed_nothing) - isize::from(baseline.showed_nothing);
        if let (Some(before), Some(after)) = (baseline.input_tokens, candidate.input_tokens) {
            self.input_tokens.baseline += f64::from(before);
            self.input_tokens.candidate += f64::from(after);
        }
        if let (Some(before), Some(after)) = (baseline.output_tokens, candidate.output_tokens) {
            self.output_tokens.baseline += f64::from(before);
            self.output_tokens.candidate += f64::from(after);
        }
    }

    fn caveats(self, class: &Name, pairs: usize) -> Vec<Caveat> {
        let mut details = Vec::new();
        let tokens = [
            ("prompt", self.input_tokens),
            ("output", self.output_tokens),
        ];
        for (
            what,
            BySide {
                baseline,
                candidate,
            },
        ) in tokens
        {
            if (candidate - baseline).abs() > TOKEN_TOLERANCE * baseline {
                details.push(CaveatDetail::TokensDiffer {
                    class: class.clone(),
                    what,
                    ratio: candidate / baseline.max(1.0),
                });
            }
        }
        let hides_a_tail =
            self.newly_blank > 2 && share(self.newly_blank, self.served) > TOLERATED_SHARE;
        if hides_a_tail
            || self.lopsided > 1 && share(self.lopsided, self.served) > 5.0 * TOLERATED_SHARE
        {
            details.push(CaveatDetail::MeasuredOnOneSide {
                class: class.clone(),
                requests: self.lopsided,
            });
        }
        let failures = self.baseline_failures;
        let share = share(failures.total(), pairs);
        if failures.total() > 1 && share > BASELINE_FAILURES {
            details.push(CaveatDetail::BaselineFailing {
                class: class.clone(),
                share,
                failures,
            });
        }
        details.into_iter().map(CaveatDetail::no_pass).collect()
    }
}

pub fn of_work(pairing: &Pairing) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    let mut caches = Caches::default();
    let mut models = Models::default();
    for (class, pairs) in &pairing.classes {
        let mut work = Work::default();
        pairs.iter().for_each(|pair| {
            work.add(&pair);
            caches.add(&pair);
            models.add(&pair);
        });
        caveats.extend(work.caveats(class, pairs.len()));
    }
    caveats.extend(caches.caveat());
    caveats.extend(models.caveat());
    caveats
}

/// A gateway that falls back to a smaller model answers faster, and says so only in the name in its
/// replies.
#[derive(Default)]
struct Models<'a> {
    baseline: BTreeSet<&'a Name>,
    candidate: BTreeSet<&'a Name>,
    asked: BTreeSet<&'a Name>,
    pairs: usize,
    /// The pairs in which only the candidate answered as another model than was asked for.
    left_its_model: usize,
}

impl<'a> Models<'a> {
    fn add(&mut self, pair: &Pair<'a>) {
        let [baseline, candidate] = [pair.baseline.category, pair.candidate.category];
        let (Some(before), Some(after)) = (&baseline.served_model, &candidate.served_model) else {
            return;
        };
        if baseline.model == candidate.model {
            self.pairs += 1;
            self.left_its_model +=
                usize::from(before != after && Some(before) == baseline.model.as_ref());
            self.baseline.insert(before);
            self.candidate.insert(after);
            self.asked.extend(&baseline.model);
        }
    }

    fn caveat(self) -> Option<Caveat> {
        // An alias that leads to one other model on each side is how many gateways and llama.cpp
        // show an upgrade.
        let falls_back = share(self.left_its_model, self.pairs) > TOLERATED_SHARE
            || self.candidate.len() > self.baseline.len();
        let effect = if falls_back {
            Effect::NoPass
        } else {
            Effect::Note
        };
        let [baseline, candidate, asked] = [self.baseline, self.candidate, self.asked]
            .map(|names| Vec::from_iter(names.into_iter().cloned()));
        (baseline != candidate).then(|| {
            CaveatDetail::ModelsDiffer {
                baseline,
                candidate,
                asked,
            }
            .with(effect)
        })
    }
}

#[derive(Default)]
pub struct Caches {
    pub baseline: CachedShare,
    pub candidate: CachedShare,
    possible: CachedShare,
}

impl Caches {
    pub fn add(
        &mut self,
        Pair {
            baseline,
            candidate,
        }: &Pair,
    ) {
        self.baseline.add(baseline, baseline.cached_tokens);
        self.candidate.add(candidate, candidate.cached_tokens);
        self.possible
            .add(candidate, candidate.expected_cached_tokens);
    }

    fn caveat(self) -> Option<Caveat> {
        let baseline = self.baseline.share()?;
        let candidate = self.candidate.share()?;
        // A better cache may reach what the trace allows. More than that was left over from an
        // earlier run.
        let possible = self.possible.share().unwrap_or(baseline);
        let effect = if candidate > baseline.max(possible) + CACHE_ADVANTAGE {
            Effect::NoPass
        } else {
            Effect::Note
        };
        ((candidate - baseline).abs() > CACHE_NOTE).then(|| {
            CaveatDetail::CacheDiffers {
                baseline,
                candidate,
            }
            .with(effect)
        })
    }
}

fn was_filled_in(row: &Category) -> bool {
    row.losses.change_the_load()
}

/// What a release changed in how requests are sent or timed must never pass for the candidate's
/// doing.
pub fn of_releases(baselines: &[Measured], candidates: &[Measured]) -> Option<Caveat> {
    let runs = || {
        baselines
            .iter()
            .chain(candidates)
            .filter(|run| run.is_run())
    };
    let oldest = runs().min_by_key(|run| run.replay_version())?;
    let is_newer = |run: &Measured| run.replay_version() != oldest.replay_version();
    // A run that lacks what shows in another, though each row of this release would have a sign of
    // it.
    let lacking = |shows: fn(&Category) -> bool, sign: fn(&Category) -> bool| {
        runs().find(|run| share(run.rows.count(shows), run.rows.len()) > TOLERATED_SHARE)?;
        runs().find(|run| !run.rows.any(sign))
    };
    let older = if runs().any(is_newer) {
        oldest
    } else {
        lacking(was_filled_in, was_filled_in)
            .or_else(|| lacking(|row| row.has_options, |row| row.has_options))
            .or_else(|| {
                lacking(
                    |row| row.probe.is_some(),
                    |row| row.probe_loop_percent.is_some(),
                )
            })?
    };
    Some(
        CaveatDetail::OlderRelease {
            origin: older.origin.clone(),
        }
        .no_verdict(),
    )
}

/// One caveat for each thing that the two sides' manifests say differently.
pub fn of_manifests(baselines: &[Measured], candidates: &[Measured]) -> Vec<Caveat> {
    let (Some(baseline), Some(candidate)) = (facts(baselines), facts(candidates)) else {
        return Vec::new();
    };
    let listed =
        |values: Option<&BTreeSet<String>>| values.into_iter().flatten().cloned().collect();
    let names: BTreeSet<&String> = baseline.keys().chain(candidate.keys()).collect();
    let differing = names
        .into_iter()
        .filter(|name| baseline.get(*name) != candidate.get(*name))
        .map(|name| {
            CaveatDetail::ManifestDiffers {
                name: name.clone(),
                baseline: listed(baseline.get(name)),
                candidate: listed(candidate.get(name)),
            }
            .note()
        });
    let mut caveats: Vec<Caveat> = differing.collect();
    let (baseline, candidate) = (cache_states(baselines), cache_states(candidates));
    if baseline != candidate {
        caveats.push(
            CaveatDetail::CacheStateDiffers {
                baseline,
                candidate,
            }
            .note(),
        );
    }
    let records: Vec<_> = baselines
        .iter()
        .chain(candidates)
        .filter_map(|run| run.manifest.replay.as_ref())
        .filter(|record| record.cache_state == CacheState::KeptSalt)
        .collect();
    let distinct: BTreeSet<_> = records
        .iter()
        .map(|record| (&record.target, &record.salt))
        .collect();
    if distinct.len() < records.len() {
        caveats.push(CaveatDetail::SharedSalt.note());
    }
    caveats
}

fn cache_states(runs: &[Measured]) -> BTreeSet<CacheState> {
    runs.iter()
        .filter_map(|run| Some(run.manifest.replay.as_ref()?.cache_state))
        .collect()
}

fn facts(runs: &[Measured]) -> Option<BTreeMap<String, BTreeSet<String>>> {
    let mut facts: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for run in runs {
        let record = run.manifest.replay.as_ref()?;
        // A slice is another file than its trace, and has the same requests.
        let is_excerpt = run.rows.any(|row| row.losses.has(Loss::Excerpt));
        let digits = if is_excerpt { 0 } else { 12 };
        let trace_checksum = record.trace_checksum.chars().take(digits).collect();
        let fixed = [
            ("model", record.models.join(", ")),
            ("server", record.server.dialect.clone()),
            (
                "server version",
                record.server.version.clone().unwrap_or("unknown".into()),
            ),
            (
                "context",
                record
                    .server
                    .context_tokens
                    .map_or("unknown".into(), |tokens| tokens.to_string()),
            ),
            ("trace checksum", trace_checksum),
            ("client host", record.client_host.clone()),
            ("tailgate version", run.manifest.tailgate_version.clone()),
        ];
        let flags = record.flags.iter().map(|(flag, value)| {
            (
                format!("--{flag}"),
                if value.is_empty() {
                    "set".into()
                } else {
                    value.clone()
                },
            )
        });
        let labels = record
            .labels
            .iter()
            .map(|(label, value)| (format!("label {label}"), value.clone()));
        for (name, value) in fixed
            .into_iter()
            .map(|(name, value)| (name.to_string(), value))
            .chain(flags)
            .chain(labels)
        {
            facts.entry(name).or_default().insert(value);
        }
    }
    Some(facts)
}

/// A filter may leave the same rows of two runs, though their servers were under different loads.
pub fn of_loads(baselines: &[Measured], candidates: &[Measured]) -> Option<Caveat> {
    let planned = |run: &Measured| {
        run.manifest
            .replay
            .as_ref()
            .map(|record| record.planned)
            .filter(|planned| *planned > 0)
    };
    let [baseline, candidate] = [planned(&baselines[0])?, planned(&candidates[0])?];
    let is_filtered =
        baselines[0].rows.len() as u64 != baseline || candidates[0].rows.len() as u64 != candidate;
    let differ = share(baseline.abs_diff(candidate), baseline) > TOLERATED_SHARE;
    (is_filtered && differ).then(|| {
        CaveatDetail::OtherLoad {
            baseline,
            candidate,
        }
        .no_verdict()
    })
}
