//! Picks a share of a trace that looks like the whole: whole sessions, balanced by class, work and time.
//!
//! Sessions differ in size a hundredfold, so a draw by chance may send a third or twice the work that was
//! asked for. Here each class takes its large sessions first, evenly along the trace, and smaller ones make
//! up for what those were over or under. Nothing depends on how sessions are numbered.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::Row;
use super::sessions::Link;
use crate::seed;

/// Requests, prompt tokens and output tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work([f64; 3]);

impl Work {
    pub fn of_request(input: u32, output: u32) -> Self {
        Self([1.0, input.into(), output.into()])
    }

    /// A request that failed before any output is never replayed, and is no work.
    pub fn of(row: &Row) -> Self {
        match (row.asked_input(), row.asked_output().unwrap_or(0)) {
            (Some(input), output) if output > 0 || !row.failed() => Self::of_request(input, output),
            _ => Self::of_request(0, 0),
        }
    }

    /// Its share of `whole`, in prompt or in output tokens, whichever is less.
    pub fn share_of(self, whole: Self) -> f64 {
        let shares = self
            .0
            .into_iter()
            .zip(whole.0)
            .filter(|(_, whole)| *whole > 0.0)
            .map(|(part, whole)| part / whole);
        let shares: Vec<f64> = shares.collect();
        // Requests count only where there are no tokens.
        shares.iter().skip(1).copied().reduce(f64::min).or(shares.first().copied()).unwrap_or(0.0)
    }

    fn combine(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self(std::array::from_fn(|measure| each(self.0[measure], other.0[measure])))
    }

    fn plus(self, other: Self, times: f64) -> Self {
        self.combine(other, |own, other| own + times * other)
    }

    fn over(self, whole: Self) -> Self {
        self.combine(whole, |part, whole| if whole > 0.0 { part / whole } else { 0.0 })
    }

    fn dot(self, other: Self) -> f64 {
        self.combine(other, |a, b| a * b).size()
    }

    fn size(self) -> f64 {
        self.0.iter().sum()
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, work| sum.plus(work, 1.0))
    }
}

/// For each row, whether it is in the share. `rows` are in order of arrival, and at least one is picked.
pub fn pick(rows: &[Row], links: &[Link], share: f64, seed: u64) -> Vec<bool> {
    let whole: Work = rows.iter().map(Work::of).sum();
    let mut places: HashMap<u64, usize> = HashMap::default();
    // In the order in which they start, each as a share of the whole.
    let mut sessions: Vec<Work> = Vec::new();
    let mut classes: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (row, link) in rows.iter().zip(links) {
        let place = *places.entry(link.session).or_insert_with(|| {
            classes.entry(&row.class).or_default().push(sessions.len());
            sessions.push(Work::default());
            sessions.len() - 1
        });
        sessions[place] = sessions[place].plus(Work::of(row).over(whole), 1.0);
    }
    let mut picker =
        Picker { picked: vec![false; sessions.len()], sessions, owed: Work::default(), rng: seed::rng(seed) };
    // The largest class goes last, since it can best make up for the rounding in the others.
    let mut classes: Vec<Vec<usize>> = classes.into_values().collect();
    classes.sort_by_key(Vec::len);
    classes.into_iter().for_each(|members| picker.pick_from_class(members, share));
    picker.pick_at_least_one();
    links.iter().map(|link| picker.picked[places[&link.session]]).collect()
}

struct Picker {
    sessions: Vec<Work>,
    picked: Vec<bool>,
    /// What the classes so far should have given, less what was picked.
    owed: Work,
    rng: ChaCha8Rng,
}

impl Picker {
    fn pick_from_class(&mut self, mut members: Vec<usize>, share: f64) {
        let mut left: Work = members.iter().map(|session| self.sessions[*session]).sum();
        self.owed = self.owed.plus(left, share);
        // Within a class its requests, prompts and outputs weigh the same, whichever it has the most of.
        let of_class = left;
        let magnitude = |session: usize| self.sessions[session].over(of_class).size().log2().floor() as i32;
        let magnitudes: HashMap<usize, i32> =
            members.iter().map(|session| (*session, magnitude(*session))).collect();
        members.sort_by_key(|session| std::cmp::Reverse(magnitudes[session]));
        for alike in members.chunk_by(|a, b| magnitudes[a] == magnitudes[b]) {
            let rates = self.owed.over(left).combine(left, |rate, _| rate.clamp(0.0, 1.0));
            let mut behind = Work::default();
            for &session in alike {
                let work = self.sessions[session];
                left = left.plus(work, -1.0);
                behind = behind.plus(work.combine(rates, |work, rate| work * rate), 1.0);
                // A threshold by chance keeps traffic that takes turns from always giving the same turn.
                let weighed = work.over(of_class);
                let is_due =
                    behind.over(of_class).dot(weighed) > self.rng.random::<f64>() * weighed.dot(weighed);
                let is_too_large = work.size() > 2.0 * self.owed.size();
                if is_due && !is_too_large {
                    self.picked[session] = true;
                    behind = behind.plus(work, -1.0);
                    self.owed = self.owed.plus(work, -1.0);
                }
            }
        }
    }

    fn pick_at_least_one(&mut self) {
        let has_tokens = |session: &usize| self.sessions[*session].0[1] > 0.0;
        let all = || (0..self.sessions.len()).filter(has_tokens);
        if all().any(|session| self.picked[session]) {
            return;
        }
        let smallest = all().min_by(|a, b| self.sessions[*a].size().total_cmp(&self.sessions[*b].size()));
        if let Some(picked) = self.picked.get_mut(smallest.unwrap_or(0)) {
            *picked = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::synth::{self, Arrivals, ClassSpec, Lengths, Spec};
    use crate::trace::{Time, sessions};

    fn picked(rows: &[Row], share: f64, seed: u64) -> Vec<&Row> {
        let picks = pick(rows, &sessions::link(rows), share, seed);
        rows.iter().zip(picks).filter_map(|(row, is_picked)| is_picked.then_some(row)).collect()
    }

    fn output<'a>(rows: impl IntoIterator<Item = &'a &'a Row>) -> u32 {
        rows.into_iter().map(|row| row.output_tokens.unwrap()).sum()
    }

    /// Four conversations of 40 requests of 40 tokens, and 36 of 10 of 10: 10,000 output tokens.
    fn lumpy(first_number: u64) -> Vec<Row> {
        let conversation = |number: u64| {
            let size = if number.is_multiple_of(10) { 40 } else { 10 };
            (0..size).map(move |turn| Row {
                arrival: Time(i64::from(turn) * 6_000_000 / i64::from(size) + number as i64),
                session: Some(first_number + number),
                input_tokens: Some(50),
                output_tokens: Some(size),
                ..Row::default()
            })
        };
        let mut rows: Vec<Row> = (0..40).flat_map(conversation).collect();
        crate::trace::sort_by_arrival(&mut rows);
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
            ClassSpec { turns: Lengths::parse("1..6").unwrap(), think_seconds: 1.0, ..talk },
            ClassSpec::new("rare", 2.0, lengths(4000, 0.5), lengths(20, 0.5)),
        ];
        let rows = synth::generate(&Spec {
            requests: 8000,
            rate: 40.0,
            arrivals: Arrivals::POISSON,
            classes,
            seed: 1,
        });
        let all: Vec<&Row> = rows.iter().collect();
        for seed in 0..10 {
            let part = picked(&rows, 0.2, seed);
            let share_where = |holds: &dyn Fn(&&&Row) -> bool| {
                f64::from(output(part.iter().filter(holds))) / f64::from(output(all.iter().filter(holds)))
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
