//! What keeps a table from showing that it meets an SLO, whatever its figures are.

use super::{delivery, trust};
use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::metric::Metric;
use crate::analysis::policy::LOST_OF_A_CLASS;
use crate::analysis::samples::Measured;
use crate::analysis::slo::Slo;

pub fn of(table: &Measured, slos: &[Slo]) -> Vec<Caveat> {
    let mut caveats = Vec::from_iter(delivery::hidden_pace(table, slos));
    let on = |metric| slos.iter().find(|slo| slo.metric() == Some(metric));

    if on(Metric::ErrorRate).is_some() && table.manifest.failures_unknown {
        let requests = table.rows.len();
        caveats.push(
            CaveatDetail::UnknownOutcomes {
                requests,
                of: requests,
            }
            .no_pass(),
        );
    }
    if let Some(slo) = on(Metric::Task) {
        if has_shortened_tools(table) {
            let slo = slo.to_string();
            caveats.push(CaveatDetail::ShortenedTools { slo }.no_pass());
        }
        let has_tasks = table
            .rows
            .tasks
            .classes
            .values()
            .any(|class| class.has_long_tasks);
        if !has_tasks {
            caveats.push(CaveatDetail::NoTasks.narrowing());
        }
        caveats.extend(trust::few_links(&table.rows).map(CaveatDetail::no_pass));
        if table.rows.tasks.have_unknown_ends() {
            caveats.push(CaveatDetail::UnknownTaskEnds.no_pass());
        }
    }
    // A run's estimates are held against the tokens that it asked for.
    if !table.is_run() && slos.iter().any(Slo::counts_tokens) {
        let share = trust::estimated_share(&table.rows);
        if share >= LOST_OF_A_CLASS {
            caveats.push(CaveatDetail::EstimatedCounts { share }.no_pass());
        }
    }
    caveats
}

fn has_shortened_tools(run: &Measured) -> bool {
    let Some(record) = &run.manifest.replay else {
        return false;
    };
    let speed = record
        .flags
        .get("speed")
        .and_then(|speed| speed.parse::<f64>().ok());
    (speed > Some(1.0) || record.flags.contains_key("max-gap")) && run.rows.any(|row| row.has_delay)
}
