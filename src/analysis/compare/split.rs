//! Searches the requests' own properties for the one that best sets the slower requests apart.
//!
//! Each property is tested by a rank-sum test, with a Bonferroni correction for all that were
//! tried. Of those that pass, the one that explains the most variance is named.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, Normal};

use super::pairing::{Pair, Pairs};
use super::parts::{self, Part};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{FALSE_ALARMS, REAL_SHIFT, SET_APART, SLOW_KIND};
use crate::analysis::sample::Sample;
use crate::analysis::stats::interval::ratio;
use crate::analysis::stats::quantile;
use crate::trace::Name;
use crate::trace::property::Property;
use crate::units::share;

/// Some length always fits a little better by chance, and so may a class.
const NEARLY_AS_GOOD: f64 = 0.9;

/// One request, over all of its runs.
pub struct Case<'a> {
    /// The request as the baseline first served it.
    pub request: Sample<'a>,
    /// The means of the logarithm of the candidate's value over the baseline's, and of their
    /// difference. For the error rate both are the difference.
    pub change: f64,
    pub added: f64,
}

/// What a group of requests lost, by their median.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct GroupLoss {
    pub requests: usize,
    pub ratio: f64,
    /// In the unit of the metric.
    pub added_ms: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Split {
    #[serde(skip)]
    pub property: Property,
    /// False if the slower requests are those that lack the property.
    #[serde(skip)]
    pub has_it: bool,
    /// A property that says more, and that the same requests have.
    #[serde(skip)]
    pub in_detail: Property,
    pub inside: GroupLoss,
    pub outside: GroupLoss,
    /// The share of the other requests that lost half as much or more.
    pub others_hurt: f64,
    pub share_of_class: f64,
    pub share_of_traffic: f64,
    #[serde(skip)]
    explained: f64,
}

/// One pair's `change` and `added`, as in a `Case`.
pub fn change_in(pair: &Pair, metric: Metric) -> Option<(f64, f64)> {
    let (before, after) = (
        metric.value(&pair.baseline)?,
        metric.value(&pair.candidate)?,
    );
    if metric == Metric::ErrorRate {
        return Some((after - before, after - before));
    }
    Some((ratio(before, after).ln(), after - before))
}

/// The requests of one class, or of all, that have a value on both sides.
pub fn cases<'a>(parts: &[Part<'a>], metric: Metric, class: Option<&Name>) -> Vec<Case<'a>> {
    let mut indexes: HashMap<(u64, u32), usize> = HashMap::default();
    let mut cases: Vec<(Case, f64)> = Vec::new();
    let classes = parts::pairings(parts).flat_map(|pairing| &pairing.classes);
    let wanted = classes.filter(|(name, _)| class.is_none_or(|class| class == *name));
    for pair in wanted.flat_map(|(_, pairs)| pairs.iter()) {
        let Some((change, added)) = change_in(&pair, metric) else {
            continue;
        };
        let index = *indexes.entry(pair.baseline.key()).or_insert(cases.len());
        if let Some((case, runs)) = cases.get_mut(index) {
            *runs += 1.0;
            case.change += (change - case.change) / *runs;
            case.added += (added - case.added) / *runs;
        } else {
            let request = pair.baseline;
            cases.push((
                Case {
                    request,
                    change,
                    added,
                },
                1.0,
            ));
        }
    }
    cases.into_iter().map(|(case, _)| case).collect()
}

/// The sums over some of the cases.
#[derive(Clone, Copy, Default)]
struct Sums {
    cases: f64,
    changes: f64,
    ranks: f64,
}

impl Sums {
    fn add(&mut self, case: &Case, rank: f64) {
        self.cases += 1.0;
        self.changes += case.change;
        self.ranks += rank;
    }

    /// The sum of squares between these cases and the rest of `all`.
    fn explained(self, all: Self) -> f64 {
        let excess = self.changes - all.changes * self.cases / all.cases;
        excess * excess * all.cases / (self.cases * (all.cases - self.cases))
    }
}

impl GroupLoss {
    /// Takes each request's `change` and `added`.
    pub fn of(losses: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let (mut changes, mut added): (Vec<f64>, Vec<f64>) = losses.unzip();
        Some(Self {
            requests: changes.len(),
            ratio: quantile::of_unsorted(&mut changes, 0.5)?.exp(),
            added_ms: quantile::of_unsorted(&mut added, 0.5)?,
        })
    }
}

impl Split {
    /// A kind of the class's requests that is far slower than the others in most pairs of runs,
    /// where chance is no explanation.
    pub fn slow_kind(parts: &[Part], class: &Name, metric: Metric, level: f64) -> Option<Self> {
        let by_run = || parts::pairings(parts).filter_map(|pairing| pairing.classes.get(class));
        if !by_run().any(|pairs| pairs.have_several_kinds(class)) {
            return None;
        }
        let mut splits = splits(&cases(parts, metric, Some(class)), level);
        splits.retain(|split| {
            let least_ratio = SLOW_KIND * split.outside.ratio.max(1.0);
            // One stall may have met all requests of a kind, but not in run after run.
            let shows_in = |pairs: &Pairs| {
                let own = pairs.iter().filter(|pair| split.holds(&pair.baseline));
                let mut changes =
                    Vec::from_iter(own.filter_map(|pair| Some(change_in(&pair, metric)?.0)));
                Some(quantile::of_unsorted(&mut changes, 0.5)? > least_ratio.ln())
            };
            let shown = || by_run().filter_map(shows_in);
            // A slower run hurts requests of some sizes more than others, so sizes are no kinds.
            !split.property.is_size()
                && split.inside.ratio > least_ratio
                && split.inside.added_ms > metric.floor_ms()
                && shown().filter(|shows| *shows).count() > (shown().count() / 2).max(1)
        });
        best_of(splits)
    }

