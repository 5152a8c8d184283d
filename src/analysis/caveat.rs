//! Doubts about a result. Each has a kind that programs can match, an effect on the verdict, and a remedy.

use serde::{Deserialize, Serialize};

use crate::trace::words;

words! {
    Effect, "effect" {
        /// Neither a pass nor a fail can be given.
        NoVerdict = "no_verdict",
        /// A regression can still be shown, but its absence cannot.
        NoPass = "no_pass",
        Note = "note",
    }
}

words! {
    Kind, "caveat" {
        ServerGone = "server_gone",
        ClientLag = "client_lag",
        ClientLimit = "client_limit",
        Incomplete = "incomplete",
        MissingRows = "missing_rows",
        DuplicateRows = "duplicate_rows",
        Skipped = "skipped",
        NotARun = "not_a_run",
        Unpaired = "unpaired",
        ScheduleDiffers = "schedule_differs",
        TooFewSamples = "too_few_samples",
        Unconfirmed = "unconfirmed",
        Unmeasured = "unmeasured",
        OnePair = "one_pair",
        MostlyFailed = "mostly_failed",
        BaselineFailing = "baseline_failing",
        TokensDiffer = "tokens_differ",
        TokensOffPlan = "tokens_off_plan",
        EstimatedCounts = "estimated_counts",
        CacheState = "cache_state",
        Waits = "waits",
        BurstyDelivery = "bursty_delivery",
        NotReproduced = "not_reproduced",
        ManifestDiffers = "manifest_differs",
        Simulated = "simulated",
        Input = "input",
        Shards = "shards",
        Telemetry = "telemetry",
        ForeignTraffic = "foreign_traffic",
        CountsDiffer = "counts_differ",
        Quality = "quality",
        Unsteady = "unsteady",
        Unrepresentative = "unrepresentative",
        Resent = "resent",
        NoOutput = "no_output",
        EndlessReply = "endless_reply",
        CacheCount = "cache_count",
        ChunkSize = "chunk_size",
        ModelDiffers = "model_differs",
        OlderRelease = "older_release",
        MixedSamples = "mixed_samples",
        UnknownOutcomes = "unknown_outcomes",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Caveat {
    pub kind: Kind,
    pub effect: Effect,
    pub message: String,
    pub remedy: &'static str,
}

impl Kind {
    pub fn caveat(self, effect: Effect, message: impl Into<String>) -> Caveat {
        Caveat { kind: self, effect, message: message.into(), remedy: self.remedy() }
    }

    pub fn note(self, message: impl Into<String>) -> Caveat {
        self.caveat(Effect::Note, message)
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::ClientLag => {
                "Give the client free cores on a machine of its own, or lower --speed or --load"
            }
            Self::ClientLimit => "Raise `ulimit -n` and net.ipv4.ip_local_port_range on the client",
            Self::Incomplete => "Remove the cause and run it again to its end",
            Self::MissingRows => {
                "Use whole runs of one trace with the same flags, and in a closed loop --limit, not --duration"
            }
            Self::DuplicateRows => "Give repeats as separate files after --baseline and --candidate",
            Self::Skipped => {
                "See the `reason` column; --max-in-flight and --on-overflow decide what is skipped"
            }
            Self::NotARun => "Replay one trace on both servers with `tailgate replay` or `tailgate check`",
            Self::Unpaired | Self::ScheduleDiffers => {
                "Replay the same trace with the same --speed and --load on both"
            }
            Self::TooFewSamples => "Replay a longer trace, or merge small classes with --config",
            Self::Unconfirmed => "Repeat both sides, as `tailgate check` does, or use a longer trace",
            Self::Unmeasured => "Check that both servers stream, and that no column was dropped",
            Self::OnePair => "Run each side three times, as `tailgate check` does by default",
            Self::MostlyFailed => "See the failures by kind, and the server's log",
            Self::BaselineFailing => "See the baseline's log; if it is overloaded, lower the load",
            Self::ServerGone => "See that server's log, start it again, and repeat the run",
            Self::Resent => {
                "Let the server keep idle connections for 5 s, and see its log for dropped requests"
            }
            Self::NoOutput => "Turn the server's reasoning or tool parser off for the replay",
            Self::EndlessReply => "Check that the server honours max_tokens",
            Self::CacheCount => "Read cache hits from the prefill side's own metrics",
            Self::ChunkSize => {
                "Check the servers' stream intervals, and any parser or gateway that holds text back"
            }
            Self::ModelDiffers => {
                "Look for a fallback in the gateway; if the change is meant, ask for that model by its own name"
            }
            Self::OlderRelease => {
                "Run the baseline again with this release, or give its runs to `tailgate check`"
            }
            Self::UnknownOutcomes => "Give every row a status, or leave the column out with --column status=",
            Self::MixedSamples => "Give the peak with --peak-rate, or sweep inputs that kept one share",
            Self::TokensDiffer | Self::TokensOffPlan => {
                "Check that the server honours ignore_eos and has the context for the trace"
            }
            Self::EstimatedCounts => {
                "Record with --inject-usage or --tokenizer, and replay on a server that reports usage"
            }
            Self::CacheState => {
                "Check the servers' cache and routing settings, and that no run reuses another's --salt"
            }
            Self::Waits => "Use --ignore-dependencies to keep the load fixed",
            Self::BurstyDelivery => {
                "Turn off response buffering in the gateway, or replay against the server directly"
            }
            Self::NotReproduced => "Expect these requests to cost somewhat differently in production",
            Self::ManifestDiffers => "Check that this is the change you meant to test",
            Self::Simulated => "Replay on a real server before you decide anything",
            Self::Shards => {
                "Give every shard the same flags, an empty folder and a --start-at that leaves time to start"
            }
            Self::Telemetry => {
                "Turn the server's metrics on, name their page with --metrics-url, or add --no-metrics"
            }
            Self::ForeignTraffic => {
                "Take the server out of service, or stop its other clients, and run again"
            }
            Self::CountsDiffer => {
                "Look for a gateway that queues requests, or replicas that the metrics leave out"
            }
            Self::Quality => "Check the questions against the baseline by hand",
            Self::Unsteady => "Use a longer trace or --duration, so that each step reaches a steady state",
            Self::Unrepresentative => {
                "Sweep a whole trace over load, with an SLO that every class can meet or miss"
            }
            Self::Input => "Check that this is what you expect of the file",
        }
    }
}
