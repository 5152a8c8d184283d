//! What to do about each answer.

use crate::analysis::capacity::{
    Agreement, Choice, ChoiceHeadline, Plan, PlanHeadline, StepReason, Sweep, SweepEnd,
};
use crate::analysis::wording::{remedy, remedy_or_accept};
use crate::analysis::{CaveatDetail, Effect, Headline, Metric, Report, TableKind, Trend, Verdict};
use crate::units::quantity;

fn after_caveat(detail: &CaveatDetail) -> String {
    format!(
        "This is neither a pass nor a failure. {}.",
        remedy_or_accept(detail)
    )
}

pub fn after_report(report: &Report) -> String {
    let is_comparison = report.is_comparison();
    let has_changed = (report.traffic.iter()).any(|traffic| traffic.changed().next().is_some());
    let is_live = report.traffic.is_some() || report.runs[0].manifest.made_by == "mirror";
    let text = match &report.headline.answer {
        _ if report.is_only_of_traffic() && has_changed => {
            "A test or a plan on the baseline's trace is out of date. Repeat it on the newer one."
        }
        _ if report.is_only_of_traffic() => "The baseline's trace still stands for this traffic.",
        Headline::Regressed(_) | Headline::SlowKind(..) if is_live => {
            "Do not roll the candidate out, or roll it back. Fix the cause, or accept the loss \
             with a higher --tolerance."
        }
        Headline::NoRegression { .. } if is_live => {
            "As far as latency and errors on this traffic go, the roll-out can go on."
        }
        Headline::Caveat(detail) => return after_caveat(detail),
        Headline::Predicted(headline) => match &**headline {
            Headline::Caveat(detail) => return after_caveat(detail),
            Headline::SloMissed(_) => {
                "Try more --replicas, or let `tailgate plan` find how many it takes."
            }
            _ => "Confirm it on a real replica with `tailgate plan --target`.",
        },
        Headline::NothingAsked => match report
            .caveats
            .iter()
            .find(|caveat| caveat.effect != Effect::Note)
        {
            Some(caveat) => {
                return format!(
                    "Do not rely on these figures: see the lines marked ! below. {}.",
                    remedy(&caveat.detail)
                );
            }
            None if report.predictions.is_some() => {
                "Add --slo to hold it to a limit, or let `tailgate plan` find the fleet."
            }
            None if report.runs[0].kind == TableKind::Run => {
                "Compare it with a run on another server with `tailgate diff`, or add --slo to \
                 hold it to a limit."
            }
            None => {
                "Test an upgrade on this traffic with `tailgate check`, or size a fleet for it \
                 with `tailgate plan`."
            }
        },
        Headline::SlosMet => {
            "Nothing needs to change at this load. `tailgate sweep` finds how much more a replica \
             can take."
        }
        Headline::SloMissed(_) if is_comparison => {
            "Do not roll the candidate out at this load. If the baseline misses the SLO too, add \
             replicas or loosen it."
        }
        Headline::SloMissed(result) if result.slo.metric() == Some(Metric::ErrorRate) => {
            "Look up the failed requests in the server's log."
        }
        Headline::SloMissed(_) => {
            "Add replicas or loosen the SLO. `tailgate plan` finds how many replicas it takes."
        }
        Headline::Regressed(_) | Headline::SlowKind(..) | Headline::LessCapacity(_) => {
            "Do not roll the candidate out. Fix the cause, or accept the loss with a higher \
             --tolerance. `tailgate shrink` cuts a failed check down to a few requests."
        }
        Headline::Hung(_) => {
            "Do not roll the candidate out. See its log for why it stopped answering."
        }
        Headline::WorseAnswers { .. } => {
            "Do not roll the candidate out. Ask it the questions that it lost, and read its \
             answers."
        }
        Headline::NoRegression { .. } if report.runs.len() == 2 => {
            "Nothing here speaks against the candidate. Before a roll-out, confirm it with the \
             repeated runs of `tailgate check`."
        }
        Headline::NoRegression { .. } => {
            "As far as latency and errors on this traffic go, the candidate can be rolled out."
        }
    };
    text.into()
}

