//! Which idle HTTP/1.1 connection is safe to reuse. A request written to a socket that the server
//! is closing fails, and a proxy may not send it again, so the pool avoids the two known ways to
//! meet one.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// uvicorn and llama.cpp close an idle connection after five seconds.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
/// llama.cpp closes the connection after every stream, without saying so. Until a server has been
/// seen not to, such a connection must stay open this long before it is trusted.
const PROBATION: Duration = Duration::from_millis(250);
/// The wait is that long because a server short of CPU may be slow to close. One that has ended
/// this many more streams meanwhile is not, and opening a connection for each further request would
/// cost more than the request does.
const STREAMS_OF_A_QUICK_SERVER: usize = 200;
const SHORTEST_PROBATION: Duration = Duration::from_millis(25);
/// A busy connection is retired at this age, so that traffic follows a name that has moved.
pub const MAX_AGE: Duration = Duration::from_secs(30);

/// After a kept connection has broken under a request, this many requests get new ones. It doubles
/// each time.
const FIRST_DISTRUST: u32 = 100;
const LONGEST_DISTRUST: u32 = 10_000;

pub trait Pooled {
    fn is_open(&mut self) -> bool;
    fn opened_at(&self) -> Instant;
}

struct Idle<C> {
    connection: C,
    since: Instant,
    after_stream: bool,
    is_new: bool,
}

pub struct Pool<C> {
    ready: VecDeque<Idle<C>>,
    on_probation: VecDeque<Idle<C>>,
    stays_open_after_streams: bool,
    /// For how many more requests no connection is kept, and for how many that was so the last
    /// time.
    distrust_left: u32,
    last_distrust: u32,
}

impl<C> Default for Pool<C> {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            on_probation: VecDeque::new(),
            stays_open_after_streams: false,
            distrust_left: 0,
            last_distrust: 0,
        }
    }
}

impl<C: Pooled> Pool<C> {
    /// A client cannot tell a connection that was closed as idle from a request that was dropped.
    /// On new connections only the second can happen, so for a while none is kept.
    pub fn distrust_kept_connections(&mut self) {
        let requests = (self.last_distrust * 2).clamp(FIRST_DISTRUST, LONGEST_DISTRUST);
        *self = Self {
            distrust_left: requests,
            last_distrust: requests,
            ..Self::default()
        };
    }

    /// Takes a connection that was opened ahead of its request.
    pub fn put_new(&mut self, connection: C, now: Instant) {
        self.ready.push_back(Idle {
            connection,
            since: now,
            after_stream: false,
            is_new: true,
        });
    }

    /// Takes a connection that has served a request.
    pub fn put(&mut self, connection: C, after_stream: bool, now: Instant) {
        if self.distrust_left == 0 && now.duration_since(connection.opened_at()) < MAX_AGE {
            let queue = if after_stream && !self.stays_open_after_streams {
                &mut self.on_probation
            } else {
                &mut self.ready
            };
            queue.push_back(Idle {
                connection,
                since: now,
                after_stream,
                is_new: false,
            });
        }
    }

    /// A connection, and whether the server could be closing it as idle or as done.
    pub fn take(&mut self, now: Instant) -> Option<(C, bool)> {
        self.sweep(now);
        self.distrust_left = self.distrust_left.saturating_sub(1);
        while let Some(mut idle) = self.ready.pop_back() {
            let idle_for = now.duration_since(idle.since);
            let is_fresh = idle.is_new && idle_for < PROBATION;
            if idle.connection.is_open()
                && idle_for < IDLE_LIMIT
                && (is_fresh || self.distrust_left == 0)
            {
                return Some((idle.connection, !is_fresh));
            }
            self.stays_open_after_streams &= !idle.after_stream;
        }
        None
    }

    /// Ends probations that are over and closes what has been idle too long.
    pub fn sweep(&mut self, now: Instant) {
        let probation = if self.on_probation.len() > STREAMS_OF_A_QUICK_SERVER {
            SHORTEST_PROBATION
        } else {
            PROBATION
        };
        while let Some(mut idle) = self
            .on_probation
            .pop_front_if(|idle| now.duration_since(idle.since) >= probation)
        {
            self.stays_open_after_streams = idle.connection.is_open();
            self.ready
                .extend(self.stays_open_after_streams.then_some(idle));
        }
        while self
            .ready
            .pop_front_if(|idle| now.duration_since(idle.since) >= IDLE_LIMIT)
            .is_some()
        {}
    }

    pub fn ready(&self) -> usize {
        self.ready.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fake(bool, Instant);

    impl Pooled for Fake {
        fn is_open(&mut self) -> bool {
            self.0
        }

        fn opened_at(&self) -> Instant {
            self.1
        }
    }

    #[test]
    fn a_connection_is_not_reused_near_the_servers_idle_limit_or_past_its_age() {
        let mut pool = Pool::default();
        let start = Instant::now();
        pool.put(Fake(true, start), false, start);
        assert!(pool.take(start + IDLE_LIMIT).is_none());
        pool.put(Fake(true, start), false, start + MAX_AGE);
        assert!(pool.take(start + MAX_AGE).is_none());
        pool.put(Fake(true, start), false, start);
        assert!(pool.take(start).is_some());
    }

    #[test]
    fn after_a_break_a_hundred_requests_get_new_connections() {
        let mut pool = Pool::default();
        let now = Instant::now();
        pool.distrust_kept_connections();
        let first_reuse = (0..1000).position(|_| {
            pool.put(Fake(true, now), false, now);
            pool.take(now).is_some()
        });
        assert_eq!(first_reuse, Some(100));
    }

    #[test]
    fn a_server_that_ends_hundreds_of_streams_at_once_shows_it_sooner() {
        for (streams, stays_open, is_reused) in
            [(300, true, true), (300, false, false), (100, true, false)]
        {
            let mut pool = Pool::default();
            let start = Instant::now();
            (0..streams).for_each(|_| pool.put(Fake(stays_open, start), true, start));
            assert!(pool.take(start + Duration::from_millis(10)).is_none());
            assert_eq!(
                pool.take(start + Duration::from_millis(30)).is_some(),
                is_reused
            );
        }
    }

    #[test]
    fn a_server_must_show_that_it_stays_open_after_a_stream() {
        for stays_open in [false, true] {
            let mut pool = Pool::default();
            let start = Instant::now();
            pool.put(Fake(stays_open, start), true, start);
            assert!(pool.take(start).is_none());
            assert_eq!(pool.take(start + PROBATION).is_some(), stays_open);
            pool.put(Fake(true, start), true, start + PROBATION);
            assert_eq!(pool.take(start + PROBATION).is_some(), stays_open);
        }
    }
}
