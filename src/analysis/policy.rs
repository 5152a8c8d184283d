//! The thresholds behind every verdict, caveat and capacity. `docs/performance.md` has the study
//! that checks them.

// Whether one table can be trusted.

/// The share of rows that may be missing or skipped before a verdict is withheld.
pub const TOLERATED_SHARE: f64 = 0.01;
/// Served tokens may differ by this share from what was asked, or from the other side's.
pub const TOKEN_TOLERANCE: f64 = 0.05;
/// A table in which more than this share of the requests failed cannot pass.
pub const MOST_FAILURES: f64 = 0.5;
/// A client that sends up to this late is within timer noise.
pub const LAG_NOISE_MS: f64 = 5.0;
/// The client's lag withholds a verdict if it moves a latency quantile by this share.
pub const LAG_MOVED_SHARE: f64 = 0.05;
/// A request that the client sent more than this late counts towards `LATE_SHARE`.
pub const LATE_MS: f64 = 25.0;
/// The client's lag withholds a verdict if more than this share of the requests went out late.
pub const LATE_SHARE: f64 = 0.02;
/// A class cannot pass if more than this share of its requests was skipped.
pub const SPARED_SHARE: f64 = 0.10;
/// A note says so if more than this share of the rows waited for the turn before.
pub const WAITED_SHARE: f64 = 0.05;
/// Tasks look too short if less than this share of the follow-ups has a known parent.
pub const LINKED_SHARE: f64 = 0.9;
/// `LINKED_SHARE` applies only to a table with at least this many follow-ups.
pub const MIN_FOLLOW_UPS: usize = 10;
/// A note says so if the cached share is this far below what the trace allows.
pub const FEW_HITS: f64 = 0.2;
/// If a run does not record whether its server was still up, this many failed connections at its
/// end show that the server is gone.
pub const UNANSWERED_AT_THE_END: usize = 10;
/// A shard that starts up to this late still follows the same schedule as the others.
pub const ON_TIME_MS: u32 = 5;
/// Chunks that arrive closer together than this count as one delivery.
pub const AT_ONCE_US: u32 = 200;
/// A stream whose chunks come at once points to a buffer only if it also pauses this long.
pub const BUFFER_PAUSE_US: i64 = 20_000;
/// If the tokens per chunk change by this factor, the server chunks differently. Less may be an
/// accident of timing.
pub const CHUNKS_CHANGED: f64 = 1.5;
/// The share of the server's work that may be unaccounted for.
pub const FOREIGN_NOISE: f64 = 0.02;
/// A larger share of foreign work slows a server enough to hide a regression, or to make one.
pub const FOREIGN_HANDICAP: f64 = 0.05;
/// A server that counts less than this share of the client's requests is not the only one that
/// served them.
pub const LEAST_COUNTED_SHARE: f64 = 0.9;
/// The server's mean of open requests may differ by this share from what Little's law gives.
pub const CONCURRENCY_NOISE: f64 = 0.25;
/// Little's law is checked only against a mean of at least this many readings.
pub const MIN_READINGS: usize = 10;
/// Throughput is measured between a run's filling up and its draining, but only if that window is
/// at least this share of the run.
pub const LEAST_STEADY_SHARE: f64 = 0.4;

/// A loss matters if it touches this share of one class's requests.
pub const LOST_OF_A_CLASS: f64 = 0.02;
/// A loss matters if it touches this share of all requests, prompt tokens or output tokens.
pub const LOST_OF_THE_WORK: f64 = 0.05;
/// A server must show nothing for longer than this to count as hung.
pub const LEAST_HANG_US: i64 = 3_000_000;
/// A hang must also last this many times the other side's longest silence, since a long prefill is
/// silent too.
pub const HANG_OVER_SILENCE: i64 = 3;

// SLOs.

/// Classes that are too small to judge do not withhold a pass while they have at most this share of
/// an SLO's requests.
pub const MINOR_SHARE: f64 = 0.1;
/// With too few requests, an SLO is missed only if a binomial test of its misses gives a p-value
/// below this.
pub const SLO_FALSE_ALARMS: f64 = 0.05;

// Whether two runs can be compared.

