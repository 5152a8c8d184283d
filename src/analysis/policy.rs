//! The thresholds behind every verdict, caveat and capacity. `docs/statistics.md` has the study
//! that checks them.

// Whether one table can be trusted.

/// The share of rows that may be missing or skipped before a verdict is withheld.
pub const TOLERATED_SHARE: f64 = 0.01;
/// Served tokens may be this far off what was asked, or off the other side's.
pub const TOKEN_TOLERANCE: f64 = 0.05;
/// A table with more failures than this cannot pass.
pub const MOST_FAILURES: f64 = 0.5;
/// A client's lag up to this is noise.
pub const LAG_NOISE_MS: f64 = 5.0;
/// Lag matters if it moves a quantile by this share.
pub const LAG_MOVED_SHARE: f64 = 0.05;
/// It also matters if it is over this in `LATE_SHARE` of the requests.
pub const LATE_MS: f64 = 25.0;
pub const LATE_SHARE: f64 = 0.02;
/// A class of which more than this was skipped is not judged.
pub const SPARED_SHARE: f64 = 0.10;
/// Waits for parents are worth a note in this share of the rows.
pub const WAITED_SHARE: f64 = 0.05;
/// So is a lower share than this of follow-ups whose parent is known, if there are so many
/// follow-ups.
pub const LINKED_SHARE: f64 = 0.9;
pub const MIN_FOLLOW_UPS: usize = 10;
/// So is a cached share this far below what the trace allows.
pub const FEW_HITS: f64 = 0.2;
/// Without the word of the run itself, this many unanswered requests at its end show a server that
/// is gone.
pub const UNANSWERED_AT_THE_END: usize = 10;
/// A start this late still leaves the schedule as another run's.
pub const ON_TIME_MS: u32 = 5;
/// Chunks this close together came at once.
pub const AT_ONCE_US: u32 = 200;
/// A stream that comes at once shows a buffer if it first waits this long.
pub const BUFFER_PAUSE_US: i64 = 20_000;
/// A change in the tokens of a chunk by this factor is no accident of timing.
pub const CHUNKS_CHANGED: f64 = 1.5;
/// The share of the server's work that may be unaccounted for.
pub const FOREIGN_NOISE: f64 = 0.02;
/// More foreign work than this slows a server enough to hide a regression, or to make one.
pub const FOREIGN_HANDICAP: f64 = 0.05;
/// A server that counts less than this share of the client's requests is not the only one that
/// served them.
pub const LEAST_COUNTED_SHARE: f64 = 0.9;
/// The server's mean of open requests may be this far from what Little's law gives.
pub const CONCURRENCY_NOISE: f64 = 0.25;
/// Little's law is held against a mean of at least this many readings.
pub const MIN_READINGS: usize = 10;
/// The stretch between must be this share of the run.
pub const LEAST_STEADY_SHARE: f64 = 0.4;

/// A loss matters from this share of a class's requests, or of all requests or tokens.
pub const LOST_OF_A_CLASS: f64 = 0.02;
pub const LOST_OF_THE_WORK: f64 = 0.05;
/// A server hangs if it shows nothing for this long, and so many times longer than the other side
/// ever did.
pub const LEAST_HANG_US: i64 = 3_000_000;
pub const HANG_OVER_SILENCE: i64 = 3;

// SLOs.

/// A class this small, and too small to judge, is shown as such but does not hold up the rest.
pub const MINOR_SHARE: f64 = 0.1;
/// Among too few requests, misses decide an SLO if their chance is below this.
pub const SLO_FALSE_ALARMS: f64 = 0.05;

// Whether two runs can be compared.

/// Two schedules are the same if requests are due within this of each other.
pub const SCHEDULE_SLACK_US: i64 = 5_000;
/// A class may lack this share of its pairs. A small one can vanish within the share that the whole
/// may lose.
pub const MISSING_IN_A_CLASS: f64 = 0.1;
/// If both sides skipped more of the trace than this, the rest does not stand for it.
pub const MOST_SKIPPED: f64 = 0.5;
/// A baseline that fails more than this is no standard to hold a candidate to.
pub const BASELINE_FAILURES: f64 = 0.10;
/// A difference in the cached share of prompt tokens that is worth a word, and one that spoils a
/// pass.
pub const CACHE_NOTE: f64 = 0.05;
pub const CACHE_ADVANTAGE: f64 = 0.10;

// What confirms a regression.

