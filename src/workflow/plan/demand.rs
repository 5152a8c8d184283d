//! The windows of a trace that a fleet must sustain, and the fewest replicas that sustain them all.

use std::time::Duration;

use rayon::prelude::*;

use super::peak::{LoadProfile, Window};
use super::planner::Planner;
use super::search::{self, FleetSearch, JudgedClasses, Trials};
use crate::analysis::capacity::{CurvePoint, Hour};
use crate::analysis::{Caveat, CaveatDetail, Report, SloResult, SloStatus};
use crate::dispatch::{Load, Schedule};
use crate::error::{Error, Result};
use crate::fit::ServerModel;
use crate::keyword::Keyword;
use crate::sim::model::fleet::ModelledFleet;
use crate::sim::model::router::Router;
use crate::trace::{Name, classes};
use crate::{progress, units};

/// The fleet is sized for the trace's busiest window of this length, after a warm-up.
const PEAK: Duration = Duration::from_secs(600);
const WARM_UP: Duration = Duration::from_secs(300);
/// A class that is too rare to be judged in any window is judged on this many times the requests
/// that it needs.
const OF_A_RARE_CLASS: usize = 5;
/// The sizes of the fleets on a curve, as multiples of the planned fleet.
const CURVE: [f64; 7] = [0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0];

/// For a peak of more requests than this, the other routers are tried only on the planned fleet.
const MOST_FOR_ALL_CURVES: usize = 20_000;

/// The trace, and the window of it that needs the most replicas, with the headroom.
pub struct PeakDemand<'a> {
    pub profile: LoadProfile<'a>,
    /// Every window that a fleet must sustain, and the class for which it was picked.
    peaks: Vec<(Option<Name>, Window)>,
    pub window: Window,
    pub load: Load,
    pub peak: Schedule,
    /// What the latest search has found on `peak`.
    trials: Trials,
    /// The classes that are judged in a window.
    pub judged: JudgedClasses,
    /// The classes of which no window has enough, and a schedule of their requests from all over
    /// the trace, each among its neighbours.
    rare: Option<(JudgedClasses, Schedule)>,
}

pub enum SearchOutcome {
    /// `fewest` is what the model's best guess allows. `fleet` adds a margin, and the report is
    /// of the fleet with that margin.
    Fleet {
        fewest: ModelledFleet,
        fleet: ModelledFleet,
        report: Box<Report>,
    },
    /// Even the largest fleet that was tried misses an SLO, or may well.
    NoFleet(CurvePoint, Box<Report>),
}

impl<'a> Planner<'a> {
    /// The multiple of the trace's sessions that the fleet must sustain.
    pub(super) fn load_factor(&self) -> f64 {
        let sample = self.trace.manifest.sample.filter(|share| *share > 0.0);
        self.load.factor * (1.0 + self.fleet.headroom) / sample.unwrap_or(1.0)
    }

    pub(super) fn demand(&self) -> Result<PeakDemand<'a>> {
        if self.trace.manifest.mixed_samples {
            return Err(Error::input(format!(
                "{}: it joins samples of different shares, so its peak is unknown. Plan from \
                 inputs that kept one share",
                self.trace.origin
            )));
        }
        let profile = LoadProfile::of(self.trace);
        let window = profile.busiest(0..self.trace.rows.len(), PEAK);
        let factor = self.load_factor();
        let load = Load {
            factor,
            allows_for_sample: true,
            ..self.load.clone()
        };

        let class_peaks = profile.class_peaks(PEAK);
        let is_whole = window.rows.len() == self.trace.rows.len();
        let wanted_if_rare = |(class, peak): &(Name, Window)| {
            let needed = self.requests_needed(class);
            // Copies of one request are no more evidence about its class than the request is.
            let is_rare =
                (profile.requests_of(class, peak) as f64 * factor.min(1.0)) < needed as f64;
            (is_rare && !is_whole).then(|| (class.clone(), needed * OF_A_RARE_CLASS))
        };
        let wanted: Vec<(Name, usize)> = class_peaks.iter().filter_map(wanted_if_rare).collect();
        let names: Vec<Name> = wanted.iter().map(|(class, _)| class.clone()).collect();
        let rare = profile
            .around(&wanted, &load)
            .map(|schedule| (JudgedClasses::Only(names.clone()), schedule));

