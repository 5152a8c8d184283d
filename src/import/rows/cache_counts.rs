//! Decides whether an input count includes the tokens that were read from a prompt cache and
//! written to it. That is a habit of the program that counted, so it is decided once from all of
//! that sender's rows.

use foldhash::{HashMap, HashSet};

use crate::seed;
use crate::trace::{Loss, Measurement, Row};

/// What a format knows of its input counts.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum InputCount {
    Includes,
    Excludes,
    /// The rows decide. Where they cannot, the count includes the cached tokens.
    #[default]
    MayInclude,
    MayExclude,
}

/// What a record says beside its counts of input, output and cached tokens.
#[derive(Clone, Copy, Default)]
pub struct CacheCounts {
    pub input: InputCount,
    pub written: Option<u32>,
    /// A total that the sender has stated, and that no later program has summed up.
    pub total: Option<u32>,
    /// A hash of what the record says about the program that counted, such as a library's name.
    pub sender: u64,
}

impl CacheCounts {
    /// The counts of Anthropic's API and of those that follow it.
    pub fn excluded(written: Option<u32>) -> Self {
        Self {
            input: InputCount::Excludes,
            written,
            ..Self::default()
        }
    }

    pub fn included() -> Self {
        Self {
            input: InputCount::Includes,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Habit {
    includes_reads: bool,
    includes_writes: bool,
}

const HABITS: [Habit; 4] = [
    Habit {
        includes_reads: true,
        includes_writes: true,
    },
    Habit {
        includes_reads: false,
        includes_writes: false,
    },
    Habit {
        includes_reads: true,
        includes_writes: false,
    },
    Habit {
        includes_reads: false,
        includes_writes: true,
    },
];
/// Positions in `HABITS`.
const INCLUDES: usize = 0;
const EXCLUDES: usize = 1;

impl Habit {
    fn left_out(self, read: u32, written: u32) -> u32 {
        let unless = |is_included, tokens| if is_included { 0 } else { tokens };
        unless(self.includes_reads, read).saturating_add(unless(self.includes_writes, written))
    }

    fn apply(self, served: &mut Measurement, written: u32) {
        let left_out = self.left_out(served.cached_tokens.unwrap_or(0), written);
        served.input_tokens = served
            .input_tokens
            .map(|tokens| tokens.saturating_add(left_out));
        served.cached_tokens = served.cached_tokens.min(served.input_tokens);
    }
}

/// What the rows of one sender show, counting only those that went through the cache.
#[derive(Clone, Default)]
struct Evidence {
    source: u64,
    may_exclude: bool,
    rows: u64,
    /// For each habit, the rows that are impossible under it, and those whose total it gives.
    impossible: [u64; 4],
    totals: [u64; 4],
    /// The rows whose input is only just above what went through the cache.
    nearly_all_cached: u64,
    input_tokens: u64,
    cache_tokens: u64,
}

impl Evidence {
    fn absorb(&mut self, other: &Self) {
        self.source = other.source;
        self.may_exclude |= other.may_exclude;
        self.rows += other.rows;
        self.nearly_all_cached += other.nearly_all_cached;
        self.input_tokens += other.input_tokens;
        self.cache_tokens += other.cache_tokens;
        for habit in 0..HABITS.len() {
            self.impossible[habit] += other.impossible[habit];
            self.totals[habit] += other.totals[habit];
        }
    }

    /// The habit, and whether the rows show it.
    fn decide(&self) -> (usize, bool) {
        // A server may misreport a few requests, which does not outweigh the totals of the rest.
        let is_possible = |habit: &usize| {
            self.impossible[*habit] == 0 || self.impossible[*habit] * 100 <= self.totals[*habit]
        };
        // Two counts that are independent of each other would not agree so often.
        let seems_included = self.nearly_all_cached * 2 >= self.rows;
        let usual = if self.may_exclude && !seems_included {
            EXCLUDES
        } else {
            INCLUDES
        };
        let possible = (0..HABITS.len()).rev().filter(is_possible);
        let best = possible.max_by_key(|habit| (self.totals[*habit], *habit == usual));
        let best = best.unwrap_or(EXCLUDES);
        let is_shown = self.totals[best] > 0 || !is_possible(&INCLUDES) || seems_included;
        (best, is_shown)
    }
}

#[derive(Default)]
pub struct Senders(HashMap<u64, Evidence>);

impl Senders {
    /// Completes the input count if the format knows its habit. Otherwise gives the sender, whose
    /// habit `Habits::apply` will apply.
    pub fn take(
        &mut self,
        served: &mut Measurement,
        cache: CacheCounts,
        model: Option<&str>,
    ) -> Option<u64> {
        let (read, written) = (
            served.cached_tokens.unwrap_or(0),
            cache.written.unwrap_or(0),
        );
        let through_cache = read.saturating_add(written);
        let input = served.input_tokens.filter(|_| through_cache > 0)?;
        let known = match cache.input {
            InputCount::Includes => Some(INCLUDES),
            InputCount::Excludes => Some(EXCLUDES),
            InputCount::MayInclude | InputCount::MayExclude => None,
        };
        if let Some(known) = known {
            HABITS[known].apply(served, written);
            return None;
        }
        // Zero may be a count that is not known, and so says nothing about the other rows.
        if input == 0 && cache.input == InputCount::MayInclude {
            HABITS[EXCLUDES].apply(served, written);
            return None;
        }
        // A gateway passes on each provider's habit, and a model's name tells its provider.
        let sender = seed::mix(
            cache.sender,
            seed::of_text(family(model.unwrap_or_default())),
        );
        let evidence = self.0.entry(sender).or_default();
        evidence.source = cache.sender;
        evidence.may_exclude |= cache.input == InputCount::MayExclude;
        evidence.rows += 1;
        evidence.input_tokens += u64::from(input);
        evidence.cache_tokens += u64::from(through_cache);
        evidence.nearly_all_cached += u64::from(input.abs_diff(through_cache) < input / 100);
        let without_output = cache.total.zip(served.output_tokens);
        let prompt_total = without_output.and_then(|(total, output)| total.checked_sub(output));
        let less_reasoning =
            prompt_total.and_then(|total| total.checked_sub(served.reasoning_tokens?));
        for (index, habit) in HABITS.into_iter().enumerate() {
            let whole = input.saturating_add(habit.left_out(read, written));
            evidence.impossible[index] += u64::from(whole < through_cache);
            evidence.totals[index] +=
                u64::from([prompt_total, less_reasoning].contains(&Some(whole)));
        }
        Some(sender)
    }

    pub fn absorb(&mut self, other: Self) {
        for (sender, evidence) in other.0 {
            self.0.entry(sender).or_default().absorb(&evidence);
        }
    }

    pub fn decide(&self) -> Habits {
        let excludes = |evidence: &&Evidence| evidence.decide() == (EXCLUDES, true);
        let excluding: HashSet<u64> = self
            .0
            .values()
            .filter(excludes)
            .map(|evidence| evidence.source)
            .collect();
        let mut habits = Habits::default();
        for (sender, evidence) in &self.0 {
            let (habit, is_shown) = evidence.decide();
            let could_be_either = evidence.may_exclude || excluding.contains(&evidence.source);
            let is_much = evidence.cache_tokens * 10 >= evidence.input_tokens;
            // So few rows could also be a server's slips.
            let rests_on_few = habit != INCLUDES
                && !evidence.may_exclude
                && evidence.totals[habit] == 0
                && evidence.impossible[INCLUDES] * 100 < evidence.rows;
            let is_in_doubt = (rests_on_few || !is_shown && could_be_either) && is_much;
            habits
                .of_senders
                .insert(*sender, (HABITS[habit], is_in_doubt));
            habits.has_added |= habit != INCLUDES;
            habits.has_doubles |=
                habit == INCLUDES && evidence.may_exclude && evidence.totals[habit] == 0;
        }
        habits
    }
}

/// The first word of a model's own name, such as `claude` in `us.anthropic.claude-sonnet-4`.
fn family(model: &str) -> &str {
    let name = model.rsplit('/').next().unwrap_or(model);
    let first = name.split(|c: char| !c.is_alphabetic() && c != '.').next();
    first
        .and_then(|first| first.rsplit('.').next())
        .unwrap_or(name)
}

#[derive(Default)]
pub struct Habits {
    /// Each with whether it is in doubt.
    of_senders: HashMap<u64, (Habit, bool)>,
    has_added: bool,
    has_doubles: bool,
}

impl Habits {
    pub fn apply(&self, row: &mut Row, sender: u64, written: u32) {
        if let Some((habit, is_in_doubt)) = self.of_senders.get(&sender) {
            habit.apply(&mut row.served, written);
            row.losses.add_if(*is_in_doubt, Loss::DoubtfulCounts);
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let added =
            "its input counts are taken to leave the cached tokens out, so those were added";
        let doubled = "its input counts are only just above its counts of cached tokens, so they \
                       are taken to include those, which were not added again";
        let notes = [(self.has_added, added), (self.has_doubles, doubled)];
        notes
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, note)| note.into())
    }
}
