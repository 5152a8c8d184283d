//! What a comparison of live traffic finds: how the traffic differs, and whose doing a change is.

use std::fmt::{self, Display, Formatter};

use super::list::listed;
use crate::analysis::policy::REAL_SHIFT;
use crate::analysis::{Aspect, Attribution, Figure, Finding, Status};
use crate::units::{change, count, percent, quantity, span};

const MAX_NAMED: usize = 3;

impl Figure {
    /// What the figure measures, for a table.
    pub fn label(&self) -> &'static str {
        match self.figure {
            Aspect::PromptTokens => "mean prompt tokens",
            Aspect::OutputTokens => "mean output tokens",
            Aspect::PrefixReuse => "prefix reuse",
            Aspect::ReplicaLoad => "requests/s on a replica",
            Aspect::Rate => "requests/s in all",
            Aspect::ClassShare => "share of a class",
            Aspect::ModelShare => "share of a model",
            Aspect::OptionShare => "share with an option",
        }
    }

    pub fn shown_values(&self) -> [String; 2] {
        [self.baseline, self.candidate].map(|value| match self.figure {
            Aspect::PromptTokens | Aspect::OutputTokens => count(value.round() as u64),
            Aspect::ReplicaLoad | Aspect::Rate => quantity(value),
            _ => percent(value),
        })
    }

    /// `its prompts grew from 733 to 2,767 tokens`, in a sentence about the class `subject`.
    fn describe(&self, subject: Option<&str>) -> String {
        let name = self.of.as_deref().unwrap_or_default();
        let owner = if self.of.is_none() {
            "all".into()
        } else if subject == Some(name) {
            "its".into()
        } else {
            format!("{name}'s")
        };
        let (what, unit) = match self.figure {
            Aspect::PromptTokens => (format!("{owner} prompts"), " tokens"),
            Aspect::OutputTokens => (format!("{owner} replies"), " tokens"),
            Aspect::PrefixReuse => (format!("{owner} prefix reuse"), ""),
            Aspect::ReplicaLoad => ("the load on a replica".into(), " requests/s"),
            Aspect::Rate => ("the rate".into(), " requests/s"),
            Aspect::ClassShare | Aspect::ModelShare => (format!("the share of {name}"), ""),
            Aspect::OptionShare => (format!("the share of requests with {name}"), ""),
        };
        let verb = if self.candidate > self.baseline {
            "grew"
        } else {
            "fell"
        };
        let [before, after] = self.shown_values();
        format!("{what} {verb} from {before} to {after}{unit}")
    }
}

/// The changes of the traffic in one clause.
pub fn traffic_changes(changed: &[Figure]) -> String {
    if changed.is_empty() {
        return "the traffic is unchanged in its classes, models, lengths, options and rate".into();
    }
    // One of each sort comes first, so that many classes' prompts do not crowd out the load.
    let mut in_order = Vec::new();
    for of_one_sort in changed.chunk_by(|a, b| a.figure == b.figure) {
        in_order.extend(of_one_sort.iter().enumerate());
    }
    in_order.sort_by_key(|(place, _)| *place);
    let clauses = in_order.iter().map(|(_, figure)| figure.describe(None));
    format!("the traffic has changed: {}", listed(clauses, MAX_NAMED))
}

/// `65% slower`, `2.3 times as slow` or `20% faster`.
fn speed(ratio: f64) -> String {
    match ratio {
        2.0.. => format!("{ratio:.1} times as slow"),
        1.0.. => format!("{:.0}% slower", (ratio - 1.0) * 100.0),
        _ => format!("{:.0}% faster", (1.0 - ratio) * 100.0),
    }
}