        let of_all = [window.clone()]
            .into_iter()
            .chain(profile.peaks(PEAK))
            .map(|window| (None, window));
        let peaks = of_all
            .chain(
                class_peaks
                    .into_iter()
                    .map(|(class, window)| (Some(class), window)),
            )
            .collect();
        let judged = if is_whole {
            JudgedClasses::All
        } else {
            JudgedClasses::FrequentExcept(names)
        };
        Ok(PeakDemand {
            peak: profile.schedule(&window, WARM_UP, &load)?,
            trials: Trials::default(),
            profile,
            peaks,
            window,
            load,
            judged,
            rare,
        })
    }

    /// The fewest requests among which each SLO of the class allows a miss.
    fn requests_needed(&self, class: &str) -> usize {
        self.modelled
            .slos
            .iter()
            .filter(|slo| slo.covers(class) && slo.pooled_as().is_none())
            .filter_map(|slo| Some((1.0 / slo.allowed_misses()?).round() as usize))
            .max()
            .unwrap_or(0)
    }

    fn search<'s>(
        &'s self,
        model: &'s ServerModel,
        schedule: &'s Schedule,
        judged: &'s JudgedClasses,
    ) -> FleetSearch<'s> {
        FleetSearch::new(
            model,
            schedule,
            &self.modelled,
            self.price_of_prefill(),
            judged,
        )
    }

    /// `model` must be that of the latest `find_fleet`, within what it has seen.
    pub(super) fn search_of_peak<'s>(
        &'s self,
        model: &'s ServerModel,
        demand: &'s PeakDemand,
    ) -> FleetSearch<'s> {
        self.search(model, &demand.peak, &demand.judged)
            .sharing(&demand.trials)
    }

    /// Searches for the smallest fleet, and moves `demand` to the window that needs the most
    /// replicas.
    pub(super) fn find_fleet(&self, model: &ServerModel, demand: &mut PeakDemand) -> SearchOutcome {
        let _busy = progress::spinner("searching for the fleet");
        let model = &model.within_seen();
        let none = |search: &FleetSearch, largest: ModelledFleet| {
            SearchOutcome::NoFleet(search.point(largest), Box::new(search.report(largest)))
        };
        let replicas = search::busy_replicas(model, &demand.peak);
        let guess = ModelledFleet {
            replicas,
            prefill_replicas: replicas * u32::from(model.measured_on.is_split()),
            router: self.router(),
        };
        let covering = |a: ModelledFleet, b: ModelledFleet| ModelledFleet {
            replicas: a.replicas.max(b.replicas),
            prefill_replicas: a.prefill_replicas.max(b.prefill_replicas),
            ..a
        };
        demand.trials = Trials::default();
        let search = self.search_of_peak(model, demand);
        let mut fewest = match search.cheapest(guess) {
            Ok(fewest) => fewest,
            Err(largest) => return none(&search, largest),
        };
        let searched = demand.window.rows.clone();
        for (_, window) in demand.peaks.clone() {
            if searched.start <= window.rows.start && window.rows.end <= searched.end {
                continue;
            }
            // A small --load can leave a quiet window without requests.
            let Ok(schedule) = demand.profile.schedule(&window, WARM_UP, &demand.load) else {
                continue;
            };
            let trials = Trials::default();
            let search = self
                .search(model, &schedule, &demand.judged)
                .sharing(&trials);
            if search.point(fewest).meets_slos {
                continue;
            }
            match search.cheapest(fewest) {
                Ok(needed) => fewest = covering(fewest, needed),
                // A few long requests in a quiet window do not show that the trace misses an SLO.
                Err(largest)
                    if search
                        .point(largest)
                        .slos
                        .iter()
                        .all(|result| result.status != SloStatus::Missed) =>
                {
                    continue;
                }
                Err(largest) => return none(&search, largest),
            }
            (demand.window, demand.peak, demand.trials) = (window, schedule, trials);
        }
        if let Some((judged, schedule)) = &demand.rare {
            let search = self.search(model, schedule, judged);
            match search.cheapest(fewest) {
                Ok(needed) => fewest = covering(fewest, needed),
                Err(largest) => return none(&search, largest),
            }
        }

        let search = self.search_of_peak(model, demand);
        let (fleet, mut report) = search.safe(fewest, self.fleet.spares);
        if !search::is_sure(&report) && search.is_held_back_by_its_router(fleet) {
            return SearchOutcome::NoFleet(search.point(fleet), Box::new(report));
        }
        self.judge_elsewhere(model, demand, fleet, &mut report);
        SearchOutcome::Fleet {
            fewest,
            fleet,
            report: Box::new(report),
        }
    }

    /// A class with too few requests in the peak is judged in its busiest window or, if it is rare,
    /// over the whole trace.
    fn judge_elsewhere(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
        report: &mut Report,
    ) {
        let JudgedClasses::FrequentExcept(rare) = &demand.judged else {
            return;
        };
        if let Some((judged, schedule)) = &demand.rare {
            let of_rare = self.search(model, schedule, judged).report(fleet);
            for class in rare {
                take_over(report, class, &of_rare);
            }
        }
        for (class, window) in &demand.peaks {
            let Some(class) = class.as_ref().filter(|class| !rare.contains(class)) else {
                continue;
            };
            let is_judged = |result: &SloResult| result.class == *class && !result.has_too_few();
            if report.slos.iter().any(is_judged) || self.requests_needed(class) == 0 {
                continue;
            }
            if let Ok(schedule) = demand.profile.schedule(window, WARM_UP, &demand.load) {
                take_over(
                    report,
                    class,
                    &self.search(model, &schedule, &demand.judged).report(fleet),
                );
            }
        }
    }

    pub(super) fn curves(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
    ) -> Vec<CurvePoint> {
        let (criteria, price) = (&self.modelled, self.price_of_prefill());
        let of_peak = self.search_of_peak(model, demand);
        let point = |fleet: ModelledFleet| {
            let mut point = of_peak.point(fleet);
            if point.meets_slos
                && let Some((judged, schedule)) = &demand.rare
            {
                point.meets_slos = FleetSearch::new(model, schedule, criteria, price, judged)
                    .point(fleet)
                    .meets_slos;
            }
            point
        };
        let is_large = demand.peak.entries.len() > MOST_FOR_ALL_CURVES;
        let mut fleets = Vec::new();
        for &router in Router::ALL {
            let sizes = if is_large && router != fleet.router {
                vec![fleet]
            } else {
                neighbours(fleet)
            };
            fleets.extend(
                sizes
                    .into_iter()
                    .map(|size| ModelledFleet { router, ..size }),
            );
        }
        // A fleet that is too small holds most requests in its queues, so only one of those is in
        // memory at a time.
        let (small, others): (Vec<_>, Vec<_>) = fleets
            .iter()
            .partition(|own| own.replicas + 1 < fleet.replicas);
        let simulate = |own: ModelledFleet| drop(of_peak.point(own));
        rayon::join(
            || small.into_iter().for_each(simulate),
            || others.into_par_iter().with_max_len(1).for_each(simulate),
        );
        fleets.into_par_iter().map(point).collect()
    }

    /// The replicas that each hour's peak needs, with the same margin as the whole trace's peak.
    pub(super) fn hours(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fewest: ModelledFleet,
        fleet: ModelledFleet,
    ) -> Vec<Hour> {
        let _busy = progress::spinner("planning each hour");
        let hours = demand.profile.hours();
        let (criteria, price) = (&self.modelled, self.price_of_prefill());
        let all = |fleet: ModelledFleet| fleet.replicas + fleet.prefill_replicas;
        let of_hour = |(start, rows): &(crate::trace::Time, std::ops::Range<usize>)| {
            let window = demand.profile.busiest(rows.clone(), PEAK);
            let share = window.work / demand.window.work;
            let scaled = |count: u32| ((f64::from(count) * share).round() as u32).max(count.min(1));
            let guess = ModelledFleet {
                replicas: scaled(fewest.replicas),
                prefill_replicas: scaled(fewest.prefill_replicas),
                ..fewest
            };
            let needed = || {
                let schedule = demand
                    .profile
                    .schedule(&window, WARM_UP / 2, &demand.load)
                    .ok()?;
                let search = FleetSearch::new(model, &schedule, criteria, price, &demand.judged);
                Some(all(search.cheapest(guess).ok()?) + all(fleet) - all(fewest))
            };
            let replicas = if hours.len() == 1 {
                Some(all(fleet))
            } else {
                needed()
            };
            Hour {
                start: units::timestamp(start.0),
                requests: rows.len(),
                replicas,
            }
        };
        hours.par_iter().map(of_hour).collect()
    }
}

