//! The replicas of one model behind their router, in virtual time. They are one pool, or one that
//! prefills and one that decodes. Both a prediction and a fit drive this.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::autoscaler::{self, Autoscaler, Scaling};
use super::costs::FrontEnd;
use super::engine::{Engine, Event, Job, Served};
use super::router::{Rank, Router, Routing};
use crate::seed;
use crate::sim::Settings;
use crate::units::micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModelledFleet {
    /// The replicas that decode. Without `prefill_replicas` they prefill too.
    pub replicas: u32,
    pub prefill_replicas: u32,
    pub router: Router,
}

impl Default for ModelledFleet {
    fn default() -> Self {
        Self::new(1, Router::RoundRobin)
    }
}

impl ModelledFleet {
    pub fn new(replicas: u32, router: Router) -> Self {
        Self {
            replicas,
            prefill_replicas: 0,
            router,
        }
    }

    pub fn is_split(self) -> bool {
        self.prefill_replicas > 0
    }

    /// The fleet with so many more replicas in each of its pools.
    pub fn plus(self, replicas: u32) -> Self {
        Self {
            replicas: self.replicas + replicas,
            prefill_replicas: self.prefill_replicas + replicas * u32::from(self.is_split()),
            ..self
        }
    }

    pub fn holds(self, other: Self) -> bool {
        self.replicas >= other.replicas && self.prefill_replicas >= other.prefill_replicas
    }
}

/// What happens to a fleet's replicas during a run.
#[derive(Clone, Copy, Debug, Default)]
pub enum Change {
    #[default]
    None,
    /// Each pool loses a replica with its cache, and the clients send its requests again.
    LossAt(i64),
    /// This is for a fleet that is not split.
    Autoscaling(Scaling),
}

/// What became of a request.
#[derive(Clone, Copy, Default)]
pub struct Ended {
    pub client: usize,
    pub is_refused: bool,
    pub generated: u32,
    pub cached_tokens: u32,
    pub first_token_us: Option<i64>,
    pub longest_gap_us: i64,
    /// At its first token, the requests that ran on its rank and their tokens.
    pub load: [u32; 2],
    /// The replica that read its prompt.
    pub replica: usize,
}

/// Of two events at the same time, the variant that is listed first happens first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ClockEvent {
    Loss,
    Scale,
    /// This holds a replica, the next two a client, and the last two a rank.
    Started(usize),
    Queued(usize),
    ClientLeaves(usize),
    StepEnds(usize),
    StepBegins(usize),
}

/// A job's client has this bit set for a request's further sequences.
const FURTHER_SEQUENCE: usize = 1 << (usize::BITS - 1);

struct Open {
    job: Job<usize>,
    sequences: u32,
    rank: usize,
    /// Set until the job is queued at its rank.
    arriving_load: Option<u64>,
    so_far: Ended,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Serving,
    /// It gets no more requests.
    Stopped,
}

struct Replica {
    state: State,
    only_prefills: bool,
    front_end: FrontEnd,
}

#[derive(Clone, Default)]
struct Stepping {
    /// Whether a step's beginning or end is on the clock. The first of the ranks that are in step
    /// has this for all of them.
    is_busy: bool,
    has_begun: bool,
    /// The requests that leave before the next step.
    leaving: Vec<usize>,
}

pub struct Fleet<'a> {
    settings: &'a Settings,
    replicas: Vec<Replica>,
    ranks: Vec<Rank>,
    stepping: Vec<Stepping>,
    decode: Routing,
    prefill: Routing,
    autoscaler: Option<Autoscaler>,
    clock_events: BinaryHeap<Reverse<(i64, ClockEvent)>>,
    /// Boxed, since an overloaded fleet has many and a growing map keeps much room unused.
    open: HashMap<usize, Box<Open>>,
    now_us: i64,
    /// The open requests that have had no output yet.
    pub without_output: usize,
    /// The requests that have ended, for the caller to take.
    pub ended: Vec<Ended>,
    /// Under an autoscaler, the replicas that are paid for in each of its periods.
    pub paid_replicas: Vec<u32>,
}