/// Two schedules are the same if requests are due within this of each other.
pub const SCHEDULE_SLACK_US: i64 = 5_000;
/// A class may lack this share of its pairs. Classes are checked singly, since a small one can
/// vanish within `TOLERATED_SHARE` of the whole.
pub const MISSING_IN_A_CLASS: f64 = 0.1;
/// If both sides skipped more than this share of the trace, the rest does not stand for it.
pub const MOST_SKIPPED: f64 = 0.5;
/// A baseline that fails more than this share of a class is no standard to hold a candidate to.
pub const BASELINE_FAILURES: f64 = 0.10;
/// A note says so if the sides' cached shares of prompt tokens differ by more than this.
pub const CACHE_NOTE: f64 = 0.05;
/// A candidate cannot pass if its cached share is this far above both the baseline's and what the
/// trace allows, as its cache was then warm from an earlier run.
pub const CACHE_ADVANTAGE: f64 = 0.10;

// What confirms a regression.

/// By default a latency may get worse by this share.
pub const LATENCY_TOLERANCE: f64 = 0.10;
/// By default the error rate may rise by this share of all requests. It is not relative to the
/// baseline's rate, which is often zero.
pub const ERROR_RATE_TOLERANCE: f64 = 0.001;
/// A quantile is well sampled with this many values beyond it.
pub const BEYOND_A_QUANTILE: f64 = 10.0;
/// The family-wise error rate of the max-T permutation test: the chance that any cell at all is
/// flagged if the candidate is slower by half the tolerance. It is also the level of a lone test.
pub const FALSE_ALARMS: f64 = 0.05;
/// A class with fewer pairs has not even a well-sampled median, and is not tested.
pub const MIN_PAIRS: usize = 20;
/// A brief fault lies in too few blocks for the permutation test. A well-sampled cell this many
/// times slower is flagged without it.
pub const GUARD: f64 = 2.0;
/// One chance pause hits every request in flight, so `GUARD` flags a stall only if it is also
/// longer by this much.
pub const STALL_GUARD_MS: f64 = 1000.0;
/// An under-sampled cell that is this many times slower withholds a pass, if it is a median or if
/// 2% of its requests (and at least two) are that slow.
pub const OUTLIER: f64 = 2.0;
/// Two requests that are this many times slower stand in for the 2% that `OUTLIER` asks for.
pub const EXTREME: f64 = 5.0;
/// A well-sampled cell that is worse by this many tolerances withholds a pass, even unconfirmed.
pub const LARGE_EXCESS: f64 = 5.0;
/// A request met a pause if its longest gap is this many times the usual one, and this many times
/// its own on the other side.
pub const PAUSE: f64 = 2.5;
/// The level of the binomial test on the number of pauses in one pair. It is strict because it
/// comes in addition to the permutation test.
pub const PAUSE_FALSE_ALARMS: f64 = 0.005;

/// An error rate that rises this far past the tolerance withholds a pass, even unconfirmed.
pub const SUSPECT_RISE: f64 = 0.01;

/// Classes too small to judge may make up this share of the traffic, and the rest can still pass.
pub const UNJUDGED_SHARE: f64 = 0.10;

/// Two runs of one server may differ in speed by a share in this range. Less is no difference at
/// all.
pub const RUN_TO_RUN: std::ops::Range<f64> = 0.01..0.07;
/// While a backlog lasts, a slower run adds up to this many times its slowness to the wait.
pub const DRIFT_IN_A_BACKLOG: f64 = 2.0;
/// The fuller batches of a slower server lengthen the gaps between tokens by up to this many times
/// the difference.
pub const DRIFT_IN_A_BATCH: f64 = 6.0;

// What confirms a regression over several pairs.

/// The false alarms of a test that each cell has, over all cells (Bonferroni) and all numbers of
/// pairs. It is also the level of the test on pauses, whose few counts keep it well below that. Far
/// fewer false failures come about, since a cell must be over its tolerance too.
pub const CELL_ALARMS: f64 = 0.1;
/// The false alarms of the tests on the servers' speeds and on kinds of request, over all numbers
/// of pairs.
pub const SERVER_ALARMS: f64 = 0.03;
/// A test must show that a cell rose by more than this share of its tolerance.
pub const SHOWN_RISE: f64 = 1.0 / 3.0;
/// A quantile is tested if at least this many values of a side lie beyond it.
pub const LEAST_BEYOND: f64 = 3.0;
/// The test of the sides' speeds starts from this standard deviation of a run's speed, which counts
/// as this many runs.
pub const USUAL_DRIFT: f64 = 0.04;
pub const USUAL_DRIFT_RUNS: f64 = 4.0;
/// A request has met a slowdown if it is this many times slower than in other runs.
pub const SLOWDOWN: f64 = 2.0;
/// A kind of request has regressed if it lost this many times what the others did.
pub const SLOW_KIND: f64 = 1.5;
/// The one-sided level of the t-test on the sides' capacities.
pub const CAPACITY_ALARMS: f64 = 0.025;

