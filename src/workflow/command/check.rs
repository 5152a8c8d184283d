//! `tailgate check`: runs a trace on a baseline and a candidate, and gives a verdict.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::setup::{FolderOptions, ServerSetup};
use crate::analysis::{
    Candidate, CaveatKind, Criteria, Measured, Ranking, Report, Verdict, bisect,
};
use crate::dispatch::Pace;
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::net::signal::Flag;
use crate::render::Reportable;
use crate::replay::{EvalSet, Workload};
use crate::seed;
use crate::store::OutputFolder;
use crate::trace::Loss;
use crate::units::{counted, span};
use crate::workflow::check::budget::{self, Budget, LEAST_BUDGET, WithinBudget};
use crate::workflow::check::excerpt::Excerpt;
use crate::workflow::check::policy::Repeats;
use crate::workflow::check::servers::{self, Questions, Server, Servers};
use crate::workflow::check::{Check, Order, slice, stored_baselines};
use crate::workflow::outline::warn_of_losses;
use crate::workflow::results_folder::{FolderCommand, file_of_candidate, name_of_candidate};
use crate::workflow::runner::RealServer;
use crate::workflow::traffic::TrafficOptions;
use crate::workflow::{Watcher, read};

/// How long a check goes on.
#[derive(Clone, Copy)]
pub enum Length {
    Repeats(usize),
    Budget(Duration),
}

pub struct CheckCommand {
    pub traffic: TrafficOptions,
    /// The baseline has no server if its runs are stored. A dry run may have no server at all.
    pub baseline: Option<ServerSetup>,
    /// Each with the name that the reports give it.
    pub candidates: Vec<(String, ServerSetup)>,
    pub order: Order,
    pub stored_baselines: Vec<PathBuf>,
    /// How the stored baselines are read.
    pub read_runs: ReadOptions,
    pub length: Length,
    pub max_in_flight: u32,
    pub allows_overload: bool,
    pub criteria: Criteria,
    pub quality_file: Option<PathBuf>,
    pub quality_tolerance: f64,
}

/// All that is read and worked out before anything is sent.
struct Prepared {
    workload: Workload,
    trace_checksum: String,
    stored_baselines: Vec<Measured>,
    questions: Option<Questions>,
    /// What a check within a budget sends.
    excerpt: Option<Excerpt>,
    /// The pairs of a check without a budget.
    pairs: usize,
    outline: Vec<String>,
}

impl CheckCommand {
    /// The lines that say what would be sent.
    pub fn dry_run(&self, watcher: &dyn Watcher) -> Result<Vec<String>> {
        Ok(self.prepare(watcher)?.outline)
    }

    pub async fn run(
        mut self,
        out: &FolderOptions,
        watcher: &dyn Watcher,
    ) -> Result<Option<Verdict>> {
        let began = Instant::now();
        self.criteria.rivals = self.candidates_to_check() - 1;
        let prepared = self.prepare(watcher)?;
        let checksums = self.checksums(&prepared);
        let inputs = [self.traffic.inputs(), self.stored_baselines.clone()].concat();
        let (folder, reports) = out.claim(FolderCommand::Check, checksums, &inputs)?;
        for line in &prepared.outline {
            watcher.say(line);
        }

        let interrupt = Flag::set_by_signal()?;
        let starts_servers = self.starts_servers();
        let server = |name: String, setup: &ServerSetup| {
            let log = out.path.join(format!("{name}.log"));
            let host = setup.host.clone().map(|host| host.logging_to(Some(log)));
            let runner = RealServer::new(setup.target.clone(), watcher, &interrupt);
            Server::new(name, runner, setup.options.clone(), host)
        };
        let count = self.candidates.len();
        let candidates = self
            .candidates
            .iter()
            .enumerate()
            .map(|(index, (_, setup))| {
                let mut candidate = server(name_of_candidate(index, count), setup);
                candidate.shares_the_baselines_address = self.shares_the_baselines_address(setup);
                candidate
            });
        let check = Check {
            workload: prepared.workload,
            servers: Servers {
                baseline: (self.baseline.as_ref()).map(|setup| server("baseline".into(), setup)),
                candidates: candidates.collect(),
                current: 0,
                overflow: self.traffic.overflow,
                questions: prepared.questions,
                criteria: &self.criteria,
                watcher,
            },
            allows_overload: self.allows_overload
                || self
                    .criteria
                    .accepted
                    .contains(&CaveatKind::BaselineOverloaded),
            order: self.order,
            out: &folder,
        };
        let mut results = match self.length {
            Length::Repeats(_) => {
                let policy = |_| Repeats {
                    pairs: prepared.pairs,
                    ends_on_a_failure: count > 1,
                };
                check
                    .run((0..count).map(policy).collect(), prepared.stored_baselines)
                    .await?
            }
            Length::Budget(total) => {
                let elapsed = || began.elapsed();
                let budget = Budget::new(total, starts_servers, &elapsed);
                interrupt.set_at(began + budget.deadline);
                let excerpt = prepared.excerpt.as_ref().expect("a budget has an excerpt");
                let policy = |_| WithinBudget::new(budget, excerpt);
                check
                    .run((0..count).map(policy).collect(), Vec::new())
                    .await?
            }
        };
        let say_where = || {
            watcher.say(&format!(
                "The runs and reports are in {}; open report.html there.",
                out.path.display()
            ));
        };
        if count == 1 {
            let report = results
                .pop()
                .flatten()
                .expect("an only candidate is checked")?;
            say_where();
            reports.deliver_into(folder.begin()?, &report, watcher)?;
            return Ok(report.verdict);
        }
        let ranking = self.rank(&results, folder.begin()?)?;
        say_where();
        reports.deliver_into(folder.begin()?, &ranking, watcher)?;
        Ok(Some(ranking.verdict))
    }

