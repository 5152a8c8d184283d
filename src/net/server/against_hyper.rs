//! Our HTTP/1 server beside hyper's. Where they disagree on what the requests in some bytes are, a
//! request could be smuggled past a proxy that stands before us.

use std::convert::Infallible;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::http1::Connection;

/// The method, the target and the body of each request that came whole.
type Seen = Vec<(String, Bytes)>;

async fn note<B: Body>(request: Request<B>, seen: Arc<Mutex<Seen>>) -> Response<Full<Bytes>> {
    let line = format!("{} {}", request.method(), request.uri());
    let body = request.into_body().collect().await.ok();
    seen.lock()
        .unwrap()
        .extend(body.map(|body| (line, body.to_bytes())));
    Response::new(Full::from("fine"))
}

/// What a server read of bytes that come `step` at a time, and what it wrote.
fn served(is_ours: bool, wire: &[u8], step: usize) -> (Seen, String) {
    let seen = Arc::new(Mutex::new(Seen::new()));
    let (mut writing, reading) = tokio::io::duplex(step);
    let (answering, mut answers) = tokio::io::duplex(1 << 20);
    let socket = tokio::io::join(reading, answering);
    let serving = async {
        if is_ours {
            let handler = |request| note(request, seen.clone());
            drop(
                Connection::new(Box::new(socket))
                    .serve(handler, &AtomicBool::new(false))
                    .await,
            );
        } else {
            let service =
                service_fn(async |request| Ok::<_, Infallible>(note(request, seen.clone()).await));
            let mut server = hyper::server::conn::http1::Builder::new();
            drop(
                server
                    .auto_date_header(false)
                    .serve_connection(TokioIo::new(socket), service)
                    .await,
            );
        }
    };
    let asking = async move {
        let _ = writing.write_all(wire).await;
        // The clock is virtual, so this ends when the server has nothing left to do.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let mut written = String::new();
    runtime.block_on(async {
        tokio::join!(serving, asking, answers.read_to_string(&mut written))
            .2
            .unwrap()
    });
    (seen.lock().unwrap().clone(), written)
}

prop_compose! {
    fn valid_request()(
        line in "(GET|POST|HEAD) /[a-c]{0,3}",
        fields in "(x-a: b\r\n)?(Connection: close\r\n|Connection: keep-alive\r\n|x-b: c\r\n|x-c: d\r\n)?",
        chunks in prop::collection::vec("[a0\r\n]{1,20}", 0..4),
        framing in 0..4,
    ) -> String {
        let body = chunks.concat();
        let chunked: String = chunks.iter().map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len())).collect();
        match framing {
            0 => format!("{line} HTTP/1.1\r\n{fields}\r\n"),
            1 => format!("{line} HTTP/1.1\r\n{fields}content-length: {}\r\n\r\n{body}", body.len()),
            2 => format!("{line} HTTP/1.0\r\n{fields}content-length: {}\r\n\r\n{body}", body.len()),
            _ => format!("{line} HTTP/1.1\r\n{fields}transfer-encoding: chunked\r\n\r\n{chunked}0\r\n\r\n"),
        }
    }
}

fn statuses(written: &str) -> Vec<&str> {
    written
        .split("HTTP/1.")
        .skip(1)
        .map(|reply| &reply[..5])
        .collect()
}

proptest! {
    #![proptest_config(crate::testing::seeded(400))]
    #[test]
    fn valid_requests_read_as_hyper_reads_them(requests in prop::collection::vec(valid_request(), 1..4), step in 1..200usize) {
        let [ours, hypers] = [true, false].map(|is_ours| served(is_ours, requests.concat().as_bytes(), step));
        prop_assert!(!ours.0.is_empty());
        prop_assert_eq!(&ours.0, &hypers.0);
        prop_assert_eq!(statuses(&ours.1), statuses(&hypers.1));
        prop_assert_eq!(ours.1.matches("fine").count(), hypers.1.matches("fine").count());
    }

    #[test]
    fn damage_gives_no_request_that_hyper_would_not_see(
        requests in prop::collection::vec(valid_request(), 2),
        place: prop::sample::Index,
        cut in 0..3usize,
        damage in "[\r\n :;,+0-9a\t\u{e9}]{0,2}|content-length: 1\r\n|transfer-encoding: chunked\r\n",
        step in 1..200usize,
    ) {
        let mut wire = requests.concat().into_bytes();
        let place = place.index(wire.len() - cut);
        wire.splice(place..place + cut, damage.bytes());
        let [ours, hypers] = [true, false].map(|is_ours| served(is_ours, &wire, step).0);
        prop_assert!(hypers.starts_with(&ours), "{ours:?} {hypers:?} of {:?}", String::from_utf8_lossy(&wire));
    }
}

#[test]
fn a_request_whose_end_is_in_doubt_is_refused_and_nothing_after_it_is_read() {
    let many_fields = "a: b\r\n".repeat(101);
    let long_field = format!("a: {}\r\n", "b".repeat(200_000));
    let cases = [
        ("content-length: 1\r\ncontent-length: 2\r\n", "1 400"),
        ("content-length: +0\r\n", "1 400"),
        ("content-length: 0, 0\r\n", "1 400"),
        ("content-length : 0\r\n", "1 400"),
        ("transfer-encoding: chunked, gzip\r\n", "1 400"),
        (
            "transfer-encoding: chunked\r\ntransfer-encoding: \u{e9}\r\n",
            "1 400",
        ),
        ("a: b\r\n transfer-encoding: chunked\r\n", "1 400"),
        (&many_fields, "1 431"),
        (&long_field, "1 431"),
    ];
    for (fields, status) in cases {
        let wire =
            format!("POST /first HTTP/1.1\r\n{fields}\r\n0\r\n\r\nGET /second HTTP/1.1\r\n\r\n");
        let (seen, written) = served(true, wire.as_bytes(), 4096);
        assert_eq!(
            (seen.len(), statuses(&written)),
            (0, vec![status]),
            "{fields:.60}"
        );
    }
    let both = b"POST /a HTTP/1.1\r\ncontent-length: 3\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\nGET /b HTTP/1.1\r\n\r\n";
    assert_eq!(
        served(true, both, 4096).0,
        [("POST /a".into(), Bytes::new())]
    );
}

#[test]
fn a_body_that_nobody_reads_does_not_cost_the_next_request_and_a_204_has_no_length() {
    let (mut client, socket) = tokio::io::duplex(1 << 20);
    let handler = async |_| {
        Response::builder()
            .status(204)
            .header("content-length", 5)
            .body(Full::<Bytes>::default())
            .unwrap()
    };
    let mut written = String::new();
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(async {
            let wire = format!(
                "POST / HTTP/1.1\r\ncontent-length: 20000\r\n\r\n{}GET / HTTP/1.0\r\n\r\n",
                "a".repeat(20_000)
            );
            client.write_all(wire.as_bytes()).await.unwrap();
            Connection::new(Box::new(socket))
                .serve(handler, &AtomicBool::new(false))
                .await
                .unwrap();
            client.read_to_string(&mut written).await.unwrap();
        });
    assert_eq!(
        written,
        "HTTP/1.1 204 No Content\r\n\r\nHTTP/1.0 204 No Content\r\n\r\n"
    );
}
