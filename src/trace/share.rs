//! Picks a share of a trace that looks like the whole: whole sessions, balanced by class, work and
//! time.
//!
//! Sessions differ in size a hundredfold, so a draw by chance may send a third or twice the work
//! that was asked for. Here each class takes its large sessions first, evenly along the trace, and
//! smaller ones make up for what those were over or under. Nothing depends on how sessions are
//! numbered.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::name::Name;
use super::row::Row;
use super::rows::Rows;
use super::sessions::Link;
use crate::seed;
use crate::spill::{Cursor, SpillMap, SpillVec};

/// Requests, prompt tokens and output tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Work {
    requests: f64,
    input_tokens: f64,
    output_tokens: f64,
}

impl Work {
    pub fn of_request(input: u32, output: u32) -> Self {
        Self {
            requests: 1.0,
            input_tokens: input.into(),
            output_tokens: output.into(),
        }
    }

    /// The work of a row. A request that failed before any output is never replayed, so its tokens
    /// do not count.
    pub fn of(row: &Row) -> Self {
        match (row.asked_input(), row.asked_output().unwrap_or(0)) {
            (Some(input), output) if output > 0 || !row.failed() => Self::of_request(input, output),
            _ => Self::of_request(0, 0),
        }
    }

    /// This work's share of `whole`, in prompt or in output tokens, whichever is less.
    pub fn share_of(self, whole: Self) -> f64 {
        let share = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        let input = share(self.input_tokens, whole.input_tokens);
        let output = share(self.output_tokens, whole.output_tokens);
        match (input, output) {
            (Some(input), Some(output)) => input.min(output),
            (Some(only), None) | (None, Some(only)) => only,
            // Requests count only where there are no tokens.
            (None, None) => share(self.requests, whole.requests).unwrap_or(0.0),
        }
    }

    fn combine(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            requests: each(self.requests, other.requests),
            input_tokens: each(self.input_tokens, other.input_tokens),
            output_tokens: each(self.output_tokens, other.output_tokens),
        }
    }

    fn plus(self, other: Self, times: f64) -> Self {
        self.combine(other, |value, other| value + times * other)
    }

    fn over(self, whole: Self) -> Self {
        self.combine(
            whole,
            |part, whole| if whole > 0.0 { part / whole } else { 0.0 },
        )
    }

    fn dot(self, other: Self) -> f64 {
        self.combine(other, |a, b| a * b).size()
    }

    fn size(self) -> f64 {
        self.requests + self.input_tokens + self.output_tokens
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, work| sum.plus(work, 1.0))
    }
}

/// For each row, whether it is in the share. At least one is picked.
pub fn pick(rows: &Rows, links: &SpillVec<Link>, share: f64, seed: u64) -> Vec<bool> {
    let whole: Work = rows.iter().map(|row| Work::of(&row)).sum();
    let mut session_indexes: SpillMap<u32> = SpillMap::default();
    let mut session_of_row: SpillVec<u32> = SpillVec::default();
    // The work of each session as a share of the whole, in the order in which the sessions start.
    let mut sessions: SpillVec<Work> = SpillVec::default();
    let mut classes: BTreeMap<Name, Vec<u32>> = BTreeMap::new();
    for (row, link) in rows.iter().zip(links.iter()) {
        let work = Work::of(&row).over(whole);
        let session = session_indexes
            .recall(link.session)
            .unwrap_or(sessions.len() as u32);
        if session as usize == sessions.len() {
            session_indexes.insert(link.session, session);
            classes.entry(row.class).or_default().push(session);
            sessions.push(work);
        } else {
            sessions.set(
                session as usize,
                sessions.get(session as usize).plus(work, 1.0),
            );
        }
        session_of_row.push(session);
    }
    let mut picker = Picker {
        picked: vec![false; sessions.len()],
        sessions: sessions.cursor(),
        owed: Work::default(),
        rng: seed::rng(seed),
    };
    // The largest class goes last, since it can best make up for the rounding in the others.
    let mut classes: Vec<Vec<u32>> = classes.into_values().collect();
    classes.sort_by_key(Vec::len);
    classes
        .into_iter()
        .for_each(|members| picker.pick_from_class(members, share));
    picker.pick_at_least_one(&sessions);
    session_of_row
        .iter()
        .map(|session| picker.picked[session as usize])
        .collect()
}

struct Picker<'a> {
    sessions: Cursor<'a, Work>,
    picked: Vec<bool>,
    /// What the classes so far should have given, less what was picked.
    owed: Work,
    rng: ChaCha8Rng,
}

