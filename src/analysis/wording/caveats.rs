//! The message of each caveat.

use std::fmt::{self, Display, Formatter};

use super::list::listed;
use crate::analysis::{Basis, CaveatDetail, Cell, Failures, Hang, ShardFault, material_loss};
use crate::trace::{CacheCount, Name, Reason, ReplicaSign};
use crate::units::{change, count, counted, latency, percent, quantity, span};

fn requests(number: usize) -> String {
    counted(number, "request")
}

impl Display for CaveatDetail {
    #[expect(
        clippy::too_many_lines,
        reason = "a table with one message for each caveat"
    )]
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let message = match self {
            Self::Input(note) | Self::Telemetry(note) => note.clone(),
            Self::Lost(lost) => lost.to_string(),
            Self::Live(finding) => finding.to_string(),
            Self::Hung(Hang {
                silence_s,
                served,
                open,
            }) => format!(
                "the server hung: with {} open it showed nothing for {}, after it had served {} \
                 in that run",
                requests(*open),
                span(*silence_s),
                count(*served)
            ),
            Self::NoTasks => "no task has more than one request, so a task's time is only a \
                              request's; calls that are made in plain text are not seen"
                .into(),
            Self::PeakOverCapacity { peak, capacity } => format!(
                "the trace's busiest minute has {} requests/s, and the candidate serves {} at \
                 most, so its queue would grow for longer than a run shows",
                quantity(*peak),
                quantity(*capacity)
            ),
            Self::UnknownTaskEnds => "the trace does not show where its tasks end, as no reply \
                                      says that it called a tool and no session has a name; a \
                                      task whose history was summed up looks like two short ones"
                .into(),
            Self::MissedOnSample(result) => format!(
                "{} misses {} ({}), but the table has only a part of the requests",
                result.class, result.slo, result.reason
            ),
            Self::MissedOnReplica(result) => format!(
                "on a real replica with its share of the peak, {} misses {}: {}",
                result.class, result.slo, result.reason
            ),
            Self::PoorFit {
                error,
                by_cache: true,
            } => format!(
                "the model cannot explain the server's cache hits, and its times are off by {}. \
                 The likely cause is several replicas with a cache each",
                percent(*error)
            ),
            Self::PoorFit {
                error,
                by_cache: false,
            } => format!(
                "the model is off by {} on its own runs, which is too much to rely on. The likely \
                 cause is several replicas behind the address, data-parallel ranks (--ranks), \
                 separate prefill workers (--split), or other work on its machine",
                percent(*error)
            ),
            Self::UntriedLimit { limit, value } => format!(
                "the model's runs say too little of what {limit} = {} would do. The run that would \
                 help is `tailgate plan --target` on a replica with that limit",
                count(*value)
            ),
            Self::LikelyNoFleet(missed) => format!(
                "behind this router, no number of replicas keeps {} within {} for sure ({}); try \
                 another --router or a looser SLO",
                missed.class, missed.slo, missed.reason
            ),
            Self::UnnamedReplica => {
                "the model's recording names no replica, and is taken to be of \
                                     one; if it is of several, the fleet is far too small"
                    .into()
            }
            Self::HeldToSeen(running) => format!(
                "no replica is planned to run over {running} requests at once, since the model has \
                 seen too little of larger batches; fewer replicas may do"
            ),
            Self::AssumedOrder(order) => format!(
                "the trace has priorities, and no run has shown that the server honours them; they \
                 are taken as {order}, which --queue-order changes"
            ),
            Self::SeveralReplicas(sign) => {
                let sign = match sign {
                    ReplicaSign::Published(replicas) => {
                        format!("it says that it has {replicas} workers or data-parallel ranks")
                    }
                    ReplicaSign::Caches(misses) => format!(
                        "one prompt missed the cache {misses} times before it was found there"
                    ),
                    ReplicaSign::Times => {
                        "its replies end between each other's steps; name each in the column \
                         `replica`, or fit with --ranks 1 if it is one"
                            .into()
                    }
                    ReplicaSign::Counters => {
                        "its counters are those of one server among several".into()
                    }
                };
                format!(
                    "the target seems to be several replicas, which the model would take for one: \
                     {sign}"
                )
            }
            Self::MayBeDrift { cell, slowness } => format!(
                "{} has {}, but the candidate's one run was only {} slower, as runs of one server \
                 can be, and a queue magnifies that",
                cell.class,
                cell.describe(),
                percent(*slowness)
            ),
            Self::UnfinishedSweep(name) => format!("the sweep of {name} is unfinished"),
            Self::NoLevelPassed => "nothing was shown to meet the SLOs, and not everything was \
                                    shown to miss them"
                .into(),
            Self::Unlike { name, what, first } => {
                format!("{name} had other {what} than {first}, so their costs do not compare")
            }
            Self::Unpriced(name) => format!("{name} has no price"),
            Self::Lighter { name, than } => format!(
                "{name} was sent smaller requests than {than}, so their costs do not compare"
            ),
            Self::ServerGone {
                target,
                after_s,
                served,
                since,
            } => {
                let at_target = target
                    .as_ref()
                    .map(|target| format!(" at {target}"))
                    .unwrap_or_default();
                let when = match after_s {
                    Some(seconds) => format!(
                        "{} into the run, after it had served {}",
                        span(*seconds),
                        requests(*served)
                    ),
                    None => "before it had served any request of the run".into(),
                };
                format!("the server{at_target} went away {when}; then came {since}")
            }
            Self::Unfinished { rows, planned } => format!(
                "the run is incomplete: it was killed or is still going, and its journal has {} \
                 of {}",
                count(*rows),
                counted(*planned, "request")
            ),
            Self::ClientLag { p99_ms } => format!(
                "the client sent late (p99 lag {}), enough to change the result; the server is \
                 not to blame",
                latency(*p99_ms)
            ),
            Self::LacksTimes {
                class,
                requests: lacking,
            } => format!("{} of {class} lack lag_us or e2e_us", requests(*lacking)),
            Self::UnknownOutcomes {
                requests: unknown,
                of,
            } => format!(
                "the outcome of {} of {} is unknown",
                count(*unknown),
                requests(*of)
            ),
            Self::MostlyFailed { rate, failures } => {
                format!("{} of the requests failed ({failures})", percent(*rate))
            }
            Self::DuplicateRows { rows } => {
                format!("{} have the id and copy of another", counted(*rows, "row"))
            }
            Self::NotSent {
                reason,
                requests: number,
                of,
            } => not_sent(*reason, &format!("{} of {}", count(*number), requests(*of))),
            Self::ClassSkipped { class, share } => format!(
                "{} of {class} was skipped, and so is not judged",
                percent(*share)
            ),
            Self::ClassServedShort { class, share } => format!(
                "only {} of the tokens asked for {class} were served, so it was not put to the \
                 test",
                percent(*share)
            ),
            Self::TokensOffPlan {
                what,
                served,
                asked,
            } => format!(
                "{} {what} tokens were served for {} asked",
                count(*served),
                count(*asked)
            ),
            Self::RowsOffPlan { planned, rows } => format!(
                "the run planned {} and the file has {}",
                counted(*planned, "row"),
                count(*rows)
            ),
            Self::Waits { requests } => format!(
                "{} waited for the turn before, which postponed load",
                counted(*requests, "follow-up")
            ),
            Self::LoadFellBehind { share } => format!(
                "only {} of the planned requests were due in time, as slow replies held up the \
                 turns after them",
                percent(*share)
            ),
            Self::ShortenedTools { slo } => format!(
                "{slo} cannot be met for certain, as --speed or --max-gap has shortened the \
                 tools' times"
            ),
            Self::FewLinks { linked, of } => format!(
                "only {} of {} were linked to the turn before, so tasks look shorter than they \
                 were and those turns do not wait in a replay",
                count(*linked),
                counted(*of, "follow-up")
            ),
            Self::UnknownContent { prompts, replies } => format!(
                "items of a kind that tailgate does not know are in the prompts of {} and the \
                 replies of {}; they count as input and output",
                requests(*prompts),
                count(*replies)
            ),
            Self::EstimatedCounts { share } => format!(
                "token counts are estimates in {} of the completed requests",
                percent(*share)
            ),
            Self::Resent { requests: resent } => format!(
                "{} had to be sent twice, as the server closed a connection unanswered",
                requests(*resent)
            ),
            Self::FewCacheHits { reported, expected } => format!(
                "{} of prompt tokens were cache hits, where the trace allows {}: the cache is off \
                 or too small, or a balancer scatters conversations",
                percent(*reported),
                percent(*expected)
            ),
            Self::SeveralModels(names) => format!(
                "the server answered as more models than were asked for: {}",
                names.join(", ")
            ),
            Self::NoOutput { streams } => format!(
                "{} ended without any output, so only E2E is known of them",
                counted(*streams, "stream")
            ),
            Self::UntrustedCacheCount(CacheCount::NotPrefixHits) => {
                "the server calls words cached that it was never sent, so its count is not of \
                 prefix hits; those hits count as unknown"
                    .into()
            }
            Self::UntrustedCacheCount(CacheCount::OverThePrompt) => {
                "the server counts more cached tokens than a prompt has, which is impossible; \
                 those hits count as unknown"
                    .into()
            }
            Self::ImpossibleCacheCounts { requests: number } => format!(
                "the server counted more cached tokens than the prompt has in {}, which is \
                 impossible; those hits count as unknown",
                requests(*number)
            ),
            Self::NotReproduced { what, requests } => format!(
                "not reproduced in {}: {what}",
                counted(*requests, "request")
            ),
            Self::Predicted => {
                "the fleet's figures are predicted by a model, and were not measured".into()
            }
            Self::Unseen {
                class,
                is_declined,
                concurrency,
                prompt_tokens,
            } => {
                let effect = if *is_declined {
                    "far outside what the model has seen, so it has no prediction"
                } else {
                    "outside what the model has seen, so its intervals are wider"
                };
                format!(
                    "{class} lies {effect}. The run that would help is `tailgate replay \
                     --concurrency {concurrency} --input-tokens {prompt_tokens}`"
                )
            }
            Self::WithinInterval {
                slo,
                class,
                interval_ms: [low, high],
            } => format!(
                "{class} may meet or miss {slo}: the model says {} to {}",
                latency(*low),
                latency(*high)
            ),
            Self::NotConfirmed => "a real run on one replica was slower than the model said, even \
                                   after a new fit"
                .into(),
            Self::Simulated => "the server is simulated".into(),
            Self::Shards(faults) => listed(faults, 8),
            Self::Bursts { share } => format!(
                "chunks came in bursts in {} of the streams, so TTFT and gaps may show a buffer \
                 and not the model",
                percent(*share)
            ),
            Self::HiddenPace { slo } => {
                format!("{slo} cannot be met for certain, as tokens came many at a time")
            }
            Self::SloUndecided(result) => format!(
                "{} cannot be judged for {}: {}",
                result.slo, result.class, result.reason
            ),

            Self::ForeignTraffic {
                share,
                what,
                server,
                client,
            } => format!(
                "at least {} of the server's work was someone else's: it counted {} {what}, and \
                 this run {}",
                percent(*share),
                count(*server as u64),
                count(*client as u64)
            ),
            Self::UnfairBaseline(detail) => {
                format!("the baseline is not a fair comparison, as {detail}")
            }
            Self::FewerCounted { server, client } => format!(
                "the server counted {} requests, and the client completed {}",
                count(*server as u64),
                count(*client as u64)
            ),
            Self::OtherConcurrency { server, client } => format!(
                "the server held {} requests on average, and rate × latency gives {}",
                quantity(*server),
                quantity(*client)
            ),

            Self::OfSide {
                side,
                origin: Some(origin),
                detail,
            } => format!("{side} {origin}: {detail}"),
            Self::OfSide {
                side,
                origin: None,
                detail,
            } => format!("{side}: {detail}"),
            Self::NotARun { origin } => format!(
                "{origin} is not a run of `tailgate replay`, so these are numbers without a \
                 verdict"
            ),
            Self::Unpaired => {
                "the runs have no request in common, so these are numbers without a verdict".into()
            }
            Self::NoCounterpart(origin) => {
                format!("{origin} is left out, as the other side has no run of its requests")
            }
            Self::NoRepeat { origin, of } => format!("{origin} is no repeat of {of}"),
            Self::OtherLoad {
                baseline,
                candidate,
            } => format!(
                "the baseline's run had {} and the candidate's {}, so the requests that are \
                 compared met different loads",
                counted(*baseline, "request"),
                count(*candidate)
            ),
            Self::OtherSlots => "the runs were not made at the same --concurrency".into(),
            Self::OtherSchedule { apart_ms } => format!(
                "the runs followed different schedules, up to {} apart",
                latency(*apart_ms)
            ),
            Self::RowsLacking {
                of,
                candidate,
                baseline,
            } => format!(
                "of {}, the candidate lacks {} and the baseline {}",
                requests(*of),
                count(*candidate),
                count(*baseline)
            ),
            Self::OneSided {
                requests: lost,
                share,
            } => format!(
                "{} ({}) were skipped or not measured on one side only",
                requests(*lost),
                percent(*share)
            ),
            Self::BothSkipped { share } => {
                format!("both sides skipped {} of the trace", percent(*share))
            }
            Self::ClassThinned {
                class,
                compared,
                of,
            } => format!(
                "only {} of the {} of {class} can be compared",
                count(*compared),
                requests(*of)
            ),
            Self::TokensDiffer { class, what, ratio } => format!(
                "the candidate served {} {what} tokens for {class}, so the sides did different \
                 work",
                change(*ratio)
            ),
            Self::MeasuredOnOneSide {
                class,
                requests: number,
            } => format!(
                "{} of {class} have a first token or a token count on one side only",
                requests(*number)
            ),
            Self::BaselineFailing {
                class,
                share,
                failures,
            } => format!(
                "the baseline itself failed {} of {class} ({failures})",
                percent(*share)
            ),
            Self::ModelsDiffer {
                baseline,
                candidate,
                asked,
            } => {
                let [baseline, candidate, asked] = [baseline, candidate, asked]
                    .map(|names: &Vec<Name>| names[..names.len().min(8)].join(", "));
                format!(
                    "the sides answered as different models: the baseline as {baseline} and the \
                     candidate as {candidate}, though both were asked for {asked}"
                )
            }
            Self::CacheDiffers {
                baseline,
                candidate,
            } => format!(
                "{} of prompt tokens were cached on the baseline and {} on the candidate",
                percent(*baseline),
                percent(*candidate)
            ),
            Self::SharedSalt => "runs on one address had the same --salt and so the same prompts, \
                                 and the later may have hit the cache of the earlier"
                .into(),
            Self::ManifestDiffers {
                name,
                baseline,
                candidate,
            } => {
                let shown = |values: &[String]| {
                    if values.is_empty() {
                        "none".into()
                    } else {
                        values.join(", ")
                    }
                };
                format!("{name} differs: {} → {}", shown(baseline), shown(candidate))
            }
            Self::CacheStateDiffers {
                baseline,
                candidate,
            } => format!(
                "cache state differs: {} → {}",
                listed(baseline, 4),
                listed(candidate, 4)
            ),
            Self::Speculation { sides, is_recorded } => {
                super::speculation::description(sides, *is_recorded)
            }
            Self::ModelledAcceptance {
                is_recorded: true, ..
            } => "the server speculates, and each request is modelled with the tokens a step that \
                 it had in the trace"
                .into(),
            Self::ModelledAcceptance { natural, .. } => format!(
                "the server speculates, and the trace has no steps, so each request is modelled \
                 with the {} tokens a step of natural prompts",
                quantity(*natural)
            ),
            Self::UnknownSteps => {
                "the server speculates, and neither its replies nor its metrics show how many \
                 steps they took"
                    .into()
            }
            Self::EstimatedDecodeTime => {
                "the server speculates, and replies that came whole do not show how long they \
                 were decoded, so that is estimated from the time of a step"
                    .into()
            }
            Self::LargeChunks { recorded } => format!(
                "the trace's chunks hold {} tokens each, which is more than a step gives on \
                 natural prompts. If a gateway joined them, the model is too fast",
                quantity(*recorded)
            ),
            Self::RemembersReplies => {
                "a server drafts from replies that it gave before, so the probes may differ only \
                 because one side had seen their prompts"
                    .into()
            }
            Self::FewerDrafts {
                class,
                found,
                expected,
            } => format!(
                "the server gets {} tokens a step on requests of {class}, where {} were expected \
                 of made-up words. It makes fewer drafts for such requests or under this load, \
                 which the figures allow for",
                quantity(*found),
                quantity(*expected)
            ),
            Self::NoDraftsWithOptions { side, requests } => format!(
                "the {} makes no drafts for the options of {}",
                side.map_or("server".into(), |side| side.to_string()),
                counted(*requests, "request")
            ),
            Self::LighterDecode { factor } => format!(
                "the server accepts more drafts on made-up words than on real text, which needs \
                 {} times the decoding, so the load was too light",
                quantity(*factor)
            ),
            Self::ProbeShowsNoGain { recorded } => format!(
                "production had {} tokens a step, and the baseline gains nothing from its drafts \
                 on the probe's prompts, so a loss of acceptance would not show",
                quantity(*recorded)
            ),
            Self::Loops { percent } => format!(
                "{percent}% of the candidate's replies to natural prompts only repeat themselves, \
                 so its acceptance of drafts says nothing about real text"
            ),
            Self::ChunkSize {
                baseline,
                candidate,
            } => format!(
                "tokens per chunk went from {} to {}, which moves TTFT and stalls at the same \
                 speed",
                quantity(*baseline),
                quantity(*candidate)
            ),
            Self::OlderRelease { origin } => format!(
                "{origin} was sent or timed as an older release did it, and the other runs were \
                 not"
            ),
            Self::OnePair => "one run on each server cannot tell a small regression from noise \
                              between runs"
                .into(),
            Self::TakenAsDrift(cell) => format!(
                "the candidate's runs were a little slower, as runs of one server can be, and a \
                 queue magnifies that: as measured, {} has {} {}",
                cell.class,
                cell.name(),
                change(cell.measured_ratio.unwrap_or(1.0))
            ),
            Self::SettingDiffers(change) => format!("a setting differs: {change}"),
            Self::Overloaded { carried, times } => format!(
                "the baseline cannot carry this load: it kept up with {} of it. If the trace is a \
                 fleet's, one replica could take about 1/{times} of what was sent",
                percent(*carried)
            ),
            Self::CapacityUnknown(cell) if cell.ratio.is_none() => {
                "capacity was not measured: the budget left no run at full load that was long \
                 enough. Twice the budget may do"
                    .into()
            }
            Self::CapacityUnknown(cell) => format!(
                "the budget ended before a loss was confirmed or ruled out: {}. Twice the budget \
                 would likely settle it",
                cell.describe()
            ),
            Self::TooFewPairs { pairs, needed } => format!(
                "the budget had room for {} of runs, and a pass takes {needed}. About {} times \
                 the budget would settle it",
                counted(*pairs, "pair"),
                4 / pairs
            ),
            Self::NeverFull { open } => format!(
                "the baseline ran all {} at once, so its capacity may be higher, and a loss \
                 beyond that number is not seen",
                counted(*open, "open request")
            ),
            Self::ClassesLeftOut { share } => format!(
                "the budget had no room for classes with {} of the requests",
                percent(*share)
            ),
            Self::KindsLeftOut { class, share } => format!(
                "the budget had no room for the options of {} of {class}",
                percent(*share)
            ),
            Self::MissedOnStretches(result) => format!(
                "{} misses {} ({}), but on parts of the trace that are busier than the rest",
                result.class, result.slo, result.reason
            ),
            Self::SmallClasses { classes, needed } => {
                let sizes = listed(
                    classes
                        .iter()
                        .map(|(class, requests)| format!("{class} has {requests}")),
                    5,
                );
                let sizes = if classes.is_empty() {
                    "none was measured"
                } else {
                    &sizes
                };
                format!("too few requests to judge: a class needs {needed}, and {sizes}")
            }
            Self::ThinCells(cells) => format!(
                "{} of the p95s and p99s rest on few requests: a p95 needs 200 of its class, and \
                 a p99 1,000",
                count(*cells)
            ),
            Self::Unconfirmed(cell) => unconfirmed(cell),
            Self::BaselineUnanswered { questions } => format!(
                "the baseline gave no answer to {}",
                counted(*questions, "question")
            ),
            Self::BaselineAlwaysWrong => {
                "the baseline got no question right, so quality could not fall".into()
            }

            Self::AtLevel {
                over,
                level,
                detail,
            } => format!("at {over} {level}, {detail}"),
            Self::ClientLimited { over, level } => format!(
                "at {over} {level} the client was the limit, so that step counts for nothing"
            ),
            Self::PassedAboveAFailure { over, level } => {
                format!("at {over} {level} the server passed, though a lower level did not")
            }
            Self::ShortStep { step_s, request_s } => format!(
                "the passing level ran for only {}, and its slowest requests took {} each",
                span(*step_s),
                span(*request_s)
            ),
            Self::MixedSamples => "the trace joins samples of different shares, so its peak is \
                                   unknown and no fleet is sized"
                .into(),
            Self::BurstsReplaced { over } => format!(
                "--over {over} replaced the trace's own bursts, so the fleet may be too small for \
                 them"
            ),
            Self::LighterRequests { share } => format!(
                "the passing step's requests were {} of the whole traffic's size, so the cost is \
                 too low; the fleet allows for it",
                percent(*share)
            ),
            Self::NoLatencySlo(classes) => {
                format!("no SLO on a latency applies to {}", classes.join(", "))
            }
        };
        out.write_str(&message)
    }
}