impl Display for Attribution {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (class, metric) = (&self.class, self.metric.label());
        write!(
            out,
            "{class} is {} in {metric} p95",
            speed(self.measured_ratio)
        )?;
        let causes = self.because.iter().map(|own| own.describe(Some(class)));
        let causes = listed(causes, 2);
        let Some((traffic, server)) = self.traffic_ratio.zip(self.server_ratio) else {
            return write!(
                out,
                ", and {causes}; the server's part in that is not known"
            );
        };
        let has_traffic_part = traffic.ln().abs() > REAL_SHIFT.ln();
        match self.server {
            Status::Unchanged => {
                write!(out, ", all of it because {causes}; the server is unchanged")
            }
            Status::Unknown => write!(
                out,
                ", and {causes}; the server's part in that is not certain"
            ),
            _ if !has_traffic_part => write!(out, ", all of it because of the server"),
            _ => {
                let causes = if causes.is_empty() {
                    "its bursts and lengths fell out otherwise"
                } else {
                    &causes
                };
                write!(
                    out,
                    ": the server makes it {}, and the traffic {} because {causes}",
                    speed(server),
                    speed(traffic)
                )
            }
        }
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let message = match self {
            Self::NeedsMoreTraffic(detail) => detail.to_string(),
            Self::TrafficChanged(changed) => traffic_changes(changed),
            Self::NoLatencies(side, changed) => format!(
                "{}; the {side} has no latencies, so the servers are not compared",
                traffic_changes(changed)
            ),
            Self::NoCounts(side) => format!(
                "no request of the {side} has both its token counts and a latency, so nothing \
                 tells which requests are alike"
            ),
            Self::UnevenlyMeasured(class, side) => format!(
                "over a tenth of {class} lacks its token counts or its latency on the {side}"
            ),
            Self::FewAlike(class, share) => format!(
                "only {} of the candidate's requests of {class} have any like them on the baseline",
                percent(*share)
            ),
            Self::SlowAndLeftOut(class, share) => format!(
                "{} of the candidate's requests{} are far slower than the rest, and cannot be \
                 compared, since they lack their counts or any like them on the baseline",
                percent(*share),
                class
                    .as_ref()
                    .map_or(String::new(), |class| format!(" of {class}"))
            ),
            Self::FailuresWithoutReplica(failures) => format!(
                "{} failed requests name no replica, so they may be either side's",
                count(*failures)
            ),
            Self::Silent(seconds) => format!(
                "no request of the candidate has ended in the last {} of the log",
                span(*seconds)
            ),
            Self::OverTheLoad(class, share) => format!(
                "{} of the candidate's requests of {class} met more load than the baseline ever did",
                percent(*share)
            ),
            Self::FewTried(class, share) => format!(
                "only {} of the baseline's requests of {class} have any like them on the candidate",
                percent(*share)
            ),
            Self::MissingClasses(side, share) => format!(
                "{} of the {side}'s requests are in classes that one side has too few of to judge",
                percent(*share)
            ),
            Self::BusiestLeftOut(share) => format!(
                "the busiest {} of requests show no clear loss, but their bursts are too few and \
                 too unlike to rule one out",
                percent(*share)
            ),
            Self::LighterLoad(share) => format!(
                "a replica of the candidate got only {} of the load that one of the baseline got",
                percent(*share)
            ),
            Self::SampleShares(shares) => format!(
                "the baseline's recording has {} of its traffic and the candidate's {}, so their \
                 loads do not compare",
                percent(shares.baseline),
                percent(shares.candidate)
            ),
            Self::HitsUnknown => "only the candidate shows which prompts were cached".into(),
            Self::OptionsUnknown => "only one side shows its requests' options".into(),
            Self::Models(models) => format!(
                "the baseline was asked for {} and the candidate for {}",
                listed(&models.baseline, MAX_NAMED),
                listed(&models.candidate, MAX_NAMED)
            ),
            Self::FewerHits(class, shares) => format!(
                "{} of {} prompt tokens were cached on the baseline and {} on the candidate, and \
                 without the prompts a cold cache, a lost one and other traffic look the same",
                percent(shares.baseline),
                class
                    .as_ref()
                    .map_or("all".into(), |class| format!("{class}'s")),
                percent(shares.candidate)
            ),
            Self::MoreGaveUp { class, shares } => format!(
                "clients of {class} left before any output {} of the time on the candidate and {} \
                 on the baseline, and their waits are in no latency",
                percent(shares.candidate),
                percent(shares.baseline)
            ),
            _ => self.of_a_change(),
        };
        out.write_str(&message)
    }
}

