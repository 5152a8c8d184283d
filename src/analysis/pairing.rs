//! Matches the rows of two runs, and finds whatever makes the match unfair.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use foldhash::HashMap;

use super::caveat::{Caveat, Effect, Kind};
use super::trust::TOLERATED_SHARE;
use crate::trace::{Name, Outcome, Reason, Row};
use crate::units::{count, counted, latency, percent, share};

/// Two schedules are the same if requests are due within this of each other.
const SCHEDULE_SLACK_US: i64 = 5_000;

/// One request, as each side served it.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub baseline: &'a Row,
    pub candidate: &'a Row,
}

pub struct Pairing<'a> {
    /// The pairs that count, in the order of the schedule. A class with none is still listed.
    pub classes: BTreeMap<Name, Vec<Pair<'a>>>,
    pub caveats: Vec<Caveat>,
}

fn measured(row: &Row) -> bool {
    row.scored() && (row.failed() || row.e2e_us.is_some())
}

/// `None` if the runs have no request in common.
pub fn pair<'a>(baseline: &'a [Row], candidate: &'a [Row]) -> Option<Pairing<'a>> {
    // Runs of one schedule are mostly in one order, and then need no index.
    let by_key = LazyCell::new(|| candidate.iter().map(|row| (row.key(), row)).collect::<HashMap<_, _>>());
    let mut matched: Vec<Pair> = Vec::with_capacity(baseline.len());
    // For each class, the requests that a comparison should have.
    let mut wanted: HashMap<&str, usize> = HashMap::default();
    let (mut lost, mut both_skipped) = (0, 0);
    for (place, row) in baseline.iter().enumerate() {
        let opposite = candidate.get(place).filter(|other| other.key() == row.key());
        let other = opposite.or_else(|| by_key.get(&row.key()).copied());
        if let Some(other) = other {
            let is_left_out = |row: &Row| {
                row.warmup || row.cancelled_before_output() && row.planned_output_tokens.is_some()
            };
            lost += usize::from(!is_left_out(row) && !is_left_out(other) && measured(row) != measured(other));
            both_skipped += usize::from([row.outcome, other.outcome] == [Some(Outcome::Skipped); 2]);
            matched.push(Pair { baseline: row, candidate: other });
        }
        // In a closed loop each side gets through its own number of requests while it warms up.
        if measured(row) && !other.is_some_and(|other| other.warmup) {
            *wanted.entry(&row.class).or_default() += 1;
        }
    }
    if matched.is_empty() {
        return None;
    }
    if !matched.is_sorted_by_key(|pair| pair.baseline.scheduled_us()) {
        matched.sort_by_cached_key(|pair| pair.baseline.scheduled_us());
    }
    let rows = baseline.len() + candidate.len() - matched.len();
    let mut caveats: Vec<Caveat> = differing_schedules(&matched).into_iter().collect();
    let effect = |lost| if share(lost, rows) > TOLERATED_SHARE { Effect::NoVerdict } else { Effect::Note };
    if rows > matched.len() {
        let (from_candidate, from_baseline) =
            (baseline.len() - matched.len(), candidate.len().saturating_sub(matched.len()));
        let message = format!(
            "of {}, the candidate lacks {} and the baseline {}",
            counted(rows, "request"),
            count(from_candidate),
            count(from_baseline)
        );
        caveats.push(Kind::MissingRows.caveat(effect(rows - matched.len()), message));
    }
    // A run that was stopped says so itself, and why.
    let was_stopped =
        |row: &Row| matches!(row.reason, Some(Reason::ErrorStop | Reason::QueueStop | Reason::Interrupted));
    if lost > 0 && !baseline.iter().chain(candidate).any(was_stopped) {
        caveats.push(Kind::Skipped.caveat(
            effect(lost),
            format!(
                "{} ({}) were skipped or not measured on one side only",
                counted(lost, "request"),
                percent(share(lost, rows))
            ),
        ));
    }
    if share(both_skipped, rows) > 0.5 {
        caveats.push(Kind::Skipped.caveat(
            Effect::NoPass,
            format!("both sides skipped {} of the trace", percent(share(both_skipped, rows))),
        ));
    }

    let mut classes: BTreeMap<Name, Vec<Pair>> = BTreeMap::new();
    classes.extend(wanted.keys().map(|class| (Name::from(*class), Vec::new())));
    for pair in matched.iter().filter(|pair| measured(pair.baseline) && measured(pair.candidate)) {
        classes.get_mut(&*pair.baseline.class).expect("listed above").push(*pair);
    }
    // A small class can vanish within the share that the whole may lose.
    for (class, pairs) in classes.iter().filter(|(class, pairs)| {
        pairs.len() * 10 < wanted[&***class] * 9 && wanted[&***class] - pairs.len() > 1
    }) {
        caveats.push(Kind::MissingRows.caveat(
            Effect::NoPass,
            format!(
                "only {} of the {} of {class} can be compared",
                count(pairs.len()),
                counted(wanted[&**class], "request")
            ),
        ));
    }
    Some(Pairing { classes, caveats })
}

fn differing_schedules(matched: &[Pair]) -> Option<Caveat> {
    let differs = |message: String| Some(Kind::ScheduleDiffers.caveat(Effect::NoVerdict, message));
    let first = matched[0];
    if first.baseline.concurrency != first.candidate.concurrency {
        return differs("the runs were not made at the same --concurrency".into());
    }
    // In a closed loop the server sets the times.
    if first.baseline.concurrency.is_some() {
        return None;
    }
    let mut shifts: Vec<i64> =
        matched.iter().map(|pair| pair.candidate.scheduled_us() - pair.baseline.scheduled_us()).collect();
    let usual = *shifts.select_nth_unstable(matched.len() / 2).1;
    let off = || shifts.iter().map(|shift| (shift - usual).abs()).filter(|off| *off > SCHEDULE_SLACK_US);
    if share(off().count(), matched.len()) <= TOLERATED_SHARE {
        return None;
    }
    differs(format!(
        "the runs followed different schedules, up to {} apart",
        latency(off().max()? as f64 / 1e3)
    ))
}