fn unconfirmed(cell: &Cell) -> String {
    let message = match cell.bound {
        Some(bound) if cell.reason == Basis::NotRuledOut => format!(
            "a loss of {:.0}% is not ruled out for {}: {}; it may be up to {}",
            material_loss(cell) * 100.0,
            cell.class,
            cell.describe(),
            change(bound.at_most)
        ),

        _ => format!(
            "{} may have got worse, but it is not confirmed: {}",
            cell.class,
            cell.describe()
        ),
    };
    let advice = cell
        .traffic_needed
        .map(|times| format!(". About {times}× as much traffic would settle it"));
    message + &advice.unwrap_or_default()
}

fn not_sent(reason: Option<Reason>, of_all: &str) -> String {
    match reason {
        Some(Reason::Interrupted) => format!("the run was interrupted, with {of_all} unfinished"),
        Some(Reason::ErrorStop) => {
            format!("the run was stopped on errors, with {of_all} unfinished")
        }
        Some(Reason::QueueStop) => {
            format!("the run was stopped as the server's queue only grew, with {of_all} unfinished")
        }
        Some(Reason::ClientLimit) => {
            format!("the client ran out of files or ports for {of_all}; the server is not to blame")
        }
        Some(Reason::InFlightCap) => {
            format!(
                "{of_all} were skipped at the in-flight cap, so the server saw less load than \
                 planned"
            )
        }
        Some(Reason::OverContext) => {
            format!("{of_all} were skipped, as they do not fit the server's context")
        }
        Some(Reason::SourceFailed) => {
            format!("{of_all} were skipped, as they had failed in the trace")
        }
        Some(Reason::NoTokenCounts) => {
            format!("{of_all} were skipped, as the trace has no token counts for them")
        }
        Some(Reason::NotMirrored) => format!(
            "{of_all} were not mirrored, as they would store state or run a tool on the server, or \
             are not JSON"
        ),
        Some(Reason::EndlessReply) => {
            format!("{of_all} went on far past their cap, and were cut as failures")
        }
        None => format!("{of_all} were skipped"),
    }
}

