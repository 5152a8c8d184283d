//! What a trusted proxy promises.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{Place, Process, column};

fn set_up(flags: &str) -> (Place, Upstream, Process) {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, flags);
    (place, upstream, recorder)
}

/// A client and an upstream, after the first token of a stream has reached the client.
fn mid_stream(recorder: &Process, upstream: &Upstream) -> (Peer, Message, Peer) {
    let mut client = recorder.connect();
    client.send(chat("", CHAT));
    let (mut server, _) = upstream.next_request();
    server.send(STREAM_HEAD).send_chunk(TOKEN);
    let head = client.head().unwrap();
    assert_eq!(client.chunk().unwrap(), TOKEN.as_bytes());
    (client, head, server)
}

fn outcomes(place: &Place, recorder: Process) -> Value {
    recorder.stop();
    column(&place.rows("trace"), "outcome")
}

#[test]
fn end_to_end_headers_pass_and_hop_by_hop_ones_do_not() {
    let (_place, upstream, recorder) = set_up("");
    let hops = "Connection: x-hop, keep-alive\r\nX-Hop: 1\r\nKeep-Alive: \
                timeout=5\r\nProxy-Authorization: a\r\nProxy-Authenticate: b\r\n";
    let mut client = recorder.connect();
    client.send(post(
        "/other/a%2Fb?q=1&r",
        &format!("{hops}Authorization: Bearer k\r\nX-Two: 1\r\nX-Two: 2\r\n"),
        b"\x00\xff",
    ));
    let (mut server, mut request) = upstream.next_request();
    request.headers.sort();
    let host = format!("host: {}", &upstream.url[7..]);
    assert_eq!(
        request.headers,
        [
            "authorization: Bearer k",
            "content-length: 2",
            &host,
            "x-two: 1",
            "x-two: 2"
        ]
    );
    assert_eq!(
        (&*request.first_line, &*request.body),
        ("POST /other/a%2Fb?q=1&r HTTP/1.1", &b"\x00\xff"[..])
    );
    server.send(format!(
        "HTTP/1.1 418 Odd\r\n{hops}Set-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 1\r\n\r\nx"
    ));
    let mut reply = client.message().unwrap();
    reply.headers.sort();
    assert_eq!(
        reply.headers,
        ["content-length: 1", "set-cookie: a", "set-cookie: b"]
    );
    assert_eq!(
        (&*reply.first_line, &*reply.body),
        ("HTTP/1.1 418 Odd", &b"x"[..])
    );
}

#[test]
fn each_event_and_comment_is_forwarded_before_the_next_exists() {
    let (place, upstream, recorder) = set_up("");
    let (mut client, head, mut server) = mid_stream(&recorder, &upstream);
    for piece in [":\n\n", TOKEN, "data: [DO", "NE]\n\n"] {
        server.send_chunk(piece);
        assert_eq!(client.chunk().unwrap(), piece.as_bytes());
    }
    server.send_chunk("");
    assert!(client.body_of(head).whole);
    assert_eq!(outcomes(&place, recorder), json!(["ok"]));
}

#[test]
fn a_broken_upstream_stream_reaches_the_client_broken_after_all_its_bytes() {
    let (place, upstream, recorder) = set_up("");
    let close_delimited = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n{TOKEN}"
    );
    for cut in [
        format!("{STREAM_HEAD}{:x}\r\n{TOKEN}\r\n", TOKEN.len()),
        close_delimited.clone(),
        close_delimited + "data: {",
    ] {
        let mut client = recorder.connect();
        client.send(chat("", CHAT));
        upstream.next_request().0.send(cut);
        let reply = client.message().unwrap();
        assert_eq!(
            (reply.whole, reply.text().trim_end_matches("data: {")),
            (false, TOKEN)
        );
    }
    assert_eq!(
        outcomes(&place, recorder),
        json!(["truncated", "truncated", "truncated"])
    );
}