pub fn after_trend(trend: &Trend) -> String {
    match (&trend.headline.answer, trend.verdict) {
        (Headline::Caveat(detail), _) => after_caveat(detail),
        (_, Verdict::Pass) => "Nothing needs to change. Keep each check's folder, and run this \
                               again after the next."
            .into(),
        _ => "See below whether the loss came in one step or little by little, and what changed \
              then. To accept it, measure from a later check with --baseline."
            .into(),
    }
}

pub fn after_sweep(sweep: &Sweep) -> String {
    let text = match &sweep.headline.end {
        SweepEnd::ServerGone(_) => "See the server's log, start it again, and repeat the sweep.",
        SweepEnd::Withheld(detail) => return after_caveat(detail),
        _ if sweep.headline.is_unfinished => "Repeat the command with --resume to finish it.",
        SweepEnd::Passed { bound: None, .. } => {
            "Sweep higher levels to find the server's limit. Fewer replicas may do."
        }
        SweepEnd::Passed { rate, .. } => {
            let price = if sweep.configuration.cost.hourly_cost.is_none() {
                " with --hourly-cost"
            } else {
                ""
            };
            return format!(
                "Keep each replica under {} requests/s of such traffic. To find a cheaper set-up, \
                 run this on each{price}, and then `tailgate compare`.",
                quantity(*rate)
            );
        }
        SweepEnd::NonePassed { .. } => {
            "Start from a lower level. If a nearly idle server fails too, loosen the SLO or use \
             faster hardware."
        }
        SweepEnd::NoneJudged(Some(StepReason::Caveat(detail))) => return after_caveat(detail),
        SweepEnd::NoneJudged(_) => {
            "Give each level more requests, with a longer trace or --duration."
        }
    };
    text.into()
}

pub fn after_plan(plan: &Plan) -> String {
    let text = match &plan.headline.answer {
        PlanHeadline::Failing(_) => "Look up the failed requests in the server's log.",
        PlanHeadline::Caveat(detail) => return after_caveat(detail),
        PlanHeadline::NoFleet(_) => {
            "Loosen that SLO, or plan again on faster hardware or a smaller model."
        }
        PlanHeadline::Fleet { real_run: None, .. } => {
            "Before you buy, confirm it on one real replica with --target."
        }
        PlanHeadline::Fleet {
            real_run: Some(Agreement::Slower | Agreement::Faster),
            ..
        } => "Measure one replica with `tailgate sweep` before you rely on this.",
        PlanHeadline::Fleet { is_sure: false, .. } => {
            "Start this fleet, and test it with `tailgate replay --slo` before it takes real \
             traffic. If you cannot test it, raise --headroom."
        }
        PlanHeadline::Fleet { .. } => {
            "Start this fleet, and confirm it with `tailgate replay --slo` before it takes real \
             traffic."
        }
    };
    text.into()
}

pub fn after_choice(choice: &Choice) -> String {
    match &choice.headline.answer {
        ChoiceHeadline::Cheapest { .. }
            if choice
                .sweeps
                .iter()
                .any(|configuration| configuration.simulated) =>
        {
            "A simulated server says nothing about real hardware. Measure real servers before you \
             choose."
                .into()
        }
        ChoiceHeadline::Cheapest {
            not_pushed: Some(name),
            ..
        } => {
            format!(
                "Sweep {name} at higher levels before you decide, since it may turn out cheaper."
            )
        }
        ChoiceHeadline::Cheapest { names, .. } if names.len() > 1 => {
            "Choose between them by latency.".into()
        }
        ChoiceHeadline::Cheapest { names, .. } => {
            format!(
                "Choose {}, unless lower latency is worth more to you than the SLOs say.",
                names[0]
            )
        }
        ChoiceHeadline::NonePassed => {
            "Sweep lower levels, loosen the SLOs, or try faster hardware.".into()
        }
        ChoiceHeadline::Caveat(CaveatDetail::UnfinishedSweep(name)) => {
            format!("Finish the sweep of {name} with --resume.")
        }
        ChoiceHeadline::Caveat(detail) => after_caveat(detail),
    }
}