impl Display for ShardFault {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let name = |shard: &Option<(u16, u16)>| {
            shard.map_or("the run".into(), |(index, count)| {
                format!("shard {index}/{count}")
            })
        };
        match self {
            Self::Twice(shard) => write!(out, "{} is there twice", name(shard)),
            Self::Foreign(shard) => {
                write!(
                    out,
                    "{} had another trace, load, salt or start than the rest",
                    name(shard)
                )
            }
            Self::Late(shard, ms) => {
                write!(
                    out,
                    "{} started {} late",
                    name(shard),
                    span(f64::from(*ms.max(&100)) / 1e3)
                )
            }
            Self::Missing(shard) => write!(out, "{} is missing", name(shard)),
            Self::StrayRun => write!(out, "a run without shards lies among them"),
        }
    }
}

/// `10 http_error 429, 2 timeout`, the most frequent first.
impl Display for Failures {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<_> = self.0.iter().collect();
        kinds.sort_by_key(|(_, requests)| std::cmp::Reverse(**requests));
        for (index, ((outcome, status), requests)) in kinds.into_iter().enumerate() {
            write!(
                out,
                "{}{} {outcome}",
                if index == 0 { "" } else { ", " },
                count(*requests)
            )?;
            if let Some(status) = status {
                write!(out, " {status}")?;
            }
        }
        Ok(())
    }
}
