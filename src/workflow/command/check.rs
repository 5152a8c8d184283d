//! `tailgate check`: runs a trace on a baseline and a candidate, and gives a verdict.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::setup::{FolderOptions, ServerSetup};
use crate::analysis::{BySide, CaveatKind, Criteria, Measured, Side, Verdict};
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::net::signal::Flag;
use crate::replay::{EvalSet, Workload};
use crate::trace::Loss;
use crate::workflow::check::budget::{self, Budget, WithinBudget};
use crate::workflow::check::excerpt::Excerpt;
use crate::workflow::check::policy::Repeats;
use crate::workflow::check::servers::{self, Questions, Server, Servers};
use crate::workflow::check::{Check, stored_baselines};
use crate::workflow::outline::warn_of_losses;
use crate::workflow::results_folder::FolderCommand;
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
    /// The baseline has no server if its runs are stored. In a dry run, both sides may have none.
    pub servers: BySide<Option<ServerSetup>>,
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
        let prepared = self.prepare(watcher)?;
        let checksums = vec![
            ("trace", prepared.trace_checksum),
            (
                "stored baseline",
                prepared
                    .stored_baselines
                    .iter()
                    .map(|run| run.checksum.as_str())
                    .collect(),
            ),
        ];
        let inputs = [self.traffic.inputs(), self.stored_baselines.clone()].concat();
        let (folder, reports) = out.claim(FolderCommand::Check, checksums, &inputs)?;
        for line in &prepared.outline {
            watcher.say(line);
        }

        let interrupt = Flag::set_by_signal()?;
        let starts_servers = self.starts_servers();
        let share_an_address = self.share_an_address();
        let sides = BySide::from_fn(|side| {
            let ServerSetup {
                target,
                options,
                host,
            } = self.servers[side].take()?;
            let host = host.map(|host| host.logging_to(Some(out.path.join(format!("{side}.log")))));
            Some(Server::new(
                side,
                RealServer::new(target, watcher, &interrupt),
                options,
                host,
            ))
        });
        let check = Check {
            workload: prepared.workload,
            servers: Servers {
                sides,
                overflow: self.traffic.overflow,
                share_an_address,
                questions: prepared.questions,
                criteria: &self.criteria,
                watcher,
            },
            allows_overload: self.allows_overload
                || self
                    .criteria
                    .accepted
                    .contains(&CaveatKind::BaselineOverloaded),
            out: &folder,
        };
        let report = match self.length {
            Length::Repeats(repeats) => {
                check
                    .run(Repeats(repeats), prepared.stored_baselines)
                    .await?
            }
            Length::Budget(total) => {
                let elapsed = || began.elapsed();
                let budget = Budget::new(total, starts_servers, &elapsed);
                interrupt.set_at(began + budget.deadline);
                let excerpt = prepared.excerpt.expect("a budget has an excerpt");
                check
                    .run(WithinBudget::new(budget, excerpt), Vec::new())
                    .await?
            }
        };
        watcher.say(&format!(
            "The runs and reports are in {}; open report.html there.",
            out.path.display()
        ));
        reports.deliver_into(folder.begin()?, &report, watcher)?;
        Ok(report.verdict)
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
        stored_baselines::refuse_unpaired(&stored, &workload.schedule)?;

        let (outline, excerpt) = match self.length {
            Length::Repeats(repeats) => {
                warn_of_losses(&workload.schedule, &self.criteria, watcher);
                let sides = if stored.is_empty() { 2 } else { 1 };
                (Repeats(repeats).outline(&workload.schedule, sides), None)
            }
            Length::Budget(total) => {
                let excerpt = Excerpt::of(
                    &workload.schedule,
                    total,
                    self.max_in_flight,
                    &self.criteria,
                );
                warn_of_losses(&excerpt.latency, &self.criteria, watcher);
                workload.schedule = excerpt.whole_replies.clone();
                (budget::outline(&excerpt.coverage), Some(excerpt))
            }
        };
        Ok(Prepared {
            workload,
            trace_checksum: source.checksum(),
            stored_baselines: stored,
            questions,
            excerpt,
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
            return Err(Error::input("--budget runs the baseline. Give its URL"));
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
        let models = BySide::from_fn(|side| {
            self.servers[side]
                .as_ref()
                .map(|server| (&server.target.model, &server.target.model_map))
        });
        if self.share_an_address() && models.baseline == models.candidate {
            return Err(servers::one_server());
        }
        Ok(())
    }

    fn starts_servers(&self) -> bool {
        Side::BOTH.iter().any(|side| {
            self.servers[*side]
                .as_ref()
                .is_some_and(|server| server.host.is_some())
        })
    }

    /// Whether only the models that they are asked for can tell the two sides apart.
    fn share_an_address(&self) -> bool {
        let BySide {
            baseline: Some(baseline),
            candidate: Some(candidate),
        } = &self.servers
        else {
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