pub const LATENCY_TOLERANCE: f64 = 0.10;
/// In shares of all requests, not relative to the baseline's rate, which is often zero.
pub const ERROR_RATE_TOLERANCE: f64 = 0.001;
/// A quantile is well sampled with this many values beyond it.
pub const BEYOND_A_QUANTILE: f64 = 10.0;
/// The chance that any cell at all is flagged, if the candidate is slower by half the tolerance.
pub const FALSE_ALARMS: f64 = 0.05;
/// A class with fewer pairs has not even a well-sampled median, and is not tested.
pub const MIN_PAIRS: usize = 20;
/// A brief fault lies in too few blocks for the permutation test. A well-sampled cell this many
/// times slower is flagged without it.
pub const GUARD: f64 = 2.0;
/// One chance pause hits every request in flight, so for stalls the guard also wants this much.
pub const STALL_GUARD_MS: f64 = 1000.0;
/// An under-sampled cell this many times slower keeps the whole from passing, if 2% of its requests
/// are so slow, or if two are extremely so.
pub const OUTLIER: f64 = 2.0;
pub const EXTREME: f64 = 5.0;
/// So does an unconfirmed excess of this many tolerances in a well-sampled cell.
pub const LARGE_EXCESS: f64 = 5.0;
/// A gap this many times the baseline's median worst gap is a pause.
pub const PAUSE: f64 = 2.5;
/// Strict, since it is asked of every class, beside the permutation test.
pub const PAUSE_FALSE_ALARMS: f64 = 0.005;
pub const ERROR_FALSE_ALARMS: f64 = 0.05;
/// An unconfirmed rise this far past the tolerance keeps the whole from passing.
pub const SUSPECT_RISE: f64 = 0.01;
/// With three runs a side, a well-sampled cell whose best candidate run is this many times the
/// worst baseline run is flagged whatever the pairs say.
pub const CLEAR_GAP: f64 = 1.25;
/// Classes too small to judge may make up this much of the traffic, and the rest can still pass.
pub const UNJUDGED_SHARE: f64 = 0.10;

/// Two runs of one server may differ in speed by an amount in this range. Less is no difference at
/// all.
pub const RUN_TO_RUN: std::ops::Range<f64> = 0.01..0.07;
/// A backlog grows by the difference in speed for as long as it lasts, or by up to this many times
/// that.
pub const DRIFT_IN_A_BACKLOG: f64 = 2.0;
/// The fuller batches of a slower server lengthen the gaps between tokens by up to this many times
/// the difference.
pub const DRIFT_IN_A_BATCH: f64 = 6.0;

// What confirms one over repeats. Each of the `ALARMS` is the chance of a false one in one test.

/// The candidate's runs are slower as a whole, by so much of the tolerance.
pub const SLOWER_ALARMS: [SlowerTest; 3] = [
    SlowerTest {
        share_of_tolerance: 1.0,
        alarms: 0.06,
    },
    SlowerTest {
        share_of_tolerance: 0.8,
        alarms: 0.015,
    },
    SlowerTest {
        share_of_tolerance: 0.5,
        alarms: 0.002,
    },
];

/// A t-test on the runs' speeds, with the least slowdown that counts and the rate of false alarms.
pub struct SlowerTest {
    pub share_of_tolerance: f64,
    pub alarms: f64,
}

/// A difference in the sides' speeds may be drift, unless it is less likely than this.
pub const DRIFT_ALARMS: f64 = 0.004;
/// A quantile may follow the speed this many times more strongly than the runs show.
pub const SLOPE_ERROR: f64 = 2.0;
/// The same requests are slower in every run.
pub const TAIL_ALARMS: f64 = 0.008;
/// A request this many times slower than in its side's other runs has met a slowdown.
pub const SLOWDOWN_FACTORS: [f64; 3] = [1.3, 2.0, 4.0];
pub const SLOWDOWN_ALARMS: f64 = 0.001;
pub const STALL_ALARMS: f64 = 0.003;
/// Repeats confirm nothing at a quantile with fewer requests than this beyond it.
pub const LEAST_BEYOND: f64 = 1.0;
/// Chance stalls add less than this to a tail. One run that is worse by more keeps the whole from
/// passing.
pub const RARE_STALLS_MS: f64 = 3000.0;
/// So does an episode: this share of a class's requests in a row are so many times slower in one
/// run, and they arrive over so many times longer than each is open.
pub const EPISODE_REQUESTS: f64 = 0.04;
pub const EPISODE_FACTOR: f64 = 1.5;
pub const EPISODE_OVER_DELAY: f64 = 2.5;
pub const CAPACITY_ALARMS: f64 = 0.025;

/// The part of those false alarms that a check may use when it looks at so many pairs. The parts
/// add up to one.
pub fn alarm_share(pairs: usize) -> f64 {
    match pairs {
        ..=2 => 0.2,
        3 => 0.6,
        _ => 0.2 / ((pairs - 3) * (pairs - 2)) as f64,
    }
}