impl Finding {
    /// The message of a finding that is about one figure of one class.
    fn of_a_change(&self) -> String {
        let (cell, reason) = match self {
            Self::ReplyLengths(class, tokens) => {
                return format!(
                    "the replies of {class} went from {} to {} tokens ({})",
                    count(tokens.baseline.round() as u64),
                    count(tokens.candidate.round() as u64),
                    change(tokens.candidate / tokens.baseline)
                );
            }
            Self::LostAcceptance(class, tokens) => {
                return format!(
                    "{class} has lost acceptance of drafts: its tokens a step went from {} to {}",
                    quantity(tokens.baseline),
                    quantity(tokens.candidate)
                );
            }
            Self::OnlyAtFirst(cell) => (
                cell,
                "only in the first half of the candidate's requests, as with a cold cache".into(),
            ),
            Self::OnlyUnderLoad(cell) => (
                cell,
                "only at busy moments, and the candidate's traffic is heavier".into(),
            ),
            Self::MayBeSeveralReplicas(cell) => (
                cell,
                "only if the baseline is one replica with far more load, and it seems to be several"
                    .into(),
            ),
            Self::SlightlySlower(cell, slowness) => (
                cell,
                format!(
                    "the candidate is at most {} slower, as a replica of the same build can be, and \
                     a queue magnifies that",
                    percent(*slowness)
                ),
            ),
            Self::Refusals(cell) => (
                cell,
                "they are refusals and timeouts, which other clients or more load also cause"
                    .into(),
            ),
            _ => unreachable!("the other findings have messages of their own"),
        };
        format!("{} has {}, but {reason}", cell.class, cell.describe())
    }

    /// Completes the words "this was tested".
    pub(super) fn condition(&self) -> String {
        match self {
            Self::BusiestLeftOut(share) => {
                format!("without the busiest {:.0}% of requests", share * 100.0)
            }
            Self::LighterLoad(share) => format!("at {:.0}% of the baseline's load", share * 100.0),
            Self::FewAlike(class, _) | Self::FewTried(class, _) => {
                format!("on only a part of {class}")
            }
            Self::OverTheLoad(..) => "at no more load than the baseline had".into(),
            Self::OptionsUnknown => "without regard to options".into(),
            other => format!("though {other}"),
        }
    }

    /// A remedy, where that of its kind is meant for a replay.
    pub(super) fn own_remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::NeedsMoreTraffic(_) | Self::BusiestLeftOut(_) => {
                "Record for longer, or let `tailgate watch` wait for enough traffic"
            }
            Self::MissingClasses(..) => "Record for longer, and give both sides the same classes",
            Self::LighterLoad(_) | Self::MayBeSeveralReplicas(_) => {
                "Compare again at equal load; if a side is several replicas, name each of them"
            }
            Self::UnevenlyMeasured(..) => "Record with --inject-usage, or mend the log",
            Self::LostAcceptance(..) => "Check the candidate's settings for speculative decoding",
            Self::MoreGaveUp { .. } => "Check the clients' timeouts against the candidate's log",
            Self::SampleShares(_) => "Record both sides with the same --sample",
            Self::OptionsUnknown | Self::HitsUnknown => "Take both sides from one kind of source",
            Self::Models(_) => "Check that this is the change you meant to test",
            Self::SlowAndLeftOut(..) | Self::Silent(_) => "See the candidate's log",
            Self::FailuresWithoutReplica(_) => {
                "See the gateway's log for whose they are, or record beside each replica"
            }
            Self::FewerHits(..) | Self::OnlyAtFirst(_) => {
                "Compare again once the cache is warm; `tailgate record` also sees the prompts"
            }
            Self::SlightlySlower(..) => {
                "Try the candidate on other replicas, or with `tailgate check`"
            }
            _ => return None,
        })
    }
}
