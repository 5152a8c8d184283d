//! Gathers the requests of a table into tasks. A run's rows name their task; a recording's are
//! linked here.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::sample::{Category, Stored, Task};
use crate::spill::{self, SpillVec};
use crate::trace::sessions::{Linker, Relation};
use crate::trace::{Name, Reason, Row, VERSION_BEFORE_TASKS, key_in_copy};

/// Turns are counted as 1, 2, 3 to 4, 5 to 8, 9 to 16, and later.
pub const TURN_GROUPS: usize = 6;

/// One request of a task.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Member {
    /// Equal for the same task in any run of a trace.
    pub task: u64,
    pub start_us: i64,
    pub end_us: i64,
    /// The request's index among the table's samples.
    pub index: u32,
    category: u32,
    /// In a run's first request of a task: how many it should have.
    expected: u32,
    is_first: u8,
    has_failed: u8,
    is_timed: u8,
    /// The request failed when it was recorded, and its client sent it again.
    is_left_out: u8,
    made_calls: u8,
    padding: [u8; 7],
}

#[derive(Clone, Default)]
pub struct TaskTotals {
    /// How many of the tasks that were timed had each number of requests.
    pub by_requests: BTreeMap<u32, u64>,
    pub failed: usize,
    pub unmeasured: usize,
    pub took_us: i64,
    /// The time in which a request of the task was open.
    pub on_server_us: i64,
    pub has_long_tasks: bool,
    /// For each group of turns, the requests for which the server gave a cached count.
    pub by_turn: [TurnTotals; TURN_GROUPS],
    /// For each group of turns, the requests for which the server gave no cached count.
    uncounted_by_turn: [TurnTotals; TURN_GROUPS],
}

#[derive(Clone, Copy, Default)]
pub struct TurnTotals {
    pub requests: u64,
    pub cached_tokens: u64,
    pub input_tokens: u64,
}

