//! Where one request ends and the next begins. If the recorder and a proxy before it disagreed on
//! that, a request could be smuggled past the proxy.

use std::sync::mpsc::Receiver;

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::mock::*;
use crate::support::{Place, Process, column};

/// A recorder whose upstream answers "fine" to everything, and the requests that reach it.
fn set_up() -> (Place, Process, Receiver<Message>) {
    let (url, requests) = Upstream::serving(|_, peer| {
        peer.send(reply(200, "fine"));
    });
    let place = Place::new();
    let recorder = place.recorder(&url, "");
    (place, recorder, requests)
}

/// The statuses of the replies that come until the recorder closes the connection.
fn statuses_until_closed(client: &mut Peer) -> Vec<u16> {
    std::iter::from_fn(|| client.message())
        .map(|reply| reply.status())
        .collect()
}

/// A request in one of the three framings, and the body that it carries.
fn random_request(path: &str, random: &mut ChaCha8Rng) -> (String, String) {
    let pieces = ["a", "0\r\n\r\n", "\r\n", "GET /smuggled HTTP/1.1\r\n\r\n"];
    let chunks: Vec<&str> = (0..random.random_range(0..4))
        .map(|_| *pieces.choose(random).unwrap())
        .collect();
    let body = chunks.concat();
    let line = format!("POST {path} HTTP/1.1\r\nhost: x\r\n");
    match random.random_range(0..3) {
        0 => (format!("{line}\r\n"), String::new()),
        1 => (
            format!("{line}content-length: {}\r\n\r\n{body}", body.len()),
            body,
        ),
        _ => {
            let mut wire = format!("{line}transfer-encoding: chunked\r\n\r\n");
            for chunk in chunks {
                wire += &format!("{:x}\r\n{chunk}\r\n", chunk.len());
            }
            (wire + "0\r\n\r\n", body)
        }
    }
}

#[test]
fn pipelined_requests_reach_the_upstream_whole_and_in_order_however_they_are_cut() {
    let (_place, recorder, requests) = set_up();
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..100 {
        let paths = ["/a", "/b", "/c"];
        let sent = paths.map(|path| random_request(path, &mut random));
        let wire: String = sent.iter().map(|(wire, _)| wire.as_str()).collect();
        let mut client = recorder.connect();
        for piece in wire.as_bytes().chunks(random.random_range(1..200)) {
            client.send(piece);
        }
        for (path, (_, body)) in paths.iter().zip(sent) {
            assert_eq!(client.message().unwrap().text(), "fine");
            let request = requests.try_recv().unwrap();
            assert_eq!(request.first_line, format!("POST {path} HTTP/1.1"));
            assert_eq!(request.text(), body);
        }
    }
    assert!(requests.try_recv().is_err());
}

#[test]
fn a_request_whose_end_is_in_doubt_is_refused_and_nothing_after_it_is_read() {
    let (_place, recorder, requests) = set_up();
    let many_fields = "a: b\r\n".repeat(101);
    let long_field = format!("a: {}\r\n", "b".repeat(140_000));
    let cases = [
        ("content-length: 1\r\ncontent-length: 2\r\n", 400),
        ("content-length: +0\r\n", 400),
        ("content-length: 0, 1\r\n", 400),
        ("content-length : 0\r\n", 400),
        ("transfer-encoding: chunked, gzip\r\n", 400),
        (
            "transfer-encoding: chunked\r\ntransfer-encoding: \u{e9}\r\n",
            400,
        ),
        ("a: b\r\n transfer-encoding: chunked\r\n", 400),
        (&many_fields, 431),
        (&long_field, 431),
    ];
    for (fields, status) in cases {
        let mut client = recorder.connect();
        client.send(format!(
            "POST /first HTTP/1.1\r\n{fields}\r\n0\r\n\r\nGET /second HTTP/1.1\r\n\r\n"
        ));
        assert_eq!(statuses_until_closed(&mut client), [status], "{fields:.60}");
    }
    assert!(requests.try_recv().is_err());
}

#[test]
fn a_request_with_both_framings_is_read_as_chunked_and_is_its_connections_last() {
    let (_place, recorder, requests) = set_up();
    let mut client = recorder.connect();
    client.send(
        "POST /a HTTP/1.1\r\ncontent-length: 3\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n\
         GET /b HTTP/1.1\r\n\r\n",
    );
    assert_eq!(statuses_until_closed(&mut client), [200]);
    let seen: Vec<_> = requests
        .try_iter()
        .map(|request| (request.text(), request.first_line))
        .collect();
    assert_eq!(seen, [(String::new(), "POST /a HTTP/1.1".into())]);
}

#[test]
fn a_broken_chunk_ends_the_connection_and_what_follows_is_no_request() {
    let (_place, recorder, requests) = set_up();
    for chunk in [
        "x\r\n",
        "+1\r\na\r\n",
        "1\r\nab\r\n",
        "1\na\r\n",
        "1\r\na\n",
    ] {
        let mut client = recorder.connect();
        client.send(format!(
            "POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{chunk}0\r\n\r\n\
             GET /b HTTP/1.1\r\n\r\n"
        ));
        assert_eq!(statuses_until_closed(&mut client), [400], "{chunk:?}");
    }
    assert!(
        requests
            .try_iter()
            .all(|request| request.first_line == "POST /a HTTP/1.1")
    );
}