    /// Writes each candidate's own reports, and puts the candidates in order.
    fn rank(&self, results: &[Option<Result<Report>>], folder: &OutputFolder) -> Result<Ranking> {
        let mut candidates = Vec::new();
        for (index, ((name, _), result)) in self.candidates.iter().zip(results).enumerate() {
            let files = name_of_candidate(index, results.len());
            if let Some(Ok(report)) = result {
                for format in Report::FORMATS {
                    let file = folder.file(&file_of_candidate(&files, &Report::file_name(*format)));
                    file.write_text(&report.render(*format).unwrap_or_default())?;
                }
            }
            let result = result
                .as_ref()
                .map(|result| result.as_ref().map_err(Error::to_string));
            candidates.push(Candidate::new(name.clone(), files, result));
        }
        Ok(match self.order {
            Order::InRounds => Ranking::of(candidates),
            Order::Bisect => Ranking::of_bisection(candidates),
        })
    }

    fn candidates_to_check(&self) -> usize {
        let given = self.candidates.len().max(1);
        match self.order {
            Order::InRounds => given,
            Order::Bisect => bisect::steps_left(&vec![None; given]),
        }
    }

    /// The part of a budget that the baseline and one candidate have together.
    fn budget_for_one(&self, total: Duration) -> Result<Duration> {
        let servers = self.candidates_to_check() as u32 + 1;
        if total * 2 < LEAST_BUDGET * servers {
            return Err(Error::input(format!(
                "--budget: it takes at least {} to check {}. Give a larger budget",
                span((LEAST_BUDGET * servers / 2).as_secs_f64()),
                counted(servers - 1, "candidate")
            )));
        }
        Ok(total * 2 / servers)
    }

    fn setups(&self) -> impl Iterator<Item = &ServerSetup> {
        (self.baseline.iter()).chain(self.candidates.iter().map(|(_, setup)| setup))
    }

    /// All that `--resume` needs to be the same, beside the flags.
    fn checksums(&self, prepared: &Prepared) -> Vec<(&'static str, String)> {
        let stored = prepared.stored_baselines.iter();
        vec![
            ("trace", prepared.trace_checksum.clone()),
            (
                "stored baseline",
                stored.map(|run| run.checksum.as_str()).collect(),
            ),
            (
                "traffic that the class rules and the SLOs give",
                checksum_of(prepared),
            ),
            ("description of a server", self.checksum_of_servers()),
        ]
    }

    /// What `--config` may say about the servers. It is too short to give away a secret in a
    /// command.
    fn checksum_of_servers(&self) -> String {
        let describe = |ServerSetup { target, host, .. }: &ServerSetup| {
            let start = host.as_ref().map(|host| &host.start);
            format!(
                "{} {:?}",
                target.connection.url,
                (&target.model, &target.model_map, start)
            )
        };
        let described: String = self.setups().map(describe).collect();
        format!("{:06x}", seed::of_text(&described) >> 40)
    }