/// The fleets that a plan shows beside its own, from the smallest.
fn neighbours(fleet: ModelledFleet) -> Vec<ModelledFleet> {
    let (prefill, decode) = (fleet.prefill_replicas, fleet.replicas);
    let mut sizes = vec![
        (prefill, decode - 1),
        (prefill, decode),
        (prefill, decode + 1),
    ];
    if fleet.is_split() {
        sizes.extend([(prefill - 1, decode), (prefill + 1, decode)]);
    } else {
        sizes.extend(CURVE.map(|times| (0, (times * f64::from(decode)).round() as u32)));
        sizes.push((0, decode + 2));
    }
    sizes.retain(|(prefill, decode)| *decode > 0 && (*prefill > 0) == fleet.is_split());
    sizes.sort_unstable();
    sizes.dedup();
    let of_size = |(prefill_replicas, replicas)| ModelledFleet {
        replicas,
        prefill_replicas,
        ..fleet
    };
    sizes.into_iter().map(of_size).collect()
}

/// Replaces what `report` says of a class by what `other` says of it.
fn take_over(report: &mut Report, class: &str, other: &Report) {
    fn replace<T: Clone>(items: &mut Vec<T>, other: &[T], is_of_class: impl Fn(&T) -> bool) {
        items.retain(|item| !is_of_class(item));
        items.extend(other.iter().filter(|item| is_of_class(item)).cloned());
    }
    let is_meant = |name: &Name| classes::includes(class, name);
    replace(&mut report.slos, &other.slos, |result| {
        is_meant(&result.class)
    });
    let predictions = other.predictions.as_deref().unwrap_or_default();
    replace(
        report.predictions.get_or_insert_default(),
        predictions,
        |prediction| is_meant(&prediction.class),
    );
    replace(
        &mut report.caveats,
        &other.caveats,
        |caveat: &Caveat| match &caveat.detail {
            CaveatDetail::Unseen { class, .. } | CaveatDetail::WithinInterval { class, .. } => {
                is_meant(class)
            }
            CaveatDetail::SloUndecided(result) => is_meant(&result.class),
            _ => false,
        },
    );
}