impl Picker<'_> {
    fn pick_from_class(&mut self, members: Vec<u32>, share: f64) {
        let mut left: Work = members
            .iter()
            .map(|session| self.sessions.get(*session as usize))
            .sum();
        self.owed = self.owed.plus(left, share);
        // Within a class its requests, prompts and outputs weigh the same, whichever it has the
        // most of.
        let of_class = left;
        let mut by_magnitude: BTreeMap<i32, Vec<u32>> = BTreeMap::new();
        for session in members {
            let magnitude = self
                .sessions
                .get(session as usize)
                .over(of_class)
                .size()
                .log2()
                .floor() as i32;
            by_magnitude.entry(magnitude).or_default().push(session);
        }
        for alike in by_magnitude.into_values().rev() {
            let rates = self
                .owed
                .over(left)
                .combine(left, |rate, _| rate.clamp(0.0, 1.0));
            let mut behind = Work::default();
            for session in alike.into_iter().map(|session| session as usize) {
                let work = self.sessions.get(session);
                left = left.plus(work, -1.0);
                behind = behind.plus(work.combine(rates, |work, rate| work * rate), 1.0);
                // The threshold is random, so that traffic which alternates between kinds does not
                // always give the same kind.
                let weighed = work.over(of_class);
                let is_due = behind.over(of_class).dot(weighed)
                    > self.rng.random::<f64>() * weighed.dot(weighed);
                let is_too_large = work.size() > 2.0 * self.owed.size();
                if is_due && !is_too_large {
                    self.picked[session] = true;
                    behind = behind.plus(work, -1.0);
                    self.owed = self.owed.plus(work, -1.0);
                }
            }
        }
    }

    fn pick_at_least_one(&mut self, sessions: &SpillVec<Work>) {
        let with_tokens = || {
            sessions
                .iter()
                .enumerate()
                .filter(|(_, work)| work.input_tokens > 0.0)
        };
        if with_tokens().any(|(session, _)| self.picked[session]) {
            return;
        }
        let smallest = with_tokens().min_by(|(_, a), (_, b)| a.size().total_cmp(&b.size()));
        if let Some(picked) = self
            .picked
            .get_mut(smallest.map_or(0, |(session, _)| session))
        {
            *picked = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synth::{
        Arrivals, ClassSpec, Lengths, Spec, {self},
    };
    use crate::trace::{Measurement, Shape, Time, sessions};

    fn picked(rows: &[Row], share: f64, seed: u64) -> Vec<&Row> {
        let table: Rows = rows.iter().cloned().collect();
        let picks = pick(&table, &sessions::link(&table), share, seed);
        rows.iter()
            .zip(picks)
            .filter_map(|(row, is_picked)| is_picked.then_some(row))
            .collect()
    }

    fn output<'a>(rows: impl IntoIterator<Item = &'a &'a Row>) -> u32 {
        rows.into_iter()
            .map(|row| row.served.output_tokens.unwrap())
            .sum()
    }

    /// Four conversations of 40 requests of 40 tokens, and 36 of 10 of 10: 10,000 output tokens.
    fn lumpy(first_number: u64) -> Vec<Row> {
        let conversation = |number: u64| {
            let size = if number.is_multiple_of(10) { 40 } else { 10 };
            (0..size).map(move |turn| Row {
                arrival: Time(i64::from(turn) * 6_000_000 / i64::from(size) + number as i64),
                shape: Shape {
                    session: Some(first_number + number),
                    ..Shape::default()
                },
                served: Measurement {
                    input_tokens: Some(50),
                    output_tokens: Some(size),
                    ..Measurement::default()
                },
                ..Row::default()
            })
        };
        let mut rows: Vec<Row> = (0..40).flat_map(conversation).collect();
        rows.sort_by_key(|row| row.arrival);
        rows
    }

    #[test]
    fn a_quarter_of_lumpy_traffic_is_a_quarter_of_its_work_however_it_is_numbered() {
        for number in 0..20 {
            assert_eq!(output(&picked(&lumpy(number * 100), 0.25, number)), 2500);
        }
    }

    #[test]
    fn no_share_is_empty() {
        assert_eq!(output(&picked(&lumpy(0), 1e-6, 0)), 100);
    }

    #[test]
    fn each_class_and_each_stretch_of_time_gives_its_share() {
        let lengths = Lengths::log_normal;
        let talk = ClassSpec::new("talk", 10.0, lengths(100, 1.0), lengths(100, 1.0));
        let classes = vec![
            ClassSpec {
                turns: Lengths::parse("1..6").unwrap(),
                think_seconds: 1.0,
                ..talk
            },
            ClassSpec::new("rare", 2.0, lengths(4000, 0.5), lengths(20, 0.5)),
        ];
        let rows = synth::generate(&Spec {
            requests: 8000,
            rate: 40.0,
            arrivals: Arrivals::POISSON,
            classes,
            seed: 1,
        });
        let rows: Vec<Row> = rows.iter().collect();
        let all: Vec<&Row> = rows.iter().collect();
        for seed in 0..10 {
            let part = picked(&rows, 0.2, seed);
            let share_where = |holds: &dyn Fn(&&&Row) -> bool| {
                f64::from(output(part.iter().filter(holds)))
                    / f64::from(output(all.iter().filter(holds)))
            };
            assert!((share_where(&|_| true) - 0.2).abs() < 0.002);
            assert!((share_where(&|row| &*row.class == "rare") - 0.2).abs() < 0.01);
            for quarter in 0..4 {
                let share = share_where(&|row| row.arrival.0 / 50_000_000 == quarter);
                assert!((share - 0.2).abs() < 0.025, "{share}");
            }
        }
    }
}