impl<'a> Fleet<'a> {
    pub fn new(settings: &'a Settings, size: ModelledFleet, change: Change) -> Self {
        let mut fleet = Self {
            settings,
            replicas: Vec::new(),
            ranks: Vec::new(),
            stepping: Vec::new(),
            decode: Routing::new(size.router),
            prefill: Routing::new(size.router),
            autoscaler: None,
            clock_events: BinaryHeap::new(),
            open: HashMap::default(),
            now_us: 0,
            without_output: 0,
            ended: Vec::new(),
            paid_replicas: Vec::new(),
        };
        for number in 0..size.replicas + size.prefill_replicas {
            let replica = fleet.add_replica(number >= size.replicas);
            fleet.start_serving(replica);
        }
        match change {
            Change::None => {}
            Change::LossAt(at_us) => fleet.schedule(at_us, ClockEvent::Loss),
            Change::Autoscaling(scaling) => {
                fleet.autoscaler = Some(Autoscaler::new(scaling, size.replicas));
                fleet.schedule(autoscaler::PERIOD_US, ClockEvent::Scale);
            }
        }
        fleet
    }

    fn schedule(&mut self, at_us: i64, event: ClockEvent) {
        self.clock_events.push(Reverse((at_us, event)));
    }

    fn ranks_of(&self, replica: usize) -> Range<usize> {
        let each = self.settings.ranks as usize;
        replica * each..(replica + 1) * each
    }

    fn replica_of(&self, rank: usize) -> usize {
        rank / self.settings.ranks as usize
    }

    /// The ranks that take their steps together with this one.
    fn in_step_with(&self, rank: usize) -> Range<usize> {
        if self.settings.ranks_in_step {
            self.ranks_of(self.replica_of(rank))
        } else {
            rank..rank + 1
        }
    }

    fn add_replica(&mut self, only_prefills: bool) -> usize {
        for _ in 0..self.settings.ranks {
            let mut settings = self.settings.clone();
            if !self.ranks.is_empty() {
                settings.seed = seed::mix(settings.seed, self.ranks.len() as u64);
            }
            if only_prefills {
                settings.costs = settings.costs.without_decoding();
                settings.slots = usize::MAX;
            }
            self.ranks.push(Rank {
                engine: Engine::new(settings),
                open: 0,
                arriving_load: 0,
            });
            self.stepping.push(Stepping::default());
        }
        self.replicas.push(Replica {
            state: State::Starting,
            only_prefills,
            front_end: FrontEnd::default(),
        });
        self.replicas.len() - 1
    }

    fn pool(&mut self, only_prefills: bool) -> &mut Routing {
        if only_prefills {
            &mut self.prefill
        } else {
            &mut self.decode
        }
    }

    fn start_serving(&mut self, replica: usize) {
        if self.replicas[replica].state == State::Starting {
            self.replicas[replica].state = State::Serving;
            self.pool(self.replicas[replica].only_prefills)
                .serving
                .push(replica);
        }
    }

    fn stop_serving(&mut self, replica: usize) {
        self.replicas[replica].state = State::Stopped;
        self.pool(self.replicas[replica].only_prefills)
            .remove(replica);
        for rank in self.ranks_of(replica) {
            self.ranks[rank].engine.forget_prefixes();
        }
    }

    /// The job's client must be unique among the open requests.
    pub fn send(&mut self, now_us: i64, job: Job<usize>, sequences: u32) {
        self.now_us = now_us;
        let client = job.client;
        let open = Open {
            job,
            sequences,
            rank: 0,
            arriving_load: None,
            so_far: Ended {
                client,
                ..Ended::default()
            },
        };
        self.open.insert(client, Box::new(open));
        self.without_output += 1;
        self.route(client);
    }

    pub fn hang_up_at(&mut self, at_us: i64, client: usize) {
        self.schedule(at_us, ClockEvent::ClientLeaves(client));
    }

    fn route(&mut self, client: usize) {
        let open = self.open.get_mut(&client).expect("it is open");
        let pool = if open.job.is_prefilled || self.prefill.serving.is_empty() {
            &mut self.decode
        } else {
            &mut self.prefill
        };
        open.rank = pool.choose(&self.ranks, self.settings, &open.job);
        let rank = &mut self.ranks[open.rank];
        rank.open += 1;
        rank.arriving_load += *open
            .arriving_load
            .insert(rank.engine.routing_load_of(&open.job));
        let (costs, tokens) = (&self.settings.costs, open.job.prompt_tokens);
        let queued_us = if open.job.is_prefilled {
            self.now_us + (costs.transfer_per_1000_tokens_ms * f64::from(tokens)) as i64
        } else {
            open.so_far.replica = open.rank / self.settings.ranks as usize;
            let front_end = &mut self.replicas[open.so_far.replica].front_end;
            front_end.pass(costs, self.now_us, tokens)
        };
        self.schedule(queued_us, ClockEvent::Queued(client));
    }

