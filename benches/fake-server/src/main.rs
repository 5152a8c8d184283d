//! A model server that computes nothing, so that a benchmark measures only what stands in front of it.
//!
//! One thread serves OpenAI's chat and completions streams. A stream's first token is due a fixed time
//! after its request arrived, and each later one a fixed gap after that. `GET /log` gives what was served.

mod connection;
mod reply;
mod request;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, SystemTime};

use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::{Backlog, listen, setsockopt, sockopt};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use connection::Connection;
use reply::Stream;
use request::Request;

const USAGE: &str = "usage: fake-server --port N [--ttft-us N] [--gap-us N]";
const LISTENER: Token = Token(0);
const TIMER: Token = Token(1);
/// A gap of seconds is there to hold streams open, and need not draw out a pre-flight too.
const PROBE_GAP: Duration = Duration::from_millis(20);
const MODELS: &str = r#"{"object":"list","data":[{"id":"m","object":"model","created":0,"owned_by":"vllm","max_model_len":1048576}]}"#;

/// The time since the Unix epoch: the clock of the kernel's stamps, which other processes can read too.
fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[derive(Default)]
struct Options {
    port: u16,
    ttft: Duration,
    gap: Duration,
}

impl Options {
    fn parse(mut words: impl Iterator<Item = String>) -> Option<Self> {
        let mut options = Self::default();
        while let Some(flag) = words.next() {
            let value: u64 = words.next()?.parse().ok()?;
            match flag.as_str() {
                "--port" => options.port = value.try_into().ok()?,
                "--ttft-us" => options.ttft = Duration::from_micros(value),
                "--gap-us" => options.gap = Duration::from_micros(value),
                _ => return None,
            }
        }
        (options.port != 0).then_some(options)
    }
}

struct Server {
    options: Options,
    /// Tokens are never reused, so a deadline that outlives its connection finds nothing.
    connections: HashMap<Token, Connection>,
    last_token: Token,
    deadlines: BinaryHeap<Reverse<(Duration, Token)>>,
    streams_begun: u64,
    /// A line for each stream that was served to its end: the arrival, the first token and the end in
    /// nanoseconds, then the prompt's and the reply's tokens.
    log: Vec<u8>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

fn main() -> io::Result<()> {
    let options =
        Options::parse(std::env::args().skip(1)).ok_or_else(|| io::Error::other(USAGE))?;
    let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port).into())?;
    listen(&listener, Backlog::MAXALLOWABLE)?;
    // Accepted sockets inherit this, so bytes that come before the accept are stamped too.
    setsockopt(&listener, sockopt::ReceiveTimestampns, &true)?;
    // A poll's own timeout counts in milliseconds, which would bunch the streams' tokens together.
    let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_NONBLOCK)?;

    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    poll.registry().register(
        &mut SourceFd(&timer.as_fd().as_raw_fd()),
        TIMER,
        Interest::READABLE,
    )?;
    let mut server = Server::new(options);
    let mut armed = None;
    loop {
        let next = server.write_what_is_due();
        let overdue = next.is_some_and(|due| due <= now());
        if let Some(due) = next.filter(|_| !overdue && next != armed) {
            timer.set(
                Expiration::OneShot(due.into()),
                TimerSetTimeFlags::TFD_TIMER_ABSTIME,
            )?;
            armed = next;
        }
        match poll.poll(&mut events, overdue.then_some(Duration::ZERO)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            polled => polled?,
        }
        for event in &events {
            match event.token() {
                TIMER => armed = None,
                LISTENER => server.accept(&listener, &poll)?,
                token
                    if event.is_read_closed()
                        || server.attend(token, event.is_readable()).is_err() =>
                {
                    server.connections.remove(&token);
                }
                _ => {}
            }
        }
    }
}

impl Server {
    fn new(options: Options) -> Self {
        Self {
            options,
            connections: HashMap::new(),
            last_token: TIMER,
            deadlines: BinaryHeap::new(),
            streams_begun: 0,
            log: Vec::new(),
            incoming: vec![0; 256 << 10],
            outgoing: Vec::new(),
        }
    }

    fn accept(&mut self, listener: &TcpListener, poll: &Poll) -> io::Result<()> {
        loop {
            let mut socket = match listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            socket.set_nodelay(true)?;
            self.last_token.0 += 1;
            poll.registry().register(
                &mut socket,
                self.last_token,
                Interest::READABLE | Interest::WRITABLE,
            )?;
            self.connections
                .insert(self.last_token, Connection::new(socket));
        }
    }

    fn attend(&mut self, token: Token, readable: bool) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&token) else {
            return Ok(());
        };
        connection.flush()?;
        if !readable {
            return Ok(());
        }
        let Some((request, arrival)) = connection.receive(&mut self.incoming)? else {
            return Ok(());
        };
        match request {
            Request::Generate(ask) => {
                self.streams_begun += 1;
                connection.stream = Some(Stream::new(self.streams_begun, ask, arrival));
                self.deadlines
                    .push(Reverse((arrival + self.options.ttft, token)));
                connection.send(reply::STREAM_HEAD)
            }
            Request::Models => connection.send(&reply::whole("200 OK", MODELS.as_bytes())),
            Request::Health => connection.send(&reply::whole("200 OK", b"{}")),
            Request::Log => connection.send(&reply::whole("200 OK", &self.log)),
            Request::Unknown => connection.send(&reply::whole("404 Not Found", b"{}")),
        }
    }

    /// Gives the time at which the next token is due.
    fn write_what_is_due(&mut self) -> Option<Duration> {
        // The clock is read once, so that a server that is behind still turns to its sockets.
        let began = now();
        loop {
            let Reverse((due, token)) = *self.deadlines.peek()?;
            if due > began {
                return Some(due);
            }
            self.deadlines.pop();
            if self.write_token(token, due).is_err() {
                self.connections.remove(&token);
            }
        }
    }

    fn write_token(&mut self, token: Token, due: Duration) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&token) else {
            return Ok(());
        };
        let Some(mut stream) = connection.stream.take() else {
            return Ok(());
        };
        let first_token = *stream.first_token.get_or_insert_with(now);
        stream.step(&mut self.outgoing, |event| connection.send(event))?;
        if !stream.is_finished() {
            let gap = if stream.ask.is_probe {
                self.options.gap.min(PROBE_GAP)
            } else {
                self.options.gap
            };
            connection.stream = Some(stream);
            self.deadlines.push(Reverse((due + gap, token)));
        } else if !stream.ask.is_probe {
            let [arrival, first_token, end] =
                [stream.arrival, first_token, now()].map(|at| at.as_nanos());
            let (prompt, output) = (stream.ask.prompt_tokens, stream.ask.output_tokens);
            writeln!(self.log, "{arrival} {first_token} {end} {prompt} {output}")?;
        }
        Ok(())
    }
}
