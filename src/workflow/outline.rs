//! What a run will ask of its server, in a few lines.

use super::Watcher;
use crate::analysis::{self, Claim, Criteria, Effect, LossTally, wording};
use crate::dispatch::Schedule;
use crate::trace::share::Work;
use crate::trace::{Loss, Losses, Time, window};
use crate::units::{count, counted, percent, quantity, span};

pub fn outline(schedule: &Schedule) -> Vec<String> {
    let mut requests = 0;
    let mut seconds = 0.0;
    let mut input = 0;
    let mut output = 0;
    let mut longest = 0;
    for (entry, demand) in schedule.planned() {
        requests += 1;
        seconds = entry.scheduled_us as f64 / 1e6;
        input += u64::from(demand.input);
        output += u64::from(demand.output);
        longest = longest.max(demand.input + demand.output);
    }
    let pace = match schedule.load.concurrency() {
        Some(slots) => format!(", {} at a time", count(requests.min(slots as usize))),
        None => format!(
            ", duration {}, mean rate {}/s, peak rate {}/s",
            span(seconds),
            quantity(requests as f64 / seconds.max(1.0)),
            count(window::peak_requests(
                schedule.planned().map(|(entry, _)| entry.scheduled_us),
                1_000_000
            ))
        ),
    };
    let mut lines = vec![
        format!("{}{pace}", counted(requests, "request")),
        format!(
            "{} tokens in, {} out; the longest request has {}",
            count(input),
            count(output),
            count(longest)
        ),
    ];
    if schedule.load.factor.fract() != 0.0 {
        let whole: Work = schedule.trace.rows.iter().map(|row| Work::of(&row)).sum();
        let sent: Work = schedule
            .planned()
            .map(|(_, demand)| Work::of_request(demand.input, demand.output))
            .sum();
        lines.push(format!(
            "whole sessions with {} of the trace's work",
            percent(sent.share_of(whole))
        ));
    }
    if requests < schedule.entries.len() {
        lines.push(format!(
            "{} more will be skipped",
            count(schedule.entries.len() - requests)
        ));
    }
    lines
}

/// Names the losses that will withhold a pass before any load is sent, so that the user can stop
/// and fix them.
pub fn warn_of_losses(schedule: &Schedule, criteria: &Criteria, watcher: &dyn Watcher) {
    let mut tally = LossTally::default();
    let mut rows = schedule.trace.rows.cursor();
    for (entry, demand) in schedule.iter() {
        let mut row = schedule.blank_row(&entry, rows.get(entry.row), demand.ok());
        if let Err(reason) = demand {
            schedule.skip(&mut row, &entry, Time(0), reason);
        }
        let mut further = Losses::default();
        further.add_if(row.sample_share.is_some(), Loss::Sample);
        tally.add_unsent(&row, further);
    }
    let claim = if criteria.slos.is_empty() {
        Claim::Comparison
    } else {
        Claim::Load
    };
    for caveat in
        analysis::decide::<()>(Vec::new(), tally.caveats(claim), &criteria.accepted).caveats
    {
        if caveat.effect != Effect::Note {
            watcher.say(&format!(
                "note: there can be no pass: {}",
                wording::in_full_with_kind(&caveat)
            ));
        }
    }
}