/// Alpha spending: the share of each false-alarm rate that goes to a comparison of this many pairs.
/// From two pairs on the shares add up to one, so one may look after every pair.
pub fn alarm_share(pairs: f64) -> f64 {
    2.0 / (pairs * (pairs + 1.0))
}

// What a pass rules out.

/// A pass rules out a p95 that is worse by the tolerance and this much more.
pub const MATERIAL_LOSS: f64 = 0.15;
/// The chance that a pass is wrong in ruling out `MATERIAL_LOSS`.
pub const FALSE_PASSES: f64 = 0.05;
/// The normal quantile at `FALSE_PASSES`. An interval reaches this many standard errors each way.
pub const INTERVAL_Z: f64 = 1.645;
/// A class needs this many requests over all runs for a pass to speak for it. Of 60, at least one
/// is very likely from the slowest 5%.
pub const MIN_OBSERVATIONS: usize = 60;
/// A difference in the sides' speeds is taken for drift only below this share of the tolerance, and
/// only if the scatter of the runs gives such a difference with at least `DRIFT_CHANCE`.
pub const MOST_DRIFT: f64 = 0.75;
pub const DRIFT_CHANCE: f64 = 0.01;
/// At its busy moments a run drifts by at most this many standard deviations of whole runs' speeds.
pub const MOST_LOCAL_DRIFT: f64 = 5.0;
/// Stalls are set aside unless the candidate has more of them at this level, or a longer pause or
/// slowdown than these.
pub const RARE_STALLS_CHANCE: f64 = 0.02;
pub const LONGEST_PAUSE_MS: f64 = 3_000.0;
pub const LONGEST_BACKLOG_MS: f64 = 12_000.0;

/// The advice on how many times the traffic would settle a cell goes no higher than this.
pub const MOST_TRAFFIC_NEEDED: f64 = 100.0;

// Live traffic, whose requests are not paired.

/// The false alarms of the tests that the cells have, over all cells (Bonferroni).
pub const LIVE_ALARMS: f64 = 0.02;
/// A class is judged if this share of the candidate's requests have some like them on the baseline.
pub const LEAST_OVERLAP: f64 = 0.5;
/// Under this share, the headline says what was left out.
pub const USUAL_OVERLAP: f64 = 0.8;
/// Where bursts make a tail too noisy to bound, it is bounded for the first of these calmest shares
/// of the requests that allows it.
pub const CALM_SHARES: [f64; 3] = [0.9, 0.75, 0.5];
/// The requests that met no more load than this share of the baseline's show a server's own speed.
pub const QUIET_SHARE: f64 = 0.2;
/// Even in those, load makes a difference in speed look up to this many times as large.
pub const QUIET_MAGNIFICATION: f64 = 1.25;
/// At its few busiest moments, a replica may have been this much slower by chance.
pub const UNSEEN_DRIFT: f64 = 0.03;
/// Requests miss an SLO in bursts. A watch counts this many as one observation.
pub const REQUESTS_IN_A_BURST: usize = 10;
/// A length or a rate of the traffic has changed if it moved by this share, and a share of the
/// traffic if it moved by this much.
pub const TRAFFIC_CHANGE: f64 = 0.1;
pub const TRAFFIC_SHARE_CHANGE: f64 = 0.05;
/// The chance that any figure of unchanged traffic rises by chance so far that it is named.
pub const TRAFFIC_ALARMS: f64 = 0.05;
/// Behind a mirror, replies have changed in length if they show it by so many standard errors.
pub const REPLY_LENGTH_ERRORS: f64 = 3.0;
/// Behind a mirror, a candidate whose replies are under this share of the baseline's cannot pass.
pub const SHORTEST_REPLIES: f64 = 0.5;

// Saturation.