    /// Takes a request off its rank's counts.
    fn leave_rank(&mut self, client: usize) -> &mut Open {
        let open = self.open.get_mut(&client).expect("it is open");
        let rank = &mut self.ranks[open.rank];
        rank.open -= 1;
        rank.arriving_load -= open.arriving_load.take().unwrap_or(0);
        open
    }

    /// Lets time pass until some request has ended, and gives that time. Gives `None` if none ends
    /// before `until_us`.
    pub fn advance(&mut self, until_us: i64) -> Option<i64> {
        while self.ended.is_empty() {
            let &Reverse((at_us, event)) = self.clock_events.peek()?;
            if at_us >= until_us {
                return None;
            }
            self.clock_events.pop();
            self.now_us = at_us;
            match event {
                ClockEvent::Loss => self.lose_a_replica_of_each_pool(),
                ClockEvent::Scale => self.scale(),
                ClockEvent::Started(replica) => self.start_serving(replica),
                ClockEvent::Queued(client) => self.queue(client),
                ClockEvent::ClientLeaves(client) => match self.open.get(&client) {
                    Some(open) if open.arriving_load.is_some() => self.end(client, None),
                    Some(open) => self.stepping[open.rank].leaving.push(client),
                    None => {}
                },
                ClockEvent::StepEnds(rank) => self.end_step(rank),
                ClockEvent::StepBegins(rank) => self.begin_step(rank),
            }
        }
        Some(self.now_us)
    }

    fn queue(&mut self, client: usize) {
        let Some(open) = self.open.get_mut(&client) else {
            return;
        };
        let Some(load) = open.arriving_load.take() else {
            return;
        };
        let (rank, mut job, mut sequences) = (open.rank, open.job.clone(), open.sequences);
        self.ranks[rank].arriving_load -= load;
        if self.replicas[self.replica_of(rank)].only_prefills {
            (job.output_tokens, job.accepted_tokens, sequences) = (1, 0, 1);
        }
        let first = self.in_step_with(rank).start;
        let engine = &mut self.ranks[rank].engine;
        if engine
            .submit_sequences(job, sequences, client | FURTHER_SEQUENCE)
            .is_err()
        {
            self.open
                .entry(client)
                .and_modify(|open| open.so_far.is_refused = true);
            self.end(client, None);
        } else if !self.stepping[first].is_busy {
            self.stepping[first].is_busy = true;
            self.schedule(self.now_us, ClockEvent::StepBegins(first));
        }
    }

    fn begin_step(&mut self, first: usize) {
        let mut last_end_us = None;
        for rank in self.in_step_with(first) {
            self.drop_leaving(rank);
            let end_us = self.ranks[rank].engine.begin_step(self.now_us);
            self.stepping[rank].has_begun = end_us.is_some();
            last_end_us = last_end_us.max(end_us);
        }
        match last_end_us {
            Some(end_us) => self.schedule(end_us, ClockEvent::StepEnds(first)),
            None => self.stepping[first].is_busy = false,
        }
    }

    fn end_step(&mut self, first: usize) {
        for rank in self.in_step_with(first) {
            if self.stepping[rank].has_begun {
                self.end_step_of(rank);
            }
        }
        if self.ended.is_empty() {
            self.begin_step(first);
        } else {
            // Requests that are sent in answer to this step's replies can still join the next.
            self.schedule(self.now_us, ClockEvent::StepBegins(first));
        }
    }

    fn end_step_of(&mut self, rank: usize) {
        let only_prefills = self.replicas[self.replica_of(rank)].only_prefills;
        let engine = &mut self.ranks[rank].engine;
        let load = engine.load();
        let mut finished = Vec::new();
        engine.extend_step(self.now_us);
        engine.end_step(|event| match event {
            Event::Prefilled(served) => {
                if !only_prefills
                    && let Some(open) = self.open.get_mut(&served.job.client)
                    && open.so_far.first_token_us.is_none()
                {
                    open.so_far.first_token_us = served.first_token_us;
                    open.so_far.load = load;
                    self.without_output -= 1;
                }
            }
            Event::Finished(served) => finished.push(served),
        });
        for served in finished {
            let client = served.job.client;
            if client >= FURTHER_SEQUENCE {
                continue;
            }
            if !only_prefills {
                self.end(client, Some(served));
            } else if self.stepping[rank].leaving.contains(&client) {
                self.end(client, None);
            } else {
                let open = self.leave_rank(client);
                open.job.is_prefilled = true;
                open.so_far.cached_tokens = served.cached_tokens;
                self.route(client);
            }
        }
        self.drop_leaving(rank);
    }