    fn prepare(&self, watcher: &dyn Watcher) -> Result<Prepared> {
        self.refuse_contradictions()?;
        let mut questions = None;
        if let Some(path) = &self.quality_file {
            let set = import::parse_as_text(path, EvalSet::parse)?;
            questions = Some(Questions {
                set,
                tolerance: self.quality_tolerance,
            });
        }
        let stored = read::each(&self.stored_baselines, &self.read_runs)?;

        // The candidate is sent as a stored baseline was, whatever the SLOs would have asked for.
        let baseline_had = |loss| {
            stored
                .iter()
                .all(|run| run.rows.any(|row| row.losses.has(loss)))
        };
        let slos = if baseline_had(Loss::Streamed) {
            &self.criteria.slos[..]
        } else {
            &[]
        };
        let source = self
            .traffic
            .open_streaming_for(slos, &self.criteria, watcher)?;
        let scales_up = if stored.is_empty() {
            self.traffic.needs_full_load(&self.criteria)
        } else {
            baseline_had(Loss::ScaledUp)
        };
        let load = if scales_up {
            self.traffic.full_load(&source, watcher)
        } else {
            self.traffic.load.clone()
        };
        let mut workload = source.workload(load)?;
        let parts = slice::parts_of(&workload)?;
        stored_baselines::refuse_unpaired(&stored, &parts)?;
        let is_slice = !workload.schedule.trace.manifest.slice.is_empty();
        let load = &self.traffic.load;
        if is_slice && (load.pace != Pace::Speed(1.0) || load.factor != 1.0) {
            return Err(Error::input(
                "a slice is sent as its check sent it. Leave out the flags for its speed and load",
            ));
        }
        let mut pairs = 0;

        let (outline, excerpt) = match self.length {
            Length::Repeats(repeats) => {
                warn_of_losses(&workload.schedule, &self.criteria, watcher);
                pairs = if is_slice {
                    repeats.max(parts.len()).max(stored.len())
                } else {
                    repeats
                };
                let servers = usize::from(stored.is_empty()) + self.candidates_to_check();
                let policy = Repeats {
                    pairs,
                    ends_on_a_failure: false,
                };
                (policy.outline(&parts[0].latency.schedule, servers), None)
            }
            Length::Budget(total) => {
                let excerpt = Excerpt::of(
                    &workload.schedule,
                    self.budget_for_one(total)?,
                    self.max_in_flight,
                    &self.criteria,
                );
                warn_of_losses(
                    &excerpt.cut(&excerpt.whole_replies, 0),
                    &self.criteria,
                    watcher,
                );
                workload.schedule = excerpt.whole_replies.clone();
                (budget::outline(&excerpt, total), Some(excerpt))
            }
        };
        Ok(Prepared {
            workload,
            trace_checksum: source.checksum(),
            stored_baselines: stored,
            questions,
            excerpt,
            pairs,
            outline,
        })
    }

    fn refuse_contradictions(&self) -> Result<()> {
        let has_budget = matches!(self.length, Length::Budget(_));
        if has_budget {
            self.criteria.refuse_throughput(
                "the parts of the trace that --budget sends do not have its rate",
            )?;
        }
        if !self.stored_baselines.is_empty() && has_budget {
            return Err(Error::input(
                "--budget runs the baseline. Give its URL, or check the slice.parquet in the \
                 folder of \
                 those runs, without --budget",
            ));
        }
        if !self.stored_baselines.is_empty() && self.quality_file.is_some() {
            return Err(Error::input(
                "--quality asks both servers. Give the baseline's URL",
            ));
        }
        let load = &self.traffic.load;
        if load.concurrency().is_some() && load.duration.is_some() {
            return Err(Error::input(
                "with --concurrency and --duration each side would serve other requests. Use \
                 --limit in place of --duration",
            ));
        }
        let models =
            |server: &ServerSetup| (server.target.model.clone(), server.target.model_map.clone());
        for (_, candidate) in &self.candidates {
            if self.shares_the_baselines_address(candidate)
                && self.baseline.as_ref().map(models) == Some(models(candidate))
            {
                return Err(servers::one_server());
            }
        }
        Ok(())
    }

    fn starts_servers(&self) -> bool {
        self.setups().any(|server| server.host.is_some())
    }

    /// Whether only the models that they are asked for can tell the two sides apart.
    fn shares_the_baselines_address(&self, candidate: &ServerSetup) -> bool {
        let Some(baseline) = &self.baseline else {
            return false;
        };
        // Two servers can take turns at one address only if each has its own commands.
        let take_turns = match (&baseline.host, &candidate.host) {
            (Some(one), Some(other)) => one.name_prefix != other.name_prefix,
            _ => false,
        };
        !take_turns && baseline.target.reaches_same_server(&candidate.target)
    }
}

/// A checksum of what is sent. Class rules and SLOs can change that, and tolerances cannot.
fn checksum_of(prepared: &Prepared) -> String {
    let schedule = &prepared.workload.schedule;
    let mut schedules = vec![schedule.clone()];
    if let Some(excerpt) = &prepared.excerpt {
        schedules.extend((0..excerpt.parts.len()).map(|part| excerpt.cut(schedule, part)));
    }
    let mut checksum = 0;
    for schedule in &schedules {
        checksum = seed::mix(checksum, schedule.entries.len() as u64);
        for (_, row, demand) in schedule.sendable() {
            let facts = [
                seed::of_text(&row.class),
                row.shape.stream.into(),
                demand.output.into(),
            ];
            checksum = facts.into_iter().fold(checksum, seed::mix);
        }
    }
    format!("{checksum:016x}")
}