impl TaskTotals {
    fn add(&mut self, task: Task, requests: u32, on_server_us: i64) {
        self.has_long_tasks |= requests > 1;
        match task {
            Task::None => {}
            Task::Unmeasured => self.unmeasured += 1,
            Task::Failed => self.failed += 1,
            Task::Took(us) => {
                *self.by_requests.entry(requests).or_default() += 1;
                self.took_us = self.took_us.saturating_add(us);
                self.on_server_us = self.on_server_us.saturating_add(on_server_us);
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (requests, tasks) in &other.by_requests {
            *self.by_requests.entry(*requests).or_default() += tasks;
        }
        self.failed += other.failed;
        self.unmeasured += other.unmeasured;
        self.took_us = self.took_us.saturating_add(other.took_us);
        self.on_server_us = self.on_server_us.saturating_add(other.on_server_us);
        self.has_long_tasks |= other.has_long_tasks;
        for (sum, turns) in self.by_turn.iter_mut().zip(&other.by_turn) {
            sum.requests += turns.requests;
            sum.cached_tokens += turns.cached_tokens;
            sum.input_tokens += turns.input_tokens;
        }
    }
}

#[derive(Default)]
pub struct Tasks {
    /// Without the warm-up.
    pub classes: BTreeMap<Name, TaskTotals>,
    /// Requests whose prompts hold an earlier reply, and those of them whose parent is known.
    pub follow_ups: usize,
    pub linked: usize,
    /// The longest of those with several requests: its time, and its `Member::task`.
    pub slowest: Option<(i64, u64)>,
    members: SpillVec<Member>,
    has_tool_results: bool,
    /// A reply says that it called a tool, or a request names its session.
    shows_ends: bool,
}

impl Tasks {
    /// A client that sums up its history starts a prompt that nothing links to the turn before.
    /// Whether a task ends there or goes on is then unknown.
    pub fn have_unknown_ends(&self) -> bool {
        self.has_tool_results && !self.shows_ends
    }
    /// Whether any task of the class has more than one request. Otherwise a task's time is only its
    /// E2E.
    pub fn matter_in(&self, class: &str) -> bool {
        self.classes
            .get(class)
            .is_some_and(|totals| totals.has_long_tasks)
    }

    /// Adds each request's `added_us` to the time of its task in `samples`, and gives a copy of the
    /// totals. Requests that ran side by side count by their share of the time on the server.
    pub fn with_added_time(
        &self,
        samples: &mut SpillVec<Stored>,
        categories: &[(Category, usize)],
    ) -> Self {
        #[derive(Default)]
        struct Sums {
            first: Option<usize>,
            e2e_us: i64,
            added_us: i64,
        }
        let read = |stored: Stored| stored.with(&categories[stored.category as usize].0);
        let mut tasks: foldhash::HashMap<u64, Sums> = Default::default();
        for member in self.members.iter() {
            let sums = tasks.entry(member.task).or_default();
            sums.e2e_us += member.end_us - member.start_us;
            sums.added_us += read(samples.get(member.index as usize)).added_us;
            if member.is_first == 1 {
                sums.first = Some(member.index as usize);
            }
        }
        let by_first: foldhash::HashMap<usize, Sums> = tasks
            .into_values()
            .filter_map(|sums| Some((sums.first?, sums)))
            .collect();
        samples.change(0..samples.len(), |index, stored| {
            let sample = read(*stored);
            let Task::Took(us) = sample.task() else {
                return;
            };
            let added_us = by_first.get(&index).map_or(sample.added_us, |sums| {
                let on_the_path = (us as f64 / sums.e2e_us.max(1) as f64).min(1.0);
                (sums.added_us as f64 * on_the_path) as i64
            });
            *stored = stored.with_task(Task::Took(us + added_us).stored());
        });
        Self {
            classes: self.classes.clone(),
            members: self.members.iter().collect(),
            ..*self
        }
    }

    /// In order of arrival.
    pub fn members_of(&self, task: u64) -> impl Iterator<Item = Member> {
        self.members
            .iter()
            .filter(move |member| member.task == task && member.is_left_out == 0)
    }
}

/// Where a row stands in its session.
struct Position {
    task_start_id: u64,
    is_first: bool,
    turn: u32,
    is_linked: bool,
}

#[derive(Default)]
pub struct TasksBuilder {
    tasks: Tasks,
    linker: Linker,
    /// By the number of the category.
    totals: Vec<TaskTotals>,
}

impl TasksBuilder {
    /// Rows come in order of arrival. Gives what is known so far of the task that the row starts.
    pub fn push(&mut self, row: &Row, index: usize, category: u32) -> Task {
        if self.totals.len() <= category as usize {
            self.totals
                .resize(category as usize + 1, TaskTotals::default());
        }
        let is_of_run = row.run.lag_us.is_some()
            || row.run.planned_output_tokens.is_some()
            || row.run.reason.is_some();
        if is_of_run && row.run.replay_version <= Some(VERSION_BEFORE_TASKS) {
            return Task::Unmeasured;
        }
        let shape = &row.shape;
        self.tasks.has_tool_results |= row.answers_calls();
        self.tasks.shows_ends |= shape.made_calls || shape.session.is_some();
        let position = if is_of_run {
            position_in_run(row)
        } else {
            self.link(row)
        };
        // A comparison reads a recording without the sizes of its parts, and without the hashes
        // that link it.
        if row.has_history() && (is_of_run || !row.shape.part_bytes.is_empty()) {
            self.tasks.follow_ups += 1;
            self.tasks.linked +=
                usize::from(position.as_ref().is_some_and(|position| position.is_linked));
        }
        let totals = &mut self.totals[category as usize];
        add_turn(
            totals,
            row,
            position.as_ref().map_or(1, |position| position.turn),
        );
        let stands_alone = row.run.task_requests == Some(1) && !row.answers_calls();
        let position = if stands_alone { None } else { position };
        let Some(position) = position else {
            let task = if row.failed() {
                Task::Failed
            } else if shape.made_calls {
                Task::Unmeasured
            } else if row.succeeded() {
                row.served.e2e_us.map_or(Task::None, Task::Took)
            } else {
                Task::None
            };
            totals.add(task, 1, row.served.e2e_us.unwrap_or(0));
            return task;
        };
        // A first request that answers calls belongs to a task whose start the table lacks.
        let keeps_time = if position.is_first {
            !row.answers_calls()
        } else {
            !is_of_run || row.shape.delay_us.is_some()
        };
        let was_cut = row.run.reason.is_some() && !row.failed();
        self.tasks.members.push(Member {
            task: key_in_copy(position.task_start_id, row.copy),
            start_us: row.arrival.0,
            end_us: row.arrival.0 + row.served.e2e_us.unwrap_or(0),
            index: index as u32,
            category,
            expected: if is_of_run {
                row.run.task_requests.unwrap_or(0)
            } else {
                0
            },
            is_first: position.is_first.into(),
            has_failed: row.failed().into(),
            is_timed: (keeps_time && !was_cut && row.served.e2e_us.is_some()).into(),
            is_left_out: (row.run.reason == Some(Reason::SourceFailed)).into(),
            made_calls: shape.made_calls.into(),
            padding: [0; 7],
        });
        Task::None
    }

    /// `None` for a row that can have no parent and be none.
    fn link(&mut self, row: &Row) -> Option<Position> {
        let shape = &row.shape;
        let has_keys = !shape.reply_keys.is_empty() || !shape.parent_keys.is_empty();
        if !has_keys
            && shape
                .reply_hash
                .or(shape.session)
                .or(shape.parent_id)
                .is_none()
            && !row.has_history()
        {
            return None;
        }
        let link = self.linker.add(row);
        Some(Position {
            task_start_id: link.task_start_id,
            is_first: link.starts_task(),
            turn: link.turn,
            is_linked: !matches!(link.relation(), Relation::None | Relation::EarlierReply),
        })
    }

    /// Writes each task's time into the sample of its first request.
    pub fn finish(
        mut self,
        stored: &mut SpillVec<Stored>,
        categories: &[(Category, usize)],
    ) -> Tasks {
        let members = spill::sorted(std::mem::take(&mut self.tasks.members).drain(), |member| {
            member.task
        });
        let mut results: SpillVec<[i64; 2]> = SpillVec::default();
        let mut unread = members.iter().peekable();
        let mut of_task: Vec<Member> = Vec::new();
        while let Some(next) = unread.next() {
            let rest = std::iter::from_fn(|| unread.next_if(|member| member.task == next.task));
            of_task.clear();
            of_task.extend(std::iter::once(next).chain(rest));
            let Some(first) = of_task
                .iter()
                .find(|member| member.is_first != 0 && member.is_left_out == 0)
            else {
                continue;
            };
            let (task, on_server_us) = measure(first, &of_task);
            let requests = of_task
                .iter()
                .filter(|member| member.is_left_out == 0)
                .count() as u32;
            self.totals[first.category as usize].add(task, requests, on_server_us);
            if let Task::Took(us) = task
                && requests > 1
                && !categories[first.category as usize].0.warmup
            {
                self.tasks.slowest = self.tasks.slowest.max(Some((us, first.task)));
            }
            results.push([first.index.into(), task.stored()]);
        }
        drop(unread);
        let mut results = spill::sorted(results.drain(), |[index, _]| *index)
            .drain()
            .peekable();
        let first = results
            .peek()
            .map_or(stored.len(), |[index, _]| *index as usize);
        stored.change(first..stored.len(), |index, sample| {
            if let Some([_, task]) = results.next_if(|[of, _]| *of as usize == index) {
                *sample = sample.with_task(task);
            }
        });
        for (totals, (category, _)) in self
            .totals
            .iter()
            .zip(categories)
            .filter(|(_, (category, _))| !category.warmup)
        {
            let class = self
                .tasks
                .classes
                .entry(category.class.clone())
                .or_default();
            class.merge(totals);
            if category.omits_zero_cache_count {
                class.merge(&TaskTotals {
                    by_turn: totals.uncounted_by_turn,
                    ..TaskTotals::default()
                });
            }
        }
        Tasks {
            members,
            ..self.tasks
        }
    }
}

fn position_in_run(row: &Row) -> Option<Position> {
    let turn = row.run.session_turn?;
    let start = row.shape.task_start_id;
    Some(Position {
        task_start_id: start.unwrap_or(row.id),
        is_first: start.is_none(),
        turn,
        is_linked: turn > 1 || start.is_some(),
    })
}

fn add_turn(totals: &mut TaskTotals, row: &Row, turn: u32) {
    if !row.succeeded() {
        return;
    }
    let Some(input) = row.served.input_tokens else {
        return;
    };
    let (groups, cached) = match row.served.cached_tokens {
        Some(cached) if cached > input => return,
        Some(cached) => (&mut totals.by_turn, cached),
        None => (&mut totals.uncounted_by_turn, 0),
    };
    let group = (turn
        .saturating_sub(1)
        .checked_ilog2()
        .map_or(0, |power| power as usize + 1))
    .min(TURN_GROUPS - 1);
    let sum = &mut groups[group];
    sum.requests += 1;
    sum.cached_tokens += u64::from(cached);
    sum.input_tokens += u64::from(input);
}

/// A task's result, and the time in which any of its requests was open. `members` are in order of
/// arrival.
fn measure(first: &Member, members: &[Member]) -> (Task, i64) {
    let mut sent = members.iter().filter(|member| member.is_left_out == 0);
    let mut end_us = first.start_us;
    let mut on_server_us = 0;
    for member in sent.clone() {
        on_server_us += (member.end_us - member.start_us.max(end_us)).max(0);
        end_us = end_us.max(member.end_us);
    }
    // A real client sends a failed request again, and a replay does not.
    let is_of_run = first.expected > 0;
    let has_failed = sent
        .clone()
        .any(|member| member.has_failed != 0 && (is_of_run || member.end_us == end_us));
    // The client went on after such a reply, with a request that the table lacks or could not link.
    let ends_on_a_call = sent
        .clone()
        .next_back()
        .is_some_and(|last| last.made_calls != 0);
    let is_whole = !ends_on_a_call
        && members.len() >= first.expected as usize
        && sent.all(|member| member.is_timed != 0);
    let task = if has_failed {
        Task::Failed
    } else if is_whole {
        Task::Took(end_us - first.start_us)
    } else {
        Task::Unmeasured
    };
    (task, on_server_us)
}
