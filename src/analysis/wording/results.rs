//! A report's headline, the result of an SLO, and the explanation of a regression.

use std::fmt::{self, Display, Formatter};

use super::list::listed;
use crate::analysis::policy::REAL_SHIFT;
use crate::analysis::{
    CaveatDetail, Diagnosis, Explanation, Headline, Metric, Pattern, RankingHeadline, ServerChange,
    ServerFigure, SettingChange, SloFigure, SloReason, Split, Subset,
};
use crate::trace::Setting;
use crate::units::{change, count, counted, latency, percent, quantity, span};

impl Display for Headline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::NothingAsked => Ok(()),
            Self::Caveat(detail) => detail.fmt(out),
            Self::Predicted(headline) => write!(out, "as predicted, not measured: {headline}"),
            Self::SlosMet => write!(out, "every SLO that could be judged is met"),
            Self::SloMissed(result) => {
                write!(
                    out,
                    "{} misses {}: {}",
                    result.class, result.slo, result.reason
                )
            }
            Self::Regressed(cells) => {
                let names = listed(cells.iter().map(|cell| &cell.class), 4);
                let worst = &cells[0];
                let whose = if cells.len() > 1 {
                    format!(", {} the most", worst.class)
                } else {
                    String::new()
                };
                write!(out, "{names} got worse{whose}: {}", worst.describe())
            }
            Self::SlowKind(cell, split) => write!(
                out,
                "{} got worse: {} {} ({})",
                cell.class,
                split.requests(),
                lose(cell.metric, split.inside.added_ms),
                change(split.inside.ratio)
            ),
            Self::Hung(hang) => write!(out, "candidate: {}", CaveatDetail::Hung(*hang)),
            Self::LessCapacity(cell) => {
                write!(
                    out,
                    "the candidate serves less at full load: {}",
                    cell.describe()
                )
            }
            Self::NoRegression {
                least_known,
                apart_from_chance,
                unjudged,
            } => {
                write!(out, "no regression found")?;
                if let Some((_, ratio)) = least_known {
                    let loss = ((ratio - 1.0) * 100.0 - 1e-6).ceil();
                    write!(
                        out,
                        "; with 95% confidence, no class's p95 latency rose by more than {loss}%"
                    )?;
                    if *apart_from_chance {
                        write!(
                            out,
                            ", once rare pauses and noise between runs are left out"
                        )?;
                    }
                }
                if !unjudged.is_empty() {
                    write!(out, "; too few requests to judge: {}", listed(unjudged, 3))?;
                }
                Ok(())
            }
            Self::WorseAnswers { quality, after } => {
                if let Some(first) = after {
                    write!(out, "{first}; ")?;
                }
                write!(out, "the candidate answers worse: {}", quality.describe())
            }
        }
    }
}

impl Display for RankingHeadline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ranked {
                best,
                passed,
                failed,
                of,
            } => {
                write!(
                    out,
                    "of {of} candidates, {passed} passed and {failed} failed"
                )?;
                if passed + failed < *of {
                    write!(out, "; {} got no verdict", of - passed - failed)?;
                }
                best.iter()
                    .try_for_each(|best| write!(out, "; the best that passed is {best}"))
            }
            Self::FirstBad(names) if names.len() == 1 => {
                write!(out, "the first bad candidate is {}", names[0])
            }
            Self::FirstBad(names) => write!(
                out,
                "the first bad candidate is one of {}; only the last of them got a verdict",
                listed(names, 8)
            ),
            Self::NoneBad => write!(
                out,
                "no candidate that was checked is bad, and the last one passes"
            ),
            Self::Undecided(names) => {
                write!(
                    out,
                    "no candidate failed, and there is no verdict on {}",
                    listed(names, 8)
                )
            }
        }
    }
}