#[test]
fn a_client_that_leaves_closes_the_upstream_before_and_after_the_first_byte() {
    let (place, upstream, recorder) = set_up("");
    let mut client = recorder.connect();
    client.send(chat("", CHAT.replace("true", "false")));
    let (mut server, _) = upstream.next_request();
    drop(client);
    assert!(server.is_closed());
    let (client, _, mut server) = mid_stream(&recorder, &upstream);
    drop(client);
    assert!(server.is_closed());
    assert_eq!(
        outcomes(&place, recorder),
        json!(["cancelled", "cancelled"])
    );
    assert_eq!(column(&place.rows("trace"), "output_tokens"), json!([0, 1]));
}

#[test]
fn a_client_that_leaves_while_the_upstream_is_slow_to_connect_is_noticed() {
    let (place, upstream) = (Place::new(), Upstream::new());
    // The mock never answers the TLS handshake.
    let recorder = place.recorder(&upstream.url.replace("http:", "https:"), "");
    let mut client = recorder.connect();
    client.send(chat("", format!("{CHAT}{}", " ".repeat(3000))));
    let _unanswered = upstream.accept();
    drop(client);
    assert_eq!(outcomes(&place, recorder), json!(["cancelled"]));
}

#[test]
fn a_post_is_never_sent_twice() {
    let (place, upstream, recorder) = set_up("");
    let mut client = recorder.connect();
    client.send(chat("", CHAT));
    let (mut server, _) = upstream.next_request();
    server.send(reply(200, "{}"));
    client.message().unwrap();
    client.send(chat("", CHAT));
    server.message().unwrap();
    drop(server);
    assert_eq!(client.message().unwrap().status(), 502);
    assert_eq!(outcomes(&place, recorder), json!(["ok", "connect_error"]));
    assert!(upstream.connections.try_recv().is_err());
}

#[test]
fn a_server_that_closes_after_every_stream_fails_no_request() {
    let (url, _) = Upstream::serving(|_, peer| {
        peer.send_stream(&[TOKEN, DONE]);
        // As llama.cpp does, it takes a moment and does not announce it.
        std::thread::sleep(Duration::from_millis(2));
        let _ = peer.0.get_ref().shutdown(Shutdown::Both);
    });
    let place = Place::new();
    let recorder = place.recorder(&url, "");
    let mut client = recorder.connect();
    assert!((0..300).all(|_| client.exchange(chat("", CHAT)).status() == 200));
}

#[test]
fn an_absent_upstream_gives_502_and_a_silent_one_504_in_openais_form() {
    let (place, silent, (absent, _port)) = (Place::new(), Upstream::new(), refusing());
    for (url, flags, status) in [
        (&absent, "", 502),
        (&silent.url, "--upstream-timeout 100ms", 504),
    ] {
        let recorder = place.recorder(url, flags);
        let reply = recorder.connect().exchange(chat("", CHAT));
        assert!(
            reply.status() == status
                && reply.json()["error"]["message"].is_string()
                && !reply.text().contains("127.0.0.1"),
            "{reply:?}"
        );
        recorder.stop();
    }
    assert_eq!(
        column(&place.rows("trace"), "outcome"),
        json!(["connect_error", "timeout"])
    );
}

#[test]
fn uploads_stream_with_expect_and_trailers_pass_both_ways() {
    let (_place, upstream, recorder) = set_up("");
    let mut client = recorder.connect();
    client.send(
        "PUT /v1/files HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\nte: trailers\r\ntrailer: \
         x-sum\r\ntransfer-encoding: chunked\r\n\r\n",
    );
    assert_eq!(client.head().unwrap().status(), 100);
    client.send_chunk("first");
    let mut server = upstream.accept();
    let head = server.head().unwrap();
    assert_eq!(
        server
            .send("HTTP/1.1 100 Continue\r\n\r\n")
            .chunk()
            .unwrap(),
        b"first"
    );
    client.send("0\r\nx-sum: 1\r\n\r\n");
    assert_eq!(server.body_of(head).header("x-sum"), Some("1"));
    server
        .send("HTTP/1.1 200 OK\r\ntrailer: x-sum\r\ntransfer-encoding: chunked\r\n\r\n")
        .send_chunk("body")
        .send("0\r\nx-sum: 2\r\n\r\n");
    let reply = client.message().unwrap();
    assert_eq!((&*reply.text(), reply.header("x-sum")), ("body", Some("2")));
}

