//! `watch`: follows two growing sides, and compares them until the verdict is certain.

mod state;
mod window;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use self::state::State;
use self::window::Window;
use super::Watcher;
use super::reports::Reports;
use super::sides::Sides;
use crate::analysis::{BySide, CaveatDetail, Criteria, Finding, Looks, Report, Side, Verdict};
use crate::error::{Error, Result};
use crate::import::Follower;
use crate::net::listen::Listeners;
use crate::net::server::{self, ServeOptions};
use crate::net::signal::Flag;
use crate::net::{self};
use crate::units::{count, counted};

const POLL_EVERY: Duration = Duration::from_secs(1);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(75);

/// So many different warnings are given, and then no more.
const MOST_WARNINGS: usize = 100;

pub struct Options {
    pub sides: Sides,
    pub criteria: Criteria,
    pub limit: Option<Duration>,
    /// It ends by itself only once the candidate's requests span this long.
    pub least: Duration,
    pub listen: Option<SocketAddr>,
    /// How long the last state is still served.
    pub linger: Duration,
    pub reports: Reports,
}

struct Watch<'a> {
    sides: &'a Sides,
    /// Each input, with the sides that it has.
    inputs: Vec<(Follower, Vec<Side>)>,
    windows: BySide<Window>,
    looks: Looks,
    warnings: HashSet<String>,
    /// The latest reason why a file gave no rows.
    problem: Option<Error>,
}

impl<'a> Watch<'a> {
    fn new(sides: &'a Sides) -> Result<Self> {
        sides.refuse_overlap()?;
        let follow = |own: Vec<Side>| {
            let path = &sides.paths[own[0]][0];
            Ok((Follower::new(path, sides.options_for_all_rows())?, own))
        };
        let inputs = if sides.is_split() {
            vec![Side::BOTH.to_vec()]
        } else {
            Side::BOTH.map(|side| vec![side]).into()
        };
        Ok(Self {
            sides,
            inputs: inputs.into_iter().map(follow).collect::<Result<_>>()?,
            windows: BySide::default(),
            looks: Looks::default(),
            warnings: HashSet::new(),
            problem: None,
        })
    }

    fn poll(&mut self, watcher: &dyn Watcher) -> Result<BySide<usize>> {
        let selectors = BySide::from_fn(|side| self.sides.selector(side));
        for (follower, own) in &mut self.inputs {
            let mut checked = Ok(());
            follower.poll(&mut |row, reading| {
                if checked.is_ok() {
                    checked = selectors.baseline.check(row);
                }
                (own.iter())
                    .for_each(|side| self.windows[*side].add(row, reading, &selectors[*side]));
            })?;
            checked?;
            for problem in follower.problems.drain(..) {
                let warning = format!("warning: {problem}");
                if self.warnings.len() < MOST_WARNINGS && self.warnings.insert(warning.clone()) {
                    watcher.say(&warning);
                }
                self.problem = Some(problem);
            }
        }
        Ok(BySide::from_fn(|side| self.windows[side].requests))
    }

    /// `None` if a side has no request that could be compared yet.
    fn look(&mut self, criteria: &Criteria, share: f64, is_last: bool) -> Result<Option<Report>> {
        let mut arrivals = BySide::from_fn(|side| self.windows[side].settled_arrivals());
        // Two mirrors are compared request by request, and so over the same time.
        if self.windows.baseline.is_of_a_mirror() {
            let start = *arrivals.baseline.start().max(arrivals.candidate.start());
            let end = *arrivals.baseline.end().min(arrivals.candidate.end());
            arrivals = BySide::from_fn(|_| start..=end);
        }
        let recordings = BySide::from_fn(|side| {
            let (selector, name) = (self.sides.selector(side), self.sides.name(side));
            self.windows[side].recording(&arrivals[side], &selector, name)
        });
        if Side::BOTH
            .iter()
            .any(|side| recordings[*side].measured.rows.len() == 0)
        {
            return Ok(None);
        }
        let criteria = Criteria {
            look: Some(share),
            ..criteria.clone()
        };
        match self
            .sides
            .compare(BySide::from_fn(|side| &recordings[side]), &criteria)
        {
            // A class that an SLO or a tolerance names may still come.
            Err(error) if !is_last => {
                self.problem = Some(error);
                Ok(None)
            }
            compared => compared.map(Some),
        }
    }