// What a pass rules out.

/// A pass rules out a p95 that is worse by the tolerance and this much more, with this chance of
/// being wrong.
pub const MATERIAL_LOSS: f64 = 0.15;
pub const FALSE_PASSES: f64 = 0.05;
/// Among this many requests, one of the slowest twentieth is almost certain to be.
pub const MIN_OBSERVATIONS: usize = 60;
/// With fewer requests than this, the p95 of the traffic may lie anywhere in the slowest twentieth
/// of the sample.
pub const ROUGHLY_PLACED: usize = 100;
/// A pass takes a difference in the sides' speeds for drift if it is under this share of the
/// tolerance, and at least so likely.
pub const MOST_DRIFT: f64 = 0.5;
pub const LEAST_DRIFT_CHANCE: f64 = 0.02;
/// Runs that are slower by this share of the tolerance keep a median that is over it from passing.
pub const SEEMS_SLOWER: f64 = 0.84;
/// More slowdowns withhold a pass if they are less likely than this. With fewer observations the
/// level rises.
pub const SUSPECT_SLOWDOWNS: f64 = 0.01;
pub const AMPLE_OBSERVATIONS: f64 = 1800.0;
/// In short runs three more do so, even where the p95 does not show them.
pub const SUSPECT_SLOWDOWNS_IN_SHORT_RUNS: f64 = 0.13;
pub const MOST_TRAFFIC_NEEDED: f64 = 100.0;

// Saturation.

/// The first part of a run at saturation, in which the server fills up.
pub const FILLING_UP: f64 = 0.3;
pub const MIN_SATURATED_REQUESTS: usize = 10;
/// A server is full if this share of its open requests has had no output yet.
pub const WAITING_WHEN_FULL: f64 = 0.1;
/// A server is overloaded if it keeps up with less than this share and its delay grows by so much,
/// or if it sheds so much.
pub const OVERLOADED_SHARE: f64 = 0.6;
pub const OVERLOAD_DELAY_MS: f64 = 2000.0;
pub const SHED_SHARE: f64 = 0.25;
/// The advice on how far to divide the load leaves this much room.
pub const OVERLOAD_HEADROOM: f64 = 1.25;

// What explains one.

/// The quantile that stands for a request which met no queue and no neighbour.
pub const UNDISTURBED: f64 = 0.1;
/// A change in an undisturbed request that counts as one.
pub const REAL_SHIFT: f64 = 1.07;
/// A fall in the cached share of prompt tokens that explains a regression.
pub const LOST_HITS: f64 = 0.05;
/// Two neighbouring windows with this share of a regression are an episode.
pub const EPISODE_SHARE: f64 = 0.8;

// Sweeps.

/// A step that is served at less of its scheduled rate than this fails.
pub const KEPT_UP: f64 = 0.95;
/// What a class may fail if no SLO says.
pub const DEFAULT_ERRORS: f64 = 0.05;
/// A delay that grows by less than this over a step is noise.
pub const LEAST_DRIFT_MS: f64 = 100.0;
/// A step must last this many median requests, or the server could take it in as one batch.
pub const LEAST_GENERATIONS: f64 = 2.0;
/// A value this near its limit is too close to call; the second holds if chance could explain the
/// rest.
pub const CLOSE: f64 = 0.02;
pub const CLOSE_BY_CHANCE: f64 = 0.10;
/// The search ends when the highest pass and the lowest failure are this near.
pub const SEARCH_PRECISION: f64 = 1.1;
/// It goes down to this share of its start. Each halving may double the length of a step.
pub const SEARCH_FLOOR: f64 = 1.0 / 16.0;
/// The most shares of a trace that one level is given, to have enough requests of each class.
pub const MAX_SHARES: usize = 4;
/// A step shorter than this many of its slower requests may end before the server has filled up.
pub const STEADY_GENERATIONS: f64 = 10.0;
/// A step whose requests were smaller than this share of the traffic's did lighter work.
pub const SAME_WORK: f64 = 0.9;
/// Two sweeps of one server differ by about this much in the cost of a request.
pub const SAME_COST: f64 = 1.02;

// Plans.

/// A real run agrees with a prediction that is within this factor of it. Over its limit, it must be
/// within the second.
pub const AGREEMENT: f64 = 1.5;
pub const AGREEMENT_OVER_THE_LIMIT: f64 = 1.25;
/// A difference of less than this share of the limit is of no consequence.
pub const SMALL_BESIDE_THE_LIMIT: f64 = 0.1;
