//! Our client beside hyper's: both must read the same from any answer, and ours must be the
//! cheaper.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::rt::TokioIo;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Connection, Sending, ask};
use crate::net::Socket;

/// The status and the body; `None` for an answer that is malformed or cut short.
type Read = Option<(u16, Vec<u8>)>;

fn request() -> Request<Full<Bytes>> {
    Request::post("/")
        .header("host", "x")
        .body(Full::from("{}"))
        .unwrap()
}

async fn with_ours(socket: impl Socket + 'static, mut take: impl FnMut(&[u8])) -> Option<u16> {
    let (head, mut receiving) = ask(Connection::new(Box::new(socket)), Sending::new(request()))
        .await
        .ok()?;
    while let Some(frame) = std::future::poll_fn(|context| receiving.poll_frame(context)).await {
        take(&frame.ok()?.into_data().unwrap_or_default());
    }
    Some(head.status.as_u16())
}

async fn with_hypers(socket: impl Socket + 'static, mut take: impl FnMut(&[u8])) -> Option<u16> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket))
        .await
        .ok()?;
    tokio::spawn(connection);
    let (head, mut body) = sender.send_request(request()).await.ok()?.into_parts();
    while let Some(frame) = body.frame().await {
        take(&frame.ok()?.into_data().unwrap_or_default());
    }
    Some(head.status.as_u16())
}

async fn read_request(socket: &mut impl Socket) {
    while socket.read_u8().await.is_ok_and(|byte| byte != b'}') {}
}

/// What our client and hyper's read of an answer that comes `step` bytes at a time.
fn read_by_both(answer: &[u8], step: usize) -> [Read; 2] {
    let read = async |is_ours: bool| {
        let (client, mut server) = tokio::io::duplex(step);
        let answer = answer.to_vec();
        tokio::spawn(async move {
            read_request(&mut server).await;
            server.write_all(&answer).await
        });
        let mut body = Vec::new();
        let take = |bytes: &[u8]| body.extend_from_slice(bytes);
        let status = if is_ours {
            with_ours(client, take).await
        } else {
            with_hypers(client, take).await
        };
        Some((status?, body))
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    [true, false].map(|is_ours| runtime.block_on(read(is_ours)))
}

prop_compose! {
    fn valid_answer()(
        interim in "(HTTP/1\\.1 10[03] Go on\r\n\r\n)?",
        status in "(200|204|304|429|500)",
        fields in "(x-a: b\r\n|Connection: close\r\n){0,2}",
        framing in 0..3,
        chunks in prop::collection::vec("[a0\r\n]{1,20}", 0..4),
        extension in "(;a=b)?",
        trailer in "(x-sum: 1\r\n)?",
    ) -> Vec<u8> {
        let body = chunks.concat();
        let framed: String = chunks.iter().map(|chunk| format!("{:x}{extension}\r\n{chunk}\r\n", chunk.len())).collect();
        let rest = match framing {
            0 => format!("Content-Length: {}\r\n\r\n{body}", body.len()),
            1 => format!("Transfer-Encoding: chunked\r\n\r\n{framed}0\r\n{trailer}\r\n"),
            _ => format!("\r\n{body}"),
        };
        format!("{interim}HTTP/1.1 {status} X\r\n{fields}{rest}").into_bytes()
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(4000))]
    #[test]
    fn a_valid_answer_reads_the_same_whole_or_cut_short(answer in valid_answer(), cut in 0..300usize, step in 1..99usize) {
        let [ours, hypers] = read_by_both(&answer[..cut.min(answer.len())], step);
        prop_assert!(ours.is_some() || cut < answer.len());
        prop_assert_eq!(ours, hypers);
    }

    #[test]
    fn a_damaged_answer_reads_the_same_or_is_refused_by_both(
        mut answer in valid_answer(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..2usize, "[\r\n 0-9a;:,+\t\0]{0,2}"), 1..3),
        step in 1..99usize,
    ) {
        for (place, removed, inserted) in edits {
            let place = place.index(answer.len());
            answer.splice(place..place + removed, inserted.bytes());
        }
        let [ours, hypers] = read_by_both(&answer, step);
        prop_assert_eq!(ours, hypers, "{:?}", String::from_utf8_lossy(&answer));
    }
}

const STREAMS: usize = 2000;
const EVENTS: usize = 200;

/// Streams an event every 50 ms to each client, on a thread of its own.
fn serve_streams() -> std::net::SocketAddr {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    let stream = async |mut socket: TcpStream| {
        socket.set_nodelay(true)?;
        read_request(&mut socket).await;
        socket
            .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            .await?;
        for _ in 0..EVENTS {
            tokio::time::sleep(Duration::from_millis(50)).await;
            socket
                .write_all(format!("c8\r\n{:200}\r\n", "").as_bytes())
                .await?;
        }
        socket.write_all(b"0\r\n\r\n").await
    };
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(stream(socket));
            }
        });
    });
    address
}

fn figure(file: &str, after: &str) -> f64 {
    let text = std::fs::read_to_string(file).unwrap();
    text.split_once(after)
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// Reads all streams with one client, and prints what that cost this process.
#[tokio::test]
#[ignore = "a part of `cost_beside_hyper`"]
async fn cost_of_one_client() {
    let [address, client] = ["STREAMS_AT", "CLIENT"].map(|name| std::env::var(name).unwrap());
    let memory_before_kib = figure("/proc/self/status", "VmRSS:");
    let mut streams = tokio::task::JoinSet::new();
    for _ in 0..STREAMS {
        let socket = TcpStream::connect(&address).await.unwrap();
        match client.as_str() {
            "ours" => streams.spawn(with_ours(socket, |_| {})),
            _ => streams.spawn(with_hypers(socket, |_| {})),
        };
        tokio::time::sleep(Duration::from_micros(100)).await;
    }
    assert_eq!(streams.join_all().await, [Some(200); STREAMS]);
    let cpu_us = figure("/proc/thread-self/schedstat", "") / 1e3 / (STREAMS * EVENTS) as f64;
    let memory_kib = (figure("/proc/self/status", "VmHWM:") - memory_before_kib) / STREAMS as f64;
    println!("\n{client}: {cpu_us:.2} µs of CPU an event, {memory_kib:.1} KiB a stream");
}

#[test]
#[ignore = "a benchmark; prints the figures of docs/performance.md"]
fn cost_beside_hyper() {
    crate::net::raise_file_limit();
    let address = serve_streams().to_string();
    for client in ["ours", "hyper", "hyper", "ours", "ours", "hyper"] {
        let mut process = Command::new(std::env::current_exe().unwrap());
        process
            .args(["cost_of_one_client", "--ignored", "--nocapture"])
            .stdout(Stdio::piped());
        let output = process
            .env("STREAMS_AT", &address)
            .env("CLIENT", client)
            .output()
            .unwrap();
        let mut lines = BufReader::new(&output.stdout[..])
            .lines()
            .map_while(Result::ok);
        println!("{}", lines.find(|line| line.starts_with(client)).unwrap());
    }
}