    fn nothing_to_compare(&mut self, requests: BySide<usize>) -> Error {
        let side = if requests.baseline < requests.candidate {
            Side::Baseline
        } else {
            Side::Candidate
        };
        self.problem.take().unwrap_or_else(|| {
            Error::runtime(format!(
                "no verdict: the {side}, {}, had {}. Check its path and its conditions",
                self.sides.name(side),
                counted(requests[side], "request")
            ))
        })
    }
}

fn finds_silence(report: &Report) -> bool {
    (report.caveats.iter()).any(|own| matches!(own.detail, CaveatDetail::Live(Finding::Silent(_))))
}

fn locked(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(address: SocketAddr, state: Arc<Mutex<State>>) -> Result<SocketAddr> {
    let (listener, address) = Listeners::default().listen(address)?;
    let listener = tokio::net::TcpListener::from_std(listener).map_err(net::cannot_start)?;
    let options = ServeOptions {
        client_timeout: Some(CLIENT_TIMEOUT),
        ..ServeOptions::default()
    };
    tokio::spawn(server::serve(listener, options, move |request, _| {
        std::future::ready(locked(&state).answer(request.uri().path()))
    }));
    Ok(address)
}

pub async fn run(options: Options, watcher: &dyn Watcher) -> Result<Verdict> {
    let stop = Flag::set_by_signal()?;
    let deadline = options
        .limit
        .and_then(|limit| Instant::now().checked_add(limit));
    let mut watch = Watch::new(&options.sides)?;
    options.reports.remove_earlier()?;
    let state = Arc::new(Mutex::new(State::default()));
    if let Some(address) = options.listen {
        watcher.say(&format!(
            "listening on http://{}",
            serve(address, state.clone())?
        ));
    }
    let [baseline, candidate] = Side::BOTH.map(|side| options.sides.name(side));
    watcher.say(&format!(
        "Watching candidate {candidate} against baseline {baseline}."
    ));
    // The share of a look that found the candidate silent, and the candidate's requests by then.
    let mut at_silence = None;
    let report = loop {
        let is_last = stop.is_set() || deadline.is_some_and(|end| Instant::now() >= end);
        // Reading and comparing block this thread, and S3 has a runtime of its own.
        let requests = tokio::task::block_in_place(|| watch.poll(watcher))?;
        locked(&state).requests = requests;
        let share = if is_last {
            Some(watch.looks.last())
        } else {
            let resumed = at_silence.take_if(|(_, before)| requests.candidate > *before);
            (watch.looks.next(requests)).or(resumed.map(|(share, _)| share))
        };
        if let Some(share) = share {
            let Some(report) = watch.look(&options.criteria, share, is_last)? else {
                if is_last {
                    return Err(watch.nothing_to_compare(requests));
                }
                continue;
            };
            let is_early = report.is_too_early(options.least);
            let is_certain = report.is_certain(share) && !is_early;
            at_silence = finds_silence(&report).then_some((share, requests.candidate));
            *locked(&state) = State {
                requests,
                looks: watch.looks.made,
                report: Some(report.clone()),
                is_finished: is_certain || is_last,
            };
            if is_certain || is_last {
                break report;
            }
            let [baseline, candidate] = Side::BOTH.map(|side| count(requests[side]));
            watcher.say(&format!(
                "{} after {baseline} and {candidate} requests: {}.",
                if is_early {
                    "Too early to tell"
                } else {
                    "Not certain"
                },
                report.headline
            ));
        }
        let next = Instant::now() + POLL_EVERY;
        let next = deadline.map_or(next, |end| end.min(next));
        let _ = tokio::time::timeout_at(next.into(), stop.wait()).await;
    };
    options.reports.deliver(&report, watcher)?;
    let _ = tokio::time::timeout(options.linger, stop.wait()).await;
    Ok(report.verdict.unwrap_or(Verdict::Inconclusive))
}