/// This first share of a run at saturation is not measured, as the server is still filling up.
pub const FILLING_UP: f64 = 0.3;
/// A run at saturation gives a capacity only if it completed at least this many requests.
pub const MIN_SATURATED_REQUESTS: usize = 10;
/// A server is full if this share of its open requests has had no output yet.
pub const WAITING_WHEN_FULL: f64 = 0.1;
/// A server is overloaded if it keeps up with less than this share of its scheduled rate.
pub const OVERLOADED_SHARE: f64 = 0.6;
/// Falling behind counts as overload only if the delay grows by more than this over the run.
pub const OVERLOAD_DELAY_MS: f64 = 2000.0;
/// A server is overloaded if more than this share of its requests is refused or times out.
pub const SHED_SHARE: f64 = 0.25;
/// The advice on how far to divide an overload leaves this factor of room.
pub const OVERLOAD_HEADROOM: f64 = 1.25;

// What explains a regression.

/// The quantile that stands for a request which met no queue and no neighbour.
pub const UNDISTURBED: f64 = 0.1;
/// A latency must grow by this factor to explain a regression. Less may be drift between runs.
pub const REAL_SHIFT: f64 = 1.07;
/// A property sets requests apart if they lost this many times what the others did.
pub const SET_APART: f64 = 3.0;
/// A time that the server reports explains a loss if it grew by this share of that loss.
pub const EXPLAINED_SHARE: f64 = 0.5;
/// The cached share of prompt tokens must fall by more than this to explain a regression.
pub const LOST_HITS: f64 = 0.05;
/// Two neighbouring windows with this share of a regression are an episode.
pub const EPISODE_SHARE: f64 = 0.8;

// Sweeps.

/// A step fails if the server keeps up with less than this share of its scheduled rate.
pub const KEPT_UP: f64 = 0.95;
/// The share of its requests that a class may fail if no SLO limits its errors.
pub const DEFAULT_ERRORS: f64 = 0.05;
/// A delay that grows by less than this over a step is noise.
pub const LEAST_DRIFT_MS: f64 = 100.0;
/// A step must last this many median requests, or the server could take it in as one batch.
pub const LEAST_GENERATIONS: f64 = 2.0;
/// A value within this share of its limit is too close to call, so the step is repeated.
pub const CLOSE: f64 = 0.02;
/// A value within this share of its limit is too close to call if chance could explain its number
/// of misses.
pub const CLOSE_BY_CHANCE: f64 = 0.10;
/// The search ends when the lowest failing level is within this factor of the highest passing one.
pub const SEARCH_PRECISION: f64 = 1.1;
/// The search goes no lower than this share of its first level, since each halving may double the
/// length of a step.
pub const SEARCH_FLOOR: f64 = 1.0 / 16.0;
/// The most shares of a trace that one level is given, to have enough requests of each class.
pub const MAX_SHARES: usize = 4;
/// A step shorter than this many of its slower requests may end before the server has filled up.
pub const STEADY_GENERATIONS: f64 = 10.0;
/// A step whose requests were smaller than this share of the traffic's did lighter work.
pub const SAME_WORK: f64 = 0.9;
/// Two sweeps of one server differ by about this factor in the cost of a request, so less is a tie.
pub const SAME_COST: f64 = 1.02;

// Plans.

/// A real run agrees with a prediction that is within this factor of it.
pub const AGREEMENT: f64 = 1.5;
/// A real run that misses its SLO's limit agrees only if it is at most this factor slower than
/// predicted.
pub const AGREEMENT_OVER_THE_LIMIT: f64 = 1.25;
/// A real run always agrees with a prediction that is off by less than this share of the limit.
pub const SMALL_BESIDE_THE_LIMIT: f64 = 0.1;

/// A candidate loops if so many percentage points more of its replies to natural prompts only
/// repeat
/// themselves.
pub const MORE_LOOPS: u32 = 25;
/// If real text needs this many times the decoding that made-up words got, the replay was too
/// light a load to hold to an SLO.
pub const LIGHTER_DECODE: f64 = 1.15;
/// A reply that came whole is taken to have spent at most this share of its time decoding.
pub const MOST_DECODE_SHARE: f64 = 0.95;
/// Without a baseline to go by, a server has stopped drafting if made-up words get under `NO_GAIN`
/// tokens a step in a run, and at least `CLEAR_GAIN` in its probe.
pub const NO_GAIN: f64 = 1.02;
pub const CLEAR_GAIN: f64 = 1.5;
/// A server makes fewer drafts for some requests only if they show it by so many standard errors.
pub const FEWER_DRAFTS_ERRORS: f64 = 3.0;
/// The step at this quantile is taken to have read no prompt.
pub const UNDISTURBED_STEP: f64 = 0.25;
/// Drafts are seldom longer than this, so larger bursts of tokens point to a buffer.
pub const MOST_TOKENS_PER_STEP: u32 = 9;