impl Display for SloReason {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.figure {
            SloFigure::Unmeasured => write!(out, "no {} has this measurement", self.counts)?,
            SloFigure::Declined => write!(out, "the model has seen nothing like this load")?,
            SloFigure::Rate { value, unit } => write!(out, "{} {unit}", quantity(*value))?,
            SloFigure::Errors {
                rate,
                requests,
                failures,
            } => {
                write!(
                    out,
                    "{} of {} failed",
                    percent(*rate),
                    counted(*requests, "request")
                )?;
                if failures.total() > 0 {
                    write!(out, " ({failures})")?;
                }
            }
            SloFigure::Latency {
                ms,
                failures,
                attainment,
                hidden_share,
            } => {
                match (ms, failures) {
                    (Some(ms), _) => write!(out, "{}", latency(*ms))?,
                    (None, Some(failures)) => {
                        write!(out, "failed requests ({failures}) reach this percentile")?
                    }
                    (None, None) => {
                        write!(out, "requests that showed no output reach this percentile")?
                    }
                }
                write!(out, "; {} stayed within the limit", percent(*attainment))?;
                if *hidden_share > 0.0 {
                    write!(
                        out,
                        ", and {} without this measurement",
                        percent(*hidden_share)
                    )?;
                }
            }
        }
        if let Some(needed) = self.requests_needed {
            write!(out, "; needs {}", counted(needed, self.counts))?;
        }
        Ok(())
    }
}

impl Display for Subset {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::PromptTokens { least, most } => {
                write!(out, "{}–{} tokens", count(least), count(most))
            }
            Self::CachedOnBaseline(true) => write!(out, "cached on the baseline"),
            Self::CachedOnBaseline(false) => write!(out, "not cached on the baseline"),
            Self::Time { from_us, to_us } => {
                write!(
                    out,
                    "{} to {}",
                    span(from_us as f64 / 1e6),
                    span(to_us as f64 / 1e6)
                )
            }
        }
    }
}

/// What some requests lose: `wait 800 ms longer for their first token`.
fn lose(metric: Metric, added_ms: f64) -> String {
    let time = latency(added_ms);
    match metric {
        Metric::Ttft => format!("wait {time} longer for their first token"),
        Metric::Tpot | Metric::Itl => format!("take {time} longer for each token"),
        Metric::Stall => format!("pause {time} longer"),
        Metric::E2e | Metric::Task | Metric::Capacity => format!("take {time} longer"),
        Metric::ErrorRate => "fail".into(),
    }
}

impl Split {
    /// `requests with tools`
    pub fn requests(&self) -> String {
        let with = if self.has_it { "with" } else { "without" };
        format!("requests {with} {}", self.in_detail)
    }

    fn describe(&self, class: &str, metric: Metric) -> String {
        // Fewer than this are what chance hurts in any run.
        const SOME_OTHERS: f64 = 0.03;
        let others = if metric == Metric::ErrorRate {
            "most others do not".into()
        } else if self.others_hurt > SOME_OTHERS {
            format!("{} of the others lose much too", percent(self.others_hurt))
        } else if self.outside.ratio < REAL_SHIFT || self.outside.added_ms <= metric.floor_ms() {
            "the others are unchanged".into()
        } else {
            format!("the others {}", lose(metric, self.outside.added_ms))
        };
        format!(
            "{}, {} of {class}, {}; {others}",
            self.requests(),
            percent(self.share_of_class),
            lose(metric, self.inside.added_ms)
        )
    }
}

impl Explanation {
    /// How many requests are hurt, and by how much.
    pub fn who_is_hurt(&self) -> Option<String> {
        let hurt = self.hurt.as_ref()?;
        Some(format!(
            "{} of {} ({} of all requests) {}",
            percent(hurt.share_of_class),
            self.class,
            percent(hurt.share_of_traffic),
            lose(self.metric, hurt.loss.added_ms)
        ))
    }
}