    /// Looks within the class, and else for what sets the whole class apart from the others. `all`
    /// are the cases of every class.
    pub fn best(all: &[Case], class: &Name) -> Option<Self> {
        let own: Vec<&Case> = all
            .iter()
            .filter(|case| case.request.class == *class)
            .collect();
        let within = best_of(splits(&own, FALSE_ALARMS));
        let mut sums = [Sums::default(); 2];
        own.iter().for_each(|case| sums[0].add(case, 0.0));
        all.iter().for_each(|case| sums[1].add(case, 0.0));
        let mut across = splits(all, FALSE_ALARMS);
        across.retain(|split| {
            let of_class = own.iter().filter(|case| split.holds(&case.request)).count();
            split.explained > NEARLY_AS_GOOD * sums[0].explained(sums[1])
                && share(of_class, own.len()) > NEARLY_AS_GOOD
        });
        let mut split = within.or(best_of(across))?;
        let inside = own.iter().filter(|case| split.holds(&case.request));
        split.share_of_class = share(inside.count(), own.len());
        split.share_of_traffic = share(split.inside.requests, all.len());
        Some(split)
    }

    /// Whether a request is among the slower ones.
    pub fn holds(&self, request: &Sample) -> bool {
        request
            .all_properties()
            .any(|property| property == self.property)
            == self.has_it
    }
}

fn best_of(splits: Vec<Split>) -> Option<Split> {
    let merit = |split: &Split| {
        split.explained
            * if split.property.is_size() {
                NEARLY_AS_GOOD
            } else {
                1.0
            }
    };
    let mut best = (splits.iter().rev())
        .max_by(|a, b| merit(a).total_cmp(&merit(b)))?
        .clone();
    let is_same_grammar = |split: &&Split| {
        matches!(split.property, Property::Grammar(_)) && split.explained == best.explained
    };
    if let Some(grammar) = splits.iter().find(is_same_grammar) {
        best.in_detail = grammar.property;
    }
    Some(best)
}

/// Every property that sets slower requests apart, in the order of `Property`.
fn splits<'a>(cases: &[impl std::borrow::Borrow<Case<'a>>], level: f64) -> Vec<Split> {
    let mut ranked: Vec<&Case> = cases.iter().map(|case| case.borrow()).collect();
    ranked.sort_by(|a, b| a.change.total_cmp(&b.change));
    let mut all = Sums::default();
    let mut by_property: BTreeMap<Property, Sums> = BTreeMap::new();
    let mut rank_squares = 0.0;
    for ties in ranked.chunk_by(|a, b| a.change == b.change) {
        // Ranks are counted from the middle, so that they add up to zero.
        let rank = all.cases + (ties.len() as f64 - ranked.len() as f64) / 2.0;
        for case in ties {
            rank_squares += rank * rank;
            all.add(case, rank);
            for property in case.request.all_properties() {
                by_property.entry(property).or_default().add(case, rank);
            }
        }
    }
    by_property.retain(|_, sums| sums.cases < all.cases);
    let tests = 2.0 * by_property.len().max(1) as f64;
    let critical = Normal::standard().inverse_cdf(1.0 - level / tests);

    let split = |(property, sums): (Property, Sums)| {
        let others = all.cases - sums.cases;
        let variance = rank_squares * sums.cases * others / (all.cases * (all.cases - 1.0));
        if sums.ranks.abs() <= critical * variance.sqrt() {
            return None;
        }
        let has_it = sums.ranks > 0.0;
        let has = |case: &Case| case.request.all_properties().any(|own| own == property);
        let group = |wanted: bool| {
            let members = ranked.iter().filter(move |case| has(case) == wanted);
            members.map(|case| (case.change, case.added))
        };
        let (inside, outside) = (
            GroupLoss::of(group(has_it))?,
            GroupLoss::of(group(!has_it))?,
        );
        let others_hurt = group(!has_it)
            .filter(|(change, added)| *change > REAL_SHIFT.ln() && *added > inside.added_ms / 2.0);
        // A fixed delay is the larger ratio for quick requests, and a fixed ratio is the larger
        // delay for slow ones. Neither sets any request apart.
        let is_apart = inside.ratio > REAL_SHIFT
            && inside.ratio.ln() > SET_APART * outside.ratio.ln()
            && inside.added_ms > SET_APART * outside.added_ms;
        is_apart.then(|| Split {
            property,
            has_it,
            in_detail: property,
            inside,
            outside,
            others_hurt: share(others_hurt.count(), outside.requests),
            share_of_class: 0.0,
            share_of_traffic: 0.0,
            explained: sums.explained(all),
        })
    };
    by_property.into_iter().filter_map(split).collect()
}