#[test]
fn an_upgrade_is_forwarded_and_tunnelled_only_after_a_101() {
    let (_place, upstream, recorder) = set_up("");
    let upgrade = "GET /v1/realtime HTTP/1.1\r\nhost: x\r\nconnection: Upgrade\r\nupgrade: \
                   websocket\r\nsec-websocket-key: k\r\n\r\n";
    let mut refused = recorder.connect();
    refused.send(upgrade);
    let (mut server, request) = upstream.next_request();
    assert_eq!(
        (
            request.header("upgrade"),
            request.header("sec-websocket-key")
        ),
        (Some("websocket"), Some("k"))
    );
    server.send(reply(403, ""));
    assert_eq!(refused.message().unwrap().status(), 403);
    assert_eq!(refused.exchange("not http\r\n\r\n").status(), 400);
    drop(server);

    let (_place, upstream, recorder) = set_up("");
    let mut client = recorder.connect();
    client.send(upgrade);
    let (mut server, _) = upstream.next_request();
    server.send(
        "HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\nupgrade: \
         websocket\r\n\r\nhello",
    );
    assert_eq!(
        (client.head().unwrap().status(), client.bytes(5).unwrap()),
        (101, b"hello".into())
    );
    client.send(b"\x81\x00");
    assert_eq!(server.bytes(2).unwrap(), b"\x81\x00");
    drop(client);
    assert!(server.is_closed());
}

#[test]
fn a_client_that_does_not_read_stops_the_upstream_read() {
    let (_place, upstream, recorder) = set_up("");
    let (_client, _, mut server) = mid_stream(&recorder, &upstream);
    let (socket, megabyte) = (
        server.0.get_mut(),
        [b"100000\r\n", &[b'\n'; 1 << 20][..], b"\r\n"].concat(),
    );
    socket
        .set_write_timeout(Some(Duration::from_millis(500)))
        .unwrap();
    let taken = (0..256)
        .take_while(|_| socket.write_all(&megabyte).is_ok())
        .count();
    assert!(taken < 128, "the proxy took {taken} MiB");
}

#[test]
fn idle_and_slow_clients_time_out_but_not_one_that_waits_for_the_model() {
    let (_place, upstream, recorder) = set_up("--client-timeout 400ms");
    let (mut patient, head, mut server) = mid_stream(&recorder, &upstream);
    for start in [
        "",
        "POST /v1/chat",
        "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{",
    ] {
        assert!(recorder.connect().send(start).is_closed(), "{start}");
    }
    server.send_chunk(DONE).send_chunk("");
    assert!(patient.body_of(head).whole);
}

#[test]
fn it_connects_only_to_its_upstream_and_stays_under_the_prefix() {
    let (place, other, (url, requests)) = (
        Place::new(),
        Upstream::new(),
        Upstream::serving(|_, peer| _ = peer.send(reply(200, "{}"))),
    );
    let recorder = place.recorder(&format!("{url}/base/"), "");
    let status = |line: String| {
        recorder
            .connect()
            .exchange(format!(
                "{line} HTTP/1.1\r\nhost: {}\r\n\r\n",
                &other.url[7..]
            ))
            .status()
    };
    assert_eq!(status(format!("GET {}/x?y", other.url)), 200);
    assert_eq!(
        requests.recv().unwrap().first_line,
        "GET /base/x?y HTTP/1.1"
    );
    assert_eq!(status(format!("CONNECT {}", &other.url[7..])), 405);
    assert_eq!(
        ["/../admin", "/a/%2E%2e/%2e%2e%2fadmin"].map(|path| status(format!("GET {path}"))),
        [400, 400]
    );
    assert!(other.connections.try_recv().is_err() && requests.try_recv().is_err());
}