#[test]
fn a_body_that_the_upstream_did_not_read_costs_no_later_request_and_a_204_has_no_length() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let mut client = recorder.connect();
    client.send(post("/a", "", "a".repeat(20_000)));
    client.send("GET /b HTTP/1.0\r\n\r\n");
    for line in ["HTTP/1.1 204 No Content", "HTTP/1.0 204 No Content"] {
        let mut server = upstream.accept();
        server.head().unwrap();
        server.send("HTTP/1.1 204 No Content\r\nconnection: close\r\ncontent-length: 5\r\n\r\n");
        let reply = client.head().unwrap();
        assert_eq!(
            (&*reply.first_line, reply.header("content-length")),
            (line, None)
        );
    }
}

#[test]
fn any_number_of_interim_replies_may_come_before_the_answer() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let mut client = recorder.connect();
    client.send(chat("", CHAT));
    let (mut server, _) = upstream.next_request();
    server.send("HTTP/1.1 102 Processing\r\n\r\n".repeat(10_000) + &reply(200, "fine"));
    assert_eq!(client.message().unwrap().text(), "fine");
}

#[test]
fn a_client_that_sent_more_than_one_request_and_left_is_cancelled() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    for more in [
        chat("", CHAT),
        b"\r\n".to_vec(),
        chat("", "x".repeat(20_000)),
    ] {
        let mut client = recorder.connect();
        client.send([chat("", CHAT), more].concat());
        let (mut server, _) = upstream.next_request();
        drop(client);
        assert!(server.is_closed());
    }
    recorder.stop();
    let outcomes = column(&place.rows("trace"), "outcome");
    assert_eq!(
        outcomes,
        serde_json::json!(["cancelled", "cancelled", "cancelled"])
    );
}

#[test]
fn an_upload_that_outlasts_its_refusal_by_seconds_is_read_to_its_end() {
    use std::io::Write;
    const PIECES: usize = 12;
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let mut client = recorder.connect();
    client.send(format!(
        "POST /a HTTP/1.1\r\ncontent-length: {PIECES}\r\n\r\n"
    ));
    let mut server = upstream.accept();
    server.head().unwrap();
    server.send("HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
    drop(server);
    for _ in 0..PIECES {
        std::thread::sleep(std::time::Duration::from_millis(550));
        client.0.get_mut().write_all(b"x").unwrap();
    }
    assert_eq!(client.message().unwrap().status(), 413);
    client.send("GET /b HTTP/1.1\r\n\r\n");
    assert_eq!(upstream.next_request().1.first_line, "GET /b HTTP/1.1");
}

#[test]
fn half_a_request_line_does_not_hold_up_a_drain() {
    let (_place, recorder, _requests) = set_up();
    let mut first = recorder.connect();
    first.send("POST /v1/ch");
    let mut second = recorder.connect();
    second.exchange("GET / HTTP/1.1\r\n\r\n");
    second.send("POST /v1/ch");
    let log = recorder.stop();
    assert!(!log.contains("cutting"), "{log}");
}

#[test]
fn the_recorders_own_lack_of_files_is_not_blamed_on_the_upstream() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let flags = "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --threads 1 --out trace";
    let line = format!("record {flags} --upstream {}", upstream.url);
    let mut recorder = place.spawn("ulimit -n 64;", &line).listening();
    let mut client = recorder.connect();
    let idle: Vec<Peer> = (0..64).map(|_| recorder.connect()).collect();
    recorder.wait_for("cannot accept a connection");
    assert_eq!(client.exchange(chat("", CHAT)).status(), 503);
    drop(idle);
    recorder.wait_for_metric("rows_dropped_total{reason=\"no_socket\"} 1");
    recorder.wait_for_metric("upstream_failures_total 0");
    recorder.stop();
    assert!(place.rows("trace").is_empty());
}

#[test]
fn a_request_whose_client_left_before_it_was_read_gets_its_row() {
    // This upstream answers no chat, so the outcome is the same however late the signal acts.
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let mut clients = [recorder.connect(), recorder.connect()];
    clients[0].send("GET / HTTP/1.1\r\n\r\n");
    let (mut server, _) = upstream.next_request();
    server.send("HTTP/1.1 204 No Content\r\n\r\n");
    clients[0].head().unwrap();
    recorder.signal("STOP");
    for mut client in clients {
        client.send(chat("", CHAT));
    }
    recorder.signal("CONT");
    recorder.wait_for_metric("rows_written_total 2");
    recorder.stop();
    assert_eq!(
        column(&place.rows("trace"), "outcome"),
        serde_json::json!(["cancelled", "cancelled"])
    );
}

#[test]
fn a_length_that_the_upstream_repeats_reaches_the_client_once() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    for fields in [
        "content-length: 5\r\ncontent-length: 5",
        "content-length: 5, 5",
    ] {
        for (method, body) in [("GET", "hello"), ("HEAD", "")] {
            let mut client = recorder.connect();
            client.send(format!("{method} / HTTP/1.1\r\n\r\n"));
            let (mut server, _) = upstream.next_request();
            server.send(format!(
                "HTTP/1.1 200 OK\r\nconnection: close\r\n{fields}\r\n\r\n{body}"
            ));
            assert_eq!(
                client.head().unwrap().headers,
                ["content-length: 5"],
                "{method} {fields}"
            );
        }
    }
}
