//! What to do about each kind of caveat.

use crate::analysis::{CaveatDetail, CaveatKind};

pub fn remedy(detail: &CaveatDetail) -> &'static str {
    let own = match detail {
        CaveatDetail::Live(finding) => finding.own_remedy(),
        _ => None,
    };
    own.unwrap_or(of_kind(detail.kind()))
}

#[expect(
    clippy::too_many_lines,
    reason = "a table with one remedy for each kind"
)]
fn of_kind(kind: CaveatKind) -> &'static str {
    match kind {
        CaveatKind::ClientLag => {
            "Give the client free cores on a machine of its own, or lower --speed or --load"
        }
        CaveatKind::ClientLimit => {
            "Raise `ulimit -n` and net.ipv4.ip_local_port_range on the client"
        }
        CaveatKind::Incomplete => "Remove the cause and run it again to its end",
        CaveatKind::MissingRows => {
            "Use whole runs of one trace with the same flags, and in a closed loop --limit, not \
             --duration"
        }
        CaveatKind::DuplicateRows => {
            "Give repeats as separate files after --baseline and --candidate"
        }
        CaveatKind::Skipped => {
            "See a run's `reason` column; the server's context, --max-in-flight and a mirror's \
             limits decide what cannot be sent"
        }
        CaveatKind::NotARun => "Compare two runs of one trace, or two recordings",
        CaveatKind::NoLatencies => {
            "To compare the servers too, use a recording, or name a log's latencies with --column"
        }
        CaveatKind::UnequalLoad => {
            "Give each replica of both sides the same load, and name the replicas in the recording"
        }
        CaveatKind::Overlap => {
            "Send both sides the same kind of traffic, as `tailgate record --mirror` does"
        }
        CaveatKind::Refusals => "Look up the failed requests in the server's log",
        CaveatKind::ReplyLength => {
            "Read some of its replies, and check its chat template and its default sampling"
        }
        CaveatKind::TrafficDiffers => {
            "If the baseline is the trace that you replay, take a new one"
        }
        CaveatKind::Unpaired | CaveatKind::ScheduleDiffers => {
            "Replay the same trace with the same --speed and --load on both"
        }
        CaveatKind::TooFewSamples => "Replay a longer trace, or merge small classes with --config",
        CaveatKind::Unconfirmed => {
            "Give `tailgate check` more --repeats, a larger --budget or a longer trace"
        }
        CaveatKind::Drift => "If a few percent of speed matter to you, run more --repeats",
        CaveatKind::BaselineOverloaded => "Send one replica's share with --replicas N",
        CaveatKind::NeverFull => "Find each side's limit with `tailgate sweep --over concurrency`",
        CaveatKind::Predicted => "Confirm them on the whole fleet before you rely on them",
        CaveatKind::Unseen => "Make that run on one replica, and fit again with it",
        CaveatKind::NotModelled => {
            "Fit the model to runs that have such requests, as `tailgate plan --target` does"
        }
        CaveatKind::Hang => "See that server's log",
        CaveatKind::SeveralReplicas => {
            "Give the address of one replica, or --ranks if these are its data-parallel ranks, or \
             measure the whole with `tailgate sweep`"
        }
        CaveatKind::SeveralModels => "Take one model at a time with --where model=NAME",
        CaveatKind::PoorFit => {
            "Probe one replica that has no other traffic, or measure it with `tailgate sweep`"
        }
        CaveatKind::NoCounts => "Use a source that has token counts, or record with --inject-usage",
        CaveatKind::DroppedRows => {
            "Mend the files or the recorder's limits, and take the trace again"
        }
        CaveatKind::Sample => {
            "For an SLO, replay each side with that --slo and no --load or --speed, which scales \
             the sample up"
        }
        CaveatKind::CoarseTimes => "Use a log with times to the second or finer",
        CaveatKind::CutReplies => "Give a larger --budget, or none, for whole replies",
        CaveatKind::FilledIn => "Check that this is like your traffic",
        CaveatKind::NotInTrace => "Record the traffic with `tailgate record` to test with them",
        CaveatKind::Unlike => "Sweep or plan each with the same trace, flags and SLOs",
        CaveatKind::NoPrice => "Give --hourly-cost NAME=PRICE, the price of one replica",
        CaveatKind::Unresolved => {
            "Give each level more requests, with a longer trace or --duration"
        }
        CaveatKind::WithinInterval => "Add a replica, or measure this load",
        CaveatKind::NotConfirmed => {
            "Check that the replica has no other traffic, or measure it with `tailgate sweep`"
        }
        CaveatKind::Budget => "Give a larger --budget, or none to replay the whole trace",
        CaveatKind::Unmeasured => {
            "Check that the replies stream, that tasks are whole, and that no column was dropped"
        }
        CaveatKind::OnePair => "Run each side three times, as `tailgate check` does by default",
        CaveatKind::MostlyFailed => "See the failures by kind, and the server's log",
        CaveatKind::BaselineFailing => {
            "See the baseline's log; if it is overloaded, lower the load"
        }
        CaveatKind::ServerGone => "See that server's log, start it again, and repeat the run",
        CaveatKind::Resent => {
            "Let the server keep idle connections for 5 s, and see its log for dropped requests"
        }
        CaveatKind::NoOutput => "Turn the server's reasoning or tool parser off for the replay",
        CaveatKind::EndlessReply => "Check that the server honours max_tokens",
        CaveatKind::CacheCount => "Read cache hits from the prefill side's own metrics",
        CaveatKind::ChunkSize => {
            "Check the servers' stream intervals, and any parser or gateway that holds text back"
        }
        CaveatKind::ModelDiffers => {
            "Look for a fallback in the gateway; if the change is meant, ask for that model by its \
             own name"
        }
        CaveatKind::OlderRelease => "Replay the baseline again with this release",
        CaveatKind::UnknownOutcomes => {
            "Give every row a status, or leave the column out with --column status="
        }
        CaveatKind::MixedSamples => {
            "Give the peak with --peak-rate, or sweep inputs that kept one share"
        }
        CaveatKind::TokensDiffer | CaveatKind::TokensOffPlan => {
            "Check that the server has the context for the trace and honours ignore_eos, which \
             some do only with --api chat"
        }
        CaveatKind::EstimatedCounts => {
            "Record with --inject-usage or --tokenizer, and replay on a server that reports usage"
        }
        CaveatKind::CacheState => {
            "Check the servers' cache and routing settings, and that no run reuses another's --salt"
        }
        CaveatKind::Waits => "Use --ignore-dependencies to keep the load fixed",
        CaveatKind::LoadFellBehind => {
            "Judge by the task metric; the other latencies were measured under less load than the \
             trace has"
        }
        CaveatKind::ShortenedTools => {
            "Add load with --load, and shorten people's pauses with --max-pause"
        }
        CaveatKind::FewLinks => {
            "Record for longer than a session lasts, and name the client's session header with \
             `record --session-header`"
        }
        CaveatKind::UnknownContent => {
            "Expect their times and token counts to be right, and their layout to be approximate"
        }
        CaveatKind::BurstyDelivery => {
            "Turn off response buffering in the gateway, or replay against the server directly"
        }
        CaveatKind::NotReproduced => "Check in another way what this costs on your server",
        CaveatKind::Speculation => {
            "To measure on your own text, give --probe-prompts, or --prompts with --stream"
        }
        CaveatKind::Loops => {
            "Read some of its replies, and check its chat template and its drafter"
        }
        CaveatKind::ManifestDiffers => "Check that this is the change you meant to test",
        CaveatKind::Simulated => "Replay on a real server before you decide anything",
        CaveatKind::Shards => {
            "Give every shard the same flags, an empty folder and a --start-at that leaves time to \
             start"
        }
        CaveatKind::Telemetry => {
            "Turn the server's metrics on, name their page with --metrics-url, or add --no-metrics"
        }
        CaveatKind::ForeignTraffic => {
            "Take the server out of service, or stop its other clients, and run again"
        }
        CaveatKind::CountsDiffer => {
            "Look for a gateway that queues requests, or replicas that the metrics leave out"
        }
        CaveatKind::Quality => "Check the questions against the baseline by hand",
        CaveatKind::Unsteady => {
            "Use a longer trace or --duration, so that each step reaches a steady state"
        }
        CaveatKind::Unrepresentative => {
            "Sweep a whole trace over load, with an SLO that every class can meet or miss"
        }
        CaveatKind::Input => "Check that this is what you expect of the file",
    }
}
