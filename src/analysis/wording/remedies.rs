//! What to do about each kind of caveat.

use crate::analysis::Kind;

pub fn remedy(kind: Kind) -> &'static str {
    match kind {
        Kind::ClientLag => "Give the client free cores on a machine of its own, or lower --speed or --load",
        Kind::ClientLimit => "Raise `ulimit -n` and net.ipv4.ip_local_port_range on the client",
        Kind::Incomplete => "Remove the cause and run it again to its end",
        Kind::MissingRows => {
            "Use whole runs of one trace with the same flags, and in a closed loop --limit, not --duration"
        }
        Kind::DuplicateRows => "Give repeats as separate files after --baseline and --candidate",
        Kind::Skipped => {
            "See a run's `reason` column; the server's context and --max-in-flight decide what cannot be sent"
        }
        Kind::NotARun => "Replay one trace on both servers with `tailgate replay` or `tailgate check`",
        Kind::Unpaired | Kind::ScheduleDiffers => {
            "Replay the same trace with the same --speed and --load on both"
        }
        Kind::TooFewSamples => "Replay a longer trace, or merge small classes with --config",
        Kind::Unconfirmed => "Give `tailgate check` more --repeats, a larger --budget or a longer trace",
        Kind::Drift => "If a few percent of speed matter to you, run more --repeats",
        Kind::BaselineOverloaded => "Send one replica's share with --replicas N",
        Kind::NeverFull => "Find each side's limit with `tailgate sweep --over concurrency`",
        Kind::Predicted => "Confirm them on the whole fleet before you rely on them",
        Kind::Unseen => "Make that run on one replica, and fit again with it",
        Kind::NotModelled => {
            "Fit the model to runs that have such requests, as `tailgate plan --target` does"
        }
        Kind::Hang => "See that server's log",
        Kind::SeveralReplicas => {
            "Give the address of one replica, or measure the whole with `tailgate sweep`"
        }
        Kind::SeveralModels => "Take one model at a time with --where model=NAME",
        Kind::PoorFit => "Probe one replica that has no other traffic, or measure it with `tailgate sweep`",
        Kind::NoCounts => "Use a source that has token counts, or record with --inject-usage",
        Kind::DroppedRows => "Mend the source or the recorder's limits, and take the trace again",
        Kind::Sample => {
            "For an SLO, replay each side with that --slo and no --load or --speed, which scales the sample up"
        }
        Kind::CoarseTimes => "Use a log with times to the second or finer",
        Kind::CutReplies => "Give a larger --budget, or none, for whole replies",
        Kind::FilledIn => "Check that this is like your traffic",
        Kind::NotInTrace => "Record the traffic with `tailgate record` to test with them",
        Kind::Unlike => "Sweep or plan each with the same trace, flags and SLOs",
        Kind::NoPrice => "Run it again with --hourly-cost, the price of one replica",
        Kind::Unresolved => "Give each level more requests, with a longer trace or --duration",
        Kind::WithinInterval => "Add a replica, or measure this load",
        Kind::NotConfirmed => {
            "Check that the replica has no other traffic, or measure it with `tailgate sweep`"
        }
        Kind::Budget => "Give a larger --budget, or none to replay the whole trace",
        Kind::Unmeasured => {
            "Check that the replies stream, that tasks are whole, and that no column was dropped"
        }
        Kind::OnePair => "Run each side three times, as `tailgate check` does by default",
        Kind::MostlyFailed => "See the failures by kind, and the server's log",
        Kind::BaselineFailing => "See the baseline's log; if it is overloaded, lower the load",
        Kind::ServerGone => "See that server's log, start it again, and repeat the run",
        Kind::Resent => "Let the server keep idle connections for 5 s, and see its log for dropped requests",
        Kind::NoOutput => "Turn the server's reasoning or tool parser off for the replay",
        Kind::EndlessReply => "Check that the server honours max_tokens",
        Kind::CacheCount => "Read cache hits from the prefill side's own metrics",
        Kind::ChunkSize => {
            "Check the servers' stream intervals, and any parser or gateway that holds text back"
        }
        Kind::ModelDiffers => {
            "Look for a fallback in the gateway; if the change is meant, ask for that model by its own name"
        }
        Kind::OlderRelease => "Replay the baseline again with this release",
        Kind::UnknownOutcomes => "Give every row a status, or leave the column out with --column status=",
        Kind::MixedSamples => "Give the peak with --peak-rate, or sweep inputs that kept one share",
        Kind::TokensDiffer | Kind::TokensOffPlan => {
            "Check that the server honours ignore_eos and has the context for the trace"
        }
        Kind::EstimatedCounts => {
            "Record with --inject-usage or --tokenizer, and replay on a server that reports usage"
        }
        Kind::CacheState => {
            "Check the servers' cache and routing settings, and that no run reuses another's --salt"
        }
        Kind::Waits => "Use --ignore-dependencies to keep the load fixed",
        Kind::LoadFellBehind => {
            "Judge by the task metric; the other latencies were measured under less load than the trace has"
        }
        Kind::ShortenedTools => "Add load with --load, and shorten people's pauses with --max-pause",
        Kind::FewLinks => {
            "Record for longer than a session lasts, and name the client's session header with `record --session-header`"
        }
        Kind::UnknownContent => {
            "Expect their times and token counts to be right, and their layout to be approximate"
        }
        Kind::BurstyDelivery => {
            "Turn off response buffering in the gateway, or replay against the server directly"
        }
        Kind::NotReproduced => "Check in another way what this costs on your server",
        Kind::ManifestDiffers => "Check that this is the change you meant to test",
        Kind::Simulated => "Replay on a real server before you decide anything",
        Kind::Shards => {
            "Give every shard the same flags, an empty folder and a --start-at that leaves time to start"
        }
        Kind::Telemetry => {
            "Turn the server's metrics on, name their page with --metrics-url, or add --no-metrics"
        }
        Kind::ForeignTraffic => "Take the server out of service, or stop its other clients, and run again",
        Kind::CountsDiffer => {
            "Look for a gateway that queues requests, or replicas that the metrics leave out"
        }
        Kind::Quality => "Check the questions against the baseline by hand",
        Kind::Unsteady => "Use a longer trace or --duration, so that each step reaches a steady state",
        Kind::Unrepresentative => {
            "Sweep a whole trace over load, with an SLO that every class can meet or miss"
        }
        Kind::Input => "Check that this is what you expect of the file",
    }
}