#[test]
fn sigterm_stops_accepting_lets_streams_finish_and_cuts_them_at_the_deadline() {
    for (flags, outcome) in [("", "ok"), ("--drain-timeout 100ms", "truncated")] {
        let (place, upstream, recorder) = set_up(flags);
        let (mut client, head, mut server) = mid_stream(&recorder, &upstream);
        let _idle = recorder.connect();
        recorder.signal("TERM");
        if outcome == "ok" {
            crate::support::wait_until("the port closes", || {
                std::net::TcpStream::connect(&recorder.url[7..]).is_err()
            });
            assert_eq!(
                (
                    recorder.ask_admin("GET /readyz").0,
                    recorder.ask_admin("GET /healthz").0
                ),
                (503, 200)
            );
            server.send_chunk(DONE).send_chunk("");
        }
        assert_eq!(client.body_of(head).whole, outcome == "ok");
        assert_eq!(recorder.finish().0, Some(0));
        assert_eq!(column(&place.rows("trace"), "outcome"), json!([outcome]));
    }
}

#[test]
fn a_refusal_that_comes_before_the_end_of_a_large_body_reaches_the_client_and_the_trace() {
    let (place, upstream, recorder) = set_up("");
    for _ in 0..10 {
        let mut client = recorder.connect();
        let asking = std::thread::spawn(move || {
            client.exchange(chat("", CHAT.replace("hello", &"x".repeat(8 << 20))))
        });
        let mut server = upstream.accept();
        server.head().unwrap();
        server.send(reply(429, "{}"));
        drop(server);
        assert_eq!(asking.join().unwrap().status(), 429);
    }
    recorder.wait_for_metric("rows_written_total 10");
    assert!(place.rows("trace").iter().all(|row| row["status"] == 429));
}

#[test]
fn a_get_keeps_its_chunked_body() {
    let (_place, upstream, recorder) = set_up("");
    let mut client = recorder.connect();
    client
        .send("GET / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
        .send_chunk("body")
        .send_chunk("");
    assert_eq!(upstream.next_request().1.text(), "body");
}

#[test]
fn an_upload_goes_on_while_its_early_reply_is_not_read_and_smuggles_no_header_in_a_trailer() {
    const CHUNKS: usize = 32;
    let (place, upstream, megabyte) = (Place::new(), Upstream::new(), vec![b'x'; 1 << 20]);
    let recorder = place.recorder(&upstream.url, "");
    let mut client = recorder.connect();
    client
        .send(
            "PUT /file HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\ntrailer: x-sum, \
             host\r\n\r\n",
        )
        .send_chunk("a");
    let mut server = upstream.accept();
    let head = server.head().unwrap();
    let mut replying = Peer(std::io::BufReader::new(
        server.0.get_ref().try_clone().unwrap(),
    ));
    replying.send(STREAM_HEAD);
    let reply = client.head().unwrap();
    std::thread::scope(|scope| {
        // More than the sockets hold, in both directions.
        scope.spawn(|| {
            (0..CHUNKS)
                .fold(&mut replying, |peer, _| peer.send_chunk(&megabyte))
                .send_chunk("")
        });
        let received = scope.spawn(|| server.body_of(head));
        (0..CHUNKS)
            .fold(&mut client, |peer, _| peer.send_chunk(&megabyte))
            .send("0\r\nx-sum: 1\r\nhost: y\r\nx-other: 2\r\n\r\n");
        let request = received.join().unwrap();
        assert!(request.whole && request.body.len() == 1 + (CHUNKS << 20));
        assert_eq!(request.headers.last().unwrap(), "x-sum: 1");
        assert!(
            !request
                .headers
                .iter()
                .any(|line| line == "host: y" || line.starts_with("x-other"))
        );
        assert_eq!(client.body_of(reply).body.len(), CHUNKS << 20);
    });
}

#[test]
fn a_reply_with_a_doubtful_length_or_bytes_after_its_end_never_reaches_another_request() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "--threads 1");
    let answers = [
        (
            "HTTP/1.1 103 Hints\r\n\r\n".to_string() + &reply(200, "one") + &reply(200, "stray"),
            200,
        ),
        (
            "HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab".into(),
            502,
        ),
        (reply(200, "one"), 200),
    ];
    let mut client = recorder.connect();
    for (answer, status) in answers {
        client.send("GET / HTTP/1.1\r\nhost: x\r\n\r\n");
        // Each comes on a new connection, or this would wait in vain.
        let (mut server, _) = upstream.next_request();
        server.send(answer);
        let got = client.message().unwrap();
        assert!(
            got.status() == status && (status != 200 || got.text() == "one"),
            "{got:?}"
        );
    }
}
