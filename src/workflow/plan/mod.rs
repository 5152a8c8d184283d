//! How many replicas a trace needs: probe one, fit a model, search in virtual time, and confirm.

pub mod measure;
mod peak;
mod search;

use std::time::Duration;

use measure::Replica;
use peak::{Busyness, Window};
use search::{Search, is_sure, tightest};

use super::Watcher;
use super::predict::Predictor;
use super::runner::Runner;
use crate::analysis::capacity::{
    Binding, Confirmation, Cost, CurvePoint, Fleet, Hour, Offer, Over, Plan, PlanHeadline, Sizing, Stop,
    Traffic,
};
use crate::analysis::{self, Caveat, Criteria, Effect, Finding, Kind, Report, SloStatus, Verdict};
use crate::dispatch::{Load, Schedule};
use crate::error::{Error, Result};
use crate::fit::{self, ServerModel};
use crate::keyword::Keyword;
use crate::progress;
use crate::sim::model::router::{self, Router};
use crate::trace::{Name, Table};
use crate::units::{self, counted, percent};

pub const RESULT_FILE: &str = "plan.json";
pub const MODEL_FILE: &str = "model.json";
/// The fleet is sized for the trace's busiest stretch of this length, after a warm-up.
const PEAK: Duration = Duration::from_secs(600);
const WARM_UP: Duration = Duration::from_secs(300);
/// A run that confirms lasts this many probes.
const CONFIRMATION_PROBES: u32 = 3;
const MOST_CONFIRMATIONS: usize = 2;
/// A curve has the fleets of so many times the replicas that are named.
const CURVE: [f64; 7] = [0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0];
const ASSUMPTION: &str = "every replica is as the model says, and the router is as it is modelled";

pub struct Planner<'a> {
    pub name: String,
    pub trace: &'a Table,
    /// For `compare`: the same texts as in a sweep.
    pub checksum: String,
    pub pacing: &'a dyn Fn(bool) -> String,
    pub load: Load,
    pub router: Router,
    pub fleet: Fleet,
    pub criteria: &'a Criteria,
    pub watcher: &'a dyn Watcher,
}

/// The trace, and the stretch of it that needs the most replicas, with the headroom.
struct Demand<'a> {
    busyness: Busyness<'a>,
    /// Every stretch that a fleet must bear, and the class for which it was picked.
    peaks: Vec<(Option<Name>, Window)>,
    window: Window,
    load: Load,
    peak: Schedule,
}

/// The fewest replicas that the model's own figures allow, the replicas that are named, and their report.
type Answer = Result<(u32, u32, Report), CurvePoint>;