    fn drop_leaving(&mut self, rank: usize) {
        let leaving = std::mem::take(&mut self.stepping[rank].leaving);
        if leaving.is_empty() {
            return;
        }
        let has_left = |client: &usize| leaving.contains(&(client & !FURTHER_SEQUENCE));
        for served in self.ranks[rank].engine.cancel(has_left) {
            if served.job.client < FURTHER_SEQUENCE {
                self.end(served.job.client, Some(served));
            }
        }
    }

    fn end(&mut self, client: usize, served: Option<Served<usize>>) {
        let mut ended = self.leave_rank(client).so_far;
        self.open.remove(&client);
        self.without_output -= usize::from(ended.first_token_us.is_none());
        if let Some(served) = served.filter(|_| ended.first_token_us.is_some()) {
            (ended.generated, ended.longest_gap_us) = (served.generated, served.longest_gap_us);
            if !served.job.is_prefilled {
                ended.cached_tokens = served.cached_tokens;
            }
        }
        self.ended.push(ended);
    }

    fn clients_where(&self, holds: impl Fn(&Open) -> bool) -> Vec<usize> {
        let open = self.open.iter().filter(|(_, open)| holds(open));
        let mut clients = Vec::from_iter(open.map(|(client, _)| *client));
        clients.sort_unstable();
        clients
    }

    pub fn hang_up_on_all(&mut self) {
        let served = self
            .ranks
            .iter_mut()
            .flat_map(|rank| rank.engine.cancel(|_| true));
        let mut served: HashMap<usize, _> = served.map(|own| (own.job.client, own)).collect();
        for client in self.clients_where(|_| true) {
            self.end(client, served.remove(&client));
        }
    }

    fn lose_a_replica_of_each_pool(&mut self) {
        let pools = [&self.decode, &self.prefill].into_iter();
        let lost = Vec::from_iter(
            pools
                .filter(|pool| pool.serving.len() > 1)
                .map(|pool| pool.serving[0]),
        );
        for &replica in &lost {
            for rank in self.ranks_of(replica) {
                self.ranks[rank].engine.cancel(|_| true);
            }
            self.stop_serving(replica);
        }
        for client in self.clients_where(|open| lost.contains(&self.replica_of(open.rank))) {
            let was_leaving = self.stepping[self.open[&client].rank]
                .leaving
                .contains(&client);
            // A reply that never ends by itself needs its client to leave once more.
            if was_leaving {
                self.end(client, None);
                continue;
            }
            let open = self.leave_rank(client);
            open.job.is_prefilled = false;
            self.without_output += usize::from(open.so_far.first_token_us.take().is_some());
            self.route(client);
        }
    }

    fn scale(&mut self) {
        let is_wanted = |replica: &usize| self.replicas[*replica].state != State::Stopped;
        let is_draining = |replica: &usize| {
            !is_wanted(replica)
                && self.ranks[self.ranks_of(*replica)]
                    .iter()
                    .any(|rank| rank.open > 0)
        };
        let replicas = Vec::from_iter((0..self.replicas.len()).filter(is_wanted));
        let draining = (0..self.replicas.len()).filter(is_draining).count();
        self.paid_replicas.push((replicas.len() + draining) as u32);

        let autoscaler = self.autoscaler.as_mut().expect("it has set this event");
        let wanted = autoscaler.decide(self.open.len(), replicas.len() as u32) as usize;
        let started_us = self.now_us + micros(autoscaler.scaling.startup);
        for _ in replicas.len()..wanted {
            let replica = self.add_replica(false);
            self.schedule(started_us, ClockEvent::Started(replica));
        }
        // The newest go first, as in Kubernetes.
        for &replica in replicas.iter().skip(wanted) {
            self.stop_serving(replica);
        }
        self.schedule(self.now_us + autoscaler::PERIOD_US, ClockEvent::Scale);
    }
}