impl Display for Pattern {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let pattern = match self {
            Pattern::Errors(failures) => format!("requests fail: {failures}"),
            Pattern::LostCacheHits { before, after } => format!(
                "looks like lost cache hits: {} of prompt tokens were cached, now {}",
                percent(*before),
                percent(*after)
            ),
            Pattern::LargerChunks { before, after } => format!(
                "looks like larger chunks: tokens per chunk went from {} to {}, and replies take \
                 no longer",
                quantity(*before),
                quantity(*after)
            ),
            Pattern::LostAcceptance(steps) => {
                format!("looks like lost acceptance of drafts: {steps}")
            }
            Pattern::SlowerSteps(steps) => format!("looks like slower steps: {steps}"),
            Pattern::Prefill { ratio } => format!(
                "looks like prefill, or other work before the first token: even the quickest \
                 requests have TTFT {}",
                change(*ratio)
            ),
            Pattern::Decode { ratio } => format!(
                "looks like decode: even the quickest requests have TPOT {}",
                change(*ratio)
            ),
            Pattern::Episode { share, start_us } => format!(
                "looks like a brief slowdown: {} of the added time falls shortly after {}",
                percent(*share),
                span(*start_us as f64 / 1e6)
            ),
            Pattern::Stalls => {
                "looks like stalls: most requests are as fast as before, and some pause".into()
            }
            Pattern::Queueing => "looks like queueing: the quickest requests change little, and \
                                  the rest wait longer to start"
                .into(),
            Pattern::PrefillOfOthers => "looks like the prefill of other requests: the quickest \
                                         are unchanged, and the rest pause longer"
                .into(),
            Pattern::LessCapacity => "the loss shows only when the server is full".into(),
            Pattern::LaterStart => "the time is lost before the first token".into(),
            Pattern::Unclear => "no single cause stands out".into(),
        };
        out.write_str(&pattern)
    }
}

impl Display for Diagnosis {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match (&self.split, &self.pattern) {
            (None, pattern) => pattern.fmt(out)?,
            (Some(split), Pattern::Unclear | Pattern::LaterStart) => {
                out.write_str(&split.describe(&self.class, self.metric))?;
            }
            (Some(split), pattern) => {
                write!(
                    out,
                    "{}; {pattern}",
                    split.describe(&self.class, self.metric)
                )?;
            }
        }
        if let Some((prompts, share)) = self.mostly_in {
            write!(
                out,
                "; prompts of {prompts} carry {} of the added time",
                percent(share)
            )?;
        }
        if !self.settings.is_empty() {
            write!(
                out,
                "; a changed setting could explain it: {}",
                listed(&self.settings, 3)
            )?;
        }
        let changes: Vec<String> = self
            .server_changes
            .iter()
            .take(3)
            .map(ToString::to_string)
            .collect();
        if changes.is_empty() {
            Ok(())
        } else {
            write!(out, "; the server reports {}", changes.join(", "))
        }
    }
}

/// `queue time 2.00 ms → 310 ms`
impl Display for ServerChange {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (name, show): (&str, fn(f64) -> String) = match self.figure {
            ServerFigure::Preemptions => ("preemptions", quantity),
            ServerFigure::QueueTime => ("queue time", latency),
            ServerFigure::PrefillTime => ("prefill time", latency),
            ServerFigure::PrefixHits => ("prefix hits", percent),
            ServerFigure::KvCacheUse => ("peak KV cache use", percent),
            ServerFigure::GpuUse => ("GPU use", percent),
            ServerFigure::GpuWatts => ("GPU watts", quantity),
        };
        write!(out, "{name} {} → {}", show(self.before), show(self.after))
    }
}

/// `KV blocks 8,192 → 4,096`
impl Display for SettingChange {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let name = match self.setting {
            Setting::MaxRunning => "the limit on running requests",
            Setting::BatchTokens => "tokens in a batch",
            Setting::KvBlocks => "KV blocks",
            Setting::KvTokens => "KV tokens",
            Setting::BlockTokens => "tokens in a KV block",
            Setting::PrefixCaching => "prefix caching",
            Setting::Replicas => "workers or ranks",
            Setting::Workers => "workers",
            Setting::Ranks => "data-parallel ranks",
            Setting::PrefillWorkers => "prefill workers",
        };
        let [before, after] = [self.before, self.after].map(|value| match self.setting {
            Setting::PrefixCaching => if value > 0.0 { "on" } else { "off" }.into(),
            _ => count(value as u64),
        });
        write!(out, "{name} {before} → {after}")
    }
}