impl<'a> Planner<'a> {
    fn demand(&self) -> Result<Demand<'a>> {
        if self.trace.manifest.mixed_samples {
            return Err(Error::input(format!(
                "{}: it joins samples of different shares, so its peak is unknown. Plan from inputs that kept one share",
                self.trace.origin
            )));
        }
        let busyness = Busyness::of(self.trace);
        let window = busyness.busiest(0..self.trace.rows.len(), PEAK);
        let sample = self.trace.manifest.sample.filter(|share| *share > 0.0).unwrap_or(1.0);
        let load =
            Load { factor: self.load.factor * (1.0 + self.fleet.headroom) / sample, ..self.load.clone() };
        let of_all = [window.clone()].into_iter().chain(busyness.peaks(PEAK)).map(|window| (None, window));
        let of_classes = busyness.class_peaks(PEAK).into_iter().map(|(class, window)| (Some(class), window));
        let peaks = of_all.chain(of_classes).collect();
        Ok(Demand { peak: busyness.schedule(&window, WARM_UP, &load)?, busyness, peaks, window, load })
    }

    /// Moves `demand` to the stretch that needs the most replicas.
    fn answer(&self, model: &ServerModel, demand: &mut Demand) -> Answer {
        let _busy = progress::spinner("searching for the fleet");
        let mut fewest = Search::new(model, &demand.peak, self.criteria, self.router).fewest(1)?;
        let searched = demand.window.rows.clone();
        for (_, window) in demand.peaks.clone() {
            if searched.start <= window.rows.start && window.rows.end <= searched.end {
                continue;
            }
            // A small --load can leave a quiet stretch without requests.
            let Ok(schedule) = demand.busyness.schedule(&window, WARM_UP, &demand.load) else { continue };
            let search = Search::new(model, &schedule, self.criteria, self.router);
            if search.point(fewest).meets_slos {
                continue;
            }
            let needed = search.fewest(fewest);
            // A few long requests in a quiet stretch do not show that the trace misses.
            if needed
                .as_ref()
                .is_err_and(|point| point.slos.iter().all(|own| own.status != SloStatus::Missed))
            {
                continue;
            }
            (demand.window, demand.peak) = (window, schedule);
            fewest = needed?;
        }
        let (replicas, mut report) =
            Search::new(model, &demand.peak, self.criteria, self.router).safe(fewest);
        self.add_absent_classes(model, demand, replicas, &mut report);
        Ok((fewest, replicas, report))
    }

    /// A class that has no request in the peak is judged in its own busiest stretch.
    fn add_absent_classes(&self, model: &ServerModel, demand: &Demand, replicas: u32, report: &mut Report) {
        for (class, window) in &demand.peaks {
            let is_absent = |class: &&Name| report.runs[0].classes.iter().all(|own| own.class != **class);
            let Some(class) = class.as_ref().filter(is_absent) else { continue };
            let Ok(schedule) = demand.busyness.schedule(window, WARM_UP, &demand.load) else { continue };
            let own = Search::new(model, &schedule, self.criteria, self.router).report(replicas);
            report.slos.extend(own.slos.into_iter().filter(|result| result.class == *class));
            let predictions = own.predictions.into_iter().flatten().filter(|found| found.class == *class);
            report.predictions.get_or_insert_default().extend(predictions);
            let is_its_own = |caveat: &Caveat| matches!(&caveat.finding, Finding::Unseen { class: own, .. } if own == class);
            report.caveats.extend(own.caveats.into_iter().filter(is_its_own));
        }
    }

    /// Needs no server.
    pub fn with_model(&self, model: &ServerModel) -> Result<Plan> {
        let mut demand = self.demand()?;
        let answer = self.answer(model, &mut demand);
        self.conclude(model, &demand, answer, Vec::new())
    }

    pub async fn with_replica(&self, mut replica: Replica<'_, impl Runner>) -> Result<Plan> {
        let mut demand = self.demand()?;
        let mut runs = replica.probe(&demand.peak).await?;
        let mut model = self.fit(&runs, &replica)?;
        let mut answer = self.answer(&model, &mut demand);
        let mut confirmations = Vec::new();
        for number in 1..=MOST_CONFIRMATIONS {
            let Ok((_, replicas, _)) = answer else { break };
            self.watcher.say(&format!(
                "the model says {}; sending one replica's share",
                counted(replicas, "replica")
            ));
            let share = self.share(&model, &demand, replicas, replica.probe_time * CONFIRMATION_PROBES)?;
            let (run, sent) = replica.confirm(share, number).await?;
            confirmations = measure::compare(&model, &run, &sent, replicas)?;
            if confirmations.iter().all(Confirmation::agrees) {
                break;
            }
            self.watcher.say("that run disagrees with the model, which is fitted again with it");
            runs.push(run);
            model = self.fit(&runs, &replica)?;
            answer = self.answer(&model, &mut demand);
            // A run cannot confirm a model that was fitted to it, so a slower one calls for another.
            let is_slower = confirmations.iter().any(Confirmation::is_slower);
            if !is_slower && answer.as_ref().is_ok_and(|(_, now, _)| *now == replicas) {
                break;
            }
        }
        let mut plan = self.conclude(&model, &demand, answer, confirmations)?;
        let is_simulated =
            |run: &Table| run.manifest.replay.as_ref().is_some_and(|record| record.server.simulated);
        plan.caveats.extend(runs.iter().any(is_simulated).then(|| Finding::Simulated.note()));
        Ok(plan)
    }

    /// What one of `replicas` gets in the busiest `length` of the peak.
    fn share(
        &self,
        model: &ServerModel,
        demand: &Demand,
        replicas: u32,
        length: Duration,
    ) -> Result<Schedule> {
        let window = demand.busyness.busiest(demand.window.rows.clone(), length.mul_f64(demand.load.speed()));
        let schedule = |factor| {
            let load = Load { factor, duration: Some(length), ..demand.load.clone() };
            demand.busyness.schedule(&window, Duration::ZERO, &load)
        };
        if self.router != Router::Prefix {
            return schedule(demand.load.factor / f64::from(replicas));
        }
        let fleet = router::Fleet { replicas, router: self.router };
        Ok(Predictor { model, schedule: &schedule(demand.load.factor)?, fleet }.busiest_share())
    }

    fn fit(&self, runs: &[Table], replica: &Replica<impl Runner>) -> Result<ServerModel> {
        let _busy = progress::spinner("fitting");
        // The runs are the plan's own, so what is wrong with them is no bad input.
        let model = fit::fit(runs)
            .map_err(|error| Error::runtime(format!("{error}. A longer --probe-time gives more requests")))?;
        replica.out.files.file(MODEL_FILE).write_text(&crate::render::json(&model))?;
        self.watcher.say(&format!(
            "fitted: TTFT is off by {} on requests that were held out",
            percent(model.held_out_error.ttft)
        ));
        Ok(model)
    }

    fn curves(&self, model: &ServerModel, demand: &Demand, replicas: u32) -> Vec<CurvePoint> {
        let mut sizes: Vec<u32> =
            CURVE.iter().map(|times| (times * f64::from(replicas)).round() as u32).collect();
        sizes.extend([replicas - 1, replicas + 1, replicas + 2]);
        sizes.retain(|size| *size > 0);
        sizes.sort_unstable();
        sizes.dedup();
        let criteria = self.criteria;
        let curve = |router: Router| {
            let search = Search::new(model, &demand.peak, criteria, router);
            Vec::from_iter(sizes.iter().map(|replicas| search.point(*replicas)))
        };
        std::thread::scope(|scope| {
            let curves: Vec<_> =
                Router::ALL.iter().map(|router| scope.spawn(move || curve(*router))).collect();
            curves
                .into_iter()
                .flat_map(|curve| curve.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Each hour's own peak gets the margin that the whole trace's got.
    fn hours(&self, model: &ServerModel, demand: &Demand, fewest: u32, replicas: u32) -> Vec<Hour> {
        let _busy = progress::spinner("planning each hour");
        let hours = demand.busyness.hours();
        let (criteria, router) = (self.criteria, self.router);
        let of_hour = |(start, rows): &(crate::trace::Time, std::ops::Range<usize>)| {
            let window = demand.busyness.busiest(rows.clone(), PEAK);
            let guess = (f64::from(fewest) * window.work / demand.window.work).round().max(1.0) as u32;
            let needed = || {
                let schedule = demand.busyness.schedule(&window, WARM_UP / 2, &demand.load).ok()?;
                Some(Search::new(model, &schedule, criteria, router).fewest(guess).ok()? + replicas - fewest)
            };
            let replicas = if hours.len() == 1 { Some(replicas) } else { needed() };
            Hour { start: units::timestamp(start.0), requests: rows.len(), replicas }
        };
        let (early, late) = hours.split_at(hours.len() / 2);
        std::thread::scope(|scope| {
            let early = scope.spawn(|| Vec::from_iter(early.iter().map(of_hour)));
            let late = Vec::from_iter(late.iter().map(of_hour));
            [early.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), late].concat()
        })
    }

    fn conclude(
        &self,
        model: &ServerModel,
        demand: &Demand,
        answer: Answer,
        confirmations: Vec<Confirmation>,
    ) -> Result<Plan> {
        let mut plan = self.blank_plan(demand);
        let (fewest, replicas, report) = match answer {
            Ok(found) => found,
            Err(largest) => {
                let report =
                    Search::new(model, &demand.peak, self.criteria, self.router).report(largest.replicas);
                let Some(missed) = report.slos.into_iter().find(|result| result.status == SloStatus::Missed)
                else {
                    plan.headline = PlanHeadline::Doubt(report.caveats[0].finding.clone());
                    plan.caveats = report.caveats;
                    return Ok(plan);
                };
                plan.offer.verdict = Verdict::Fail;
                plan.offer.stop_reason = Stop::NothingPassed;
                plan.offer.binding = Some(self.binding(&missed));
                plan.headline = PlanHeadline::NoFleet(missed);
                plan.caveats.extend(analysis::modelled_criteria(self.criteria).1);
                plan.curves = vec![largest];
                return Ok(plan);
            }
        };
        plan.curves = self.curves(model, demand, replicas);
        let is_own = |point: &&CurvePoint| {
            point.router == plan.router && !point.meets_slos && point.replicas < replicas
        };
        let gives_way = plan.curves.iter().rfind(is_own).map_or(&report.slos, |point| &point.slos);
        let deciding = tightest(gives_way).and_then(|first| {
            report.slos.iter().find(|own| (&own.slo, &own.class) == (&first.slo, &first.class))
        });
        plan.offer.binding = deciding.map(|result| self.binding(result));
        // The margin of one replica has answered these.
        plan.caveats = report
            .caveats
            .iter()
            .map(|caveat| {
                if caveat.kind() == Kind::WithinInterval {
                    caveat.finding.clone().note()
                } else {
                    caveat.clone()
                }
            })
            .collect();
        let is_slower = confirmations.iter().any(Confirmation::is_slower);
        let breaks_a_limit = |found: &Confirmation| {
            let is_its_own = |result: &&analysis::SloResult| {
                result.class == found.class && self.binding(result).metric == found.metric.to_string()
            };
            found.is_slower()
                && report.slos.iter().filter(is_its_own).any(|result| found.measured_ms > result.limit)
        };
        if is_slower && (!is_sure(&report) || confirmations.iter().any(breaks_a_limit)) {
            plan.caveats.insert(0, Finding::NotConfirmed.no_pass());
        } else if is_slower {
            plan.caveats.push(Finding::NotConfirmed.note());
        }
        if report.predictions.iter().flatten().any(|prediction| prediction.ms.is_none()) {
            plan.curves.clear();
        }
        let doubt = plan.caveats.iter().find(|caveat: &&Caveat| caveat.effect != Effect::Note);
        if let Some(doubt) = doubt {
            plan.headline = PlanHeadline::Doubt(doubt.finding.clone());
        } else {
            self.size(&mut plan.offer, demand, replicas);
            plan.hours = self.hours(model, demand, fewest, replicas);
            plan.headline = PlanHeadline::Fleet {
                replicas,
                spares: self.fleet.spares,
                router: plan.router.clone(),
                hourly_cost: plan.offer.sizing.as_ref().and_then(|sizing| sizing.hourly_cost),
                deciding: deciding.cloned(),
                is_sure: is_sure(&report),
                // The share of a larger fleet says nothing of this one's.
                is_confirmed: confirmations
                    .first()
                    .filter(|found| found.replicas <= replicas)
                    .map(|_| !is_slower),
            };
        }
        Ok(Plan {
            confirmations,
            cached_share: report.runs[0].total.cached_share,
            predictions: report.predictions.unwrap_or_default(),
            slo_results: report.slos,
            ..plan
        })
    }

    fn binding(&self, result: &analysis::SloResult) -> Binding {
        let metric =
            self.criteria.slos.iter().find(|slo| slo.text == result.slo).and_then(|slo| slo.metric());
        Binding {
            class: result.class.clone(),
            metric: metric.map(|metric| metric.to_string()).unwrap_or_default(),
            slo: Some(result.slo.clone()),
        }
    }

    /// Costs are those of one replica that bears its share of the peak, as in a sweep.
    fn size(&self, offer: &mut Offer, demand: &Demand, replicas: u32) {
        let Fleet { hourly_cost, gpus_per_replica, headroom, spares, .. } = self.fleet;
        let traffic = Traffic::of(self.trace);

        let peak_rate =
            traffic.peak_rate(Duration::from_secs(60)).unwrap_or(0.0) * self.load.factor * self.load.speed();
        let replica_rate = peak_rate * (1.0 + headroom) / f64::from(replicas);
        let all = f64::from(replicas) + f64::from(spares);

        let [input, output] = traffic.mean_tokens;
        offer.verdict = Verdict::Pass;
        offer.max_passing = Some((demand.load.factor / f64::from(replicas) * 1e3).round() / 1e3);
        offer.requests_per_second = Some(replica_rate);
        offer.work_share = Some(1.0);
        offer.cost = self.fleet.cost_of_serving([1.0, input, output].map(|each| each * replica_rate));
        offer.sizing = Some(Sizing {
            peak_rate,
            replica_rate,
            peak_to_peak: true,
            headroom,
            spares,
            replicas: all as u64,
            gpus: all * gpus_per_replica,
            hourly_cost: hourly_cost.map(|cost| cost * all),
            assumption: ASSUMPTION.into(),
        });
    }

    /// It has no answer yet.
    fn blank_plan(&self, demand: &Demand) -> Plan {
        let slos = analysis::modelled_criteria(self.criteria).0.slos;
        let has_tool_times = demand.peak.entries.iter().any(|entry| entry.delay_us().is_some());
        Plan {
            schema_version: 1,
            headline: PlanHeadline::Doubt(Finding::Predicted),
            offer: Offer {
                name: self.name.clone(),
                verdict: Verdict::Inconclusive,
                over: Over::Load,
                max_passing: None,
                lower_bound: false,
                stop_reason: Stop::Converged,
                requests_per_second: None,
                binding: None,
                cost: Cost { hourly_cost: self.fleet.hourly_cost, ..Cost::default() },
                sizing: None,
                work_share: None,
                trace_checksum: self.checksum.clone(),
                pacing: (self.pacing)(has_tool_times),
                slos: slos.iter().map(|slo| slo.text.clone()).collect(),
                predicted: true,
                slowest_p95_ms: Default::default(),
                simulated: false,
                trace: String::new(),
            },
            trace: self.trace.origin.clone(),
            load: self.load.factor,
            router: self.router.to_string(),
            peak_s: demand.busyness.seconds_of(&demand.window.rows),
            predictions: Vec::new(),
            slo_results: Vec::new(),
            cached_share: None,
            curves: Vec::new(),
            hours: Vec::new(),
            confirmations: Vec::new(),
            caveats: vec![Finding::Predicted.note()],
            objectives: slos
                .iter()
                .filter_map(|slo| Some((slo.text.clone(), slo.metric()?, 1.0 - slo.allowed_misses()?)))
                .collect(),
        }
    }
}
