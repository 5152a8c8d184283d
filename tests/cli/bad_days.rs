//! Traffic outranks the recorder's log, its disk, its backlog and its restart.

use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::json;

use crate::fake::Fake;
use crate::mock::*;
use crate::support::{Place, Process, column, wait_until};

/// A stream through the recorder whose first token has arrived: the client, and the server's end.
fn open_stream(recorder: &Process, upstream: &Upstream) -> (Peer, Peer) {
    let mut client = recorder.connect();
    client.send(chat("", CHAT));
    let (mut server, _) = upstream.next_request();
    server.send(STREAM_HEAD).send_chunk(TOKEN);
    client.head().unwrap();
    client.chunk().unwrap();
    (client, server)
}

/// Starts a recorder on a socket that is passed to it as systemd does.
fn on_passed_socket(
    place: &Place,
    listener: &TcpListener,
    upstream: &str,
    log: impl Into<Stdio>,
) -> std::process::Child {
    let line = format!(
        "record --listen {} --upstream {upstream} --out trace --threads 1",
        listener.local_addr().unwrap()
    );
    let mut command = place.command(
        "exec 3<&0 </dev/null; export LISTEN_FDS=1 LISTEN_PID=$$;",
        &line,
    );
    command
        .stdin(std::os::fd::OwnedFd::from(listener.try_clone().unwrap()))
        .stderr(log)
        .spawn()
        .unwrap()
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_traffic_on_a_socket_from_systemd() {
    let (place, (gone, _port), listener) = (
        Place::new(),
        refusing(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (_unread, mut full) = std::os::unix::net::UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while full.write(b"x").is_ok() {}
    full.set_nonblocking(false).unwrap();
    let mut recorder = on_passed_socket(&place, &listener, &gone, std::os::fd::OwnedFd::from(full));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let statuses = [(); 2].map(|()| {
        Peer::connect(&url)
            .send(chat("", CHAT))
            .message()
            .map(|reply| reply.status())
    });
    recorder.kill().and_then(|()| recorder.wait()).unwrap();
    assert_eq!(statuses, [Some(502); 2]);
}

#[test]
fn signals_that_ask_others_to_reload_cut_nothing() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let (mut client, mut server) = open_stream(&recorder, &upstream);
    ["HUP", "USR1", "USR2"]
        .into_iter()
        .for_each(|name| recorder.signal(name));
    assert_eq!(recorder.ask_admin("GET /readyz").0, 200);
    server.send_chunk(DONE).send_chunk("");
    assert_eq!(client.chunk().unwrap(), DONE.as_bytes());
    recorder.stop();
    assert_eq!(column(&place.rows("trace"), "outcome"), json!(["ok"]));
}

#[test]
fn a_limit_on_file_size_costs_rows_and_no_traffic() {
    let place = Place::new();
    let line = format!(
        "record --listen 0 --admin 0 --upstream {} --out trace",
        Upstream::streaming()
    );
    let recorder = place.spawn("ulimit -f 0;", &line).listening();
    for sent in 1..=2 {
        assert!(recorder.connect().exchange(chat("", CHAT)).whole);
        recorder.wait_for_metric(&format!("rows_dropped_total{{reason=\"disk\"}} {sent}"));
    }
}

#[test]
fn a_service_forwards_without_its_folder_and_records_once_it_has_one() {
    let place = Place::new();
    place.write("trace", "a file is in the way");
    let recorder = place.recorder(&Upstream::streaming(), "--fail-open");
    assert!(recorder.connect().exchange(chat("", CHAT)).whole);
    recorder.wait_for_metric("rows_dropped_total{reason=\"disk\"} 1");
    std::fs::remove_file(place.path("trace")).unwrap();
    recorder.connect().exchange(chat("", CHAT));
    recorder.wait_for_metric("rows_written_total 1");
}

#[test]
fn bodies_that_are_slow_to_inspect_hold_up_neither_small_rows_nor_the_exit() {
    const LARGE: usize = 200;
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "--drain-timeout 0");
    let body =
        json!({"messages": [{"role": "user", "content": "word ".repeat(9 << 20)}]}).to_string();
    let packed = zstd::encode_all(body.as_bytes(), 1).unwrap();
    let mut client = recorder.connect();
    (0..LARGE).for_each(|_| {
        _ = client.exchange(chat(
            "content-encoding: zstd\r\nx-tailgate-class: large\r\n",
            &packed,
        ))
    });
    (0..20).for_each(|_| _ = client.exchange(chat("x-tailgate-class: small\r\n", CHAT)));
    recorder.wait_for_metric("outcomes_total{class=\"small\",outcome=\"ok\"} 20");
    let log = recorder.stop();
    let large = place
        .rows("trace")
        .iter()
        .filter(|row| row["class"] == "large")
        .count();
    assert!(
        log.contains(&format!("dropped: {} shutdown", LARGE - large)),
        "{log}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_successor_takes_both_ports_while_the_recorder_drains() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let old = place.recorder(&upstream.url, "--reuse-port");
    let (mut client, mut server) = open_stream(&old, &upstream);
    let [listen, admin] =
        [&old.url, &old.admin].map(|url| url.trim_start_matches("http://").to_string());
    let line = format!(
        "record --listen {listen} --admin {admin} --reuse-port --upstream {} --out trace",
        Upstream::streaming()
    );
    let new = place.spawn("", &line).listening();
    old.signal("TERM");
    // Until then the kernel gives some connections to the old one, which has no server that
    // answers.
    let port = format!(
        "0100007F:{:04X} 00000000:0000 0A",
        listen.rsplit(':').next().unwrap().parse::<u16>().unwrap()
    );
    wait_until("the old socket closes", || {
        std::fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .matches(&port)
            .count()
            == 1
    });
    for _ in 0..20 {
        assert!(new.connect().exchange(chat("", CHAT)).whole);
    }
    server.send_chunk(DONE).send_chunk("");
    assert_eq!(client.chunk().unwrap(), DONE.as_bytes());
    assert_eq!(old.finish().0, Some(0));
}

#[test]
fn a_client_that_connected_just_before_a_drain_is_still_served() {
    let place = Place::new();
    let mut recorder = place.recorder(&Upstream::streaming(), "");
    let mut client = recorder.connect();
    recorder.signal("TERM");
    recorder.wait_for("draining");
    assert!(client.exchange(chat("", CHAT)).whole);
}

#[test]
fn a_silent_reply_and_a_silent_websocket_time_out_and_are_counted() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "--upstream-idle-timeout 300ms");
    let (mut client, _server) = open_stream(&recorder, &upstream);
    assert!(client.chunk().is_none());

    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let mut client = recorder.connect();
    client.send(format!(
        "GET /v1/responses HTTP/1.1\r\nhost: x\r\n{upgrade}"
    ));
    let (mut server, _) = upstream.next_request();
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}"));
    assert!(client.head().unwrap().status() == 101 && client.is_closed());
    assert!(recorder.stop().contains("dropped: 1 websocket"));
    let row = &place.rows("trace")[0];
    assert!(
        row["outcome"] == "timeout" && row["max_gap_us"].as_i64() >= Some(300_000),
        "{row}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn both_sides_of_a_quiet_request_have_tcp_keepalive() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let (client, server) = open_stream(&recorder, &upstream);
    for peer in [&client, &server] {
        let ends = [peer.0.get_ref().peer_addr(), peer.0.get_ref().local_addr()];
        let [own, other] = ends.map(|end| format!("0100007F:{:04X}", end.unwrap().port()));
        // The sixth field names the timer that runs, and 02 is that of keepalive.
        wait_until("the keepalive timer runs", || {
            let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
            let mut sockets = table
                .lines()
                .map(|line| line.split_whitespace().collect::<Vec<_>>());
            sockets.any(|fields| fields[1..3] == [&own, &other] && fields[5].starts_with("02:"))
        });
    }
}

#[test]
fn a_burst_of_cancellations_harms_no_other_http2_stream() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&upstream.url, "");
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [
            &(payload.len() as u32).to_be_bytes()[1..],
            &[kind, flags],
            &stream.to_be_bytes(),
            payload,
        ]
        .concat()
    };
    // GET http://x/ from HPACK's static table, and the code of a cancellation.
    let (get, cancel) = (
        |stream| frame(1, 5, stream, b"\x82\x86\x84\x01\x01x"),
        |stream| frame(3, 0, stream, &[0, 0, 0, 8]),
    );
    let mut client = recorder.connect();
    client
        .send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .send(frame(4, 0, 0, b""))
        .send(get(1));
    let (mut server, _) = upstream.next_request();
    let burst: Vec<u8> = (1..=100)
        .flat_map(|place| [get(2 * place + 1), cancel(2 * place + 1)].concat())
        .collect();
    client.send(burst).send(frame(6, 0, 0, &[0; 8]));
    let mut next_of_kind = |wanted: u8| loop {
        let head = client.bytes(9).expect("the connection stays open");
        let payload = client
            .bytes(usize::from(head[1]) << 8 | usize::from(head[2]))
            .unwrap();
        if head[3] == wanted {
            return payload;
        }
    };
    next_of_kind(6);
    server.send(reply(200, "healthy"));
    assert_eq!(next_of_kind(0), b"healthy");
}

#[test]
fn a_prompt_that_the_reply_repeats_is_no_output() {
    let place = Place::new();
    let triton = Fake::start(|call| {
        let text = format!(
            "{}{}",
            call.body["text_input"].as_str().unwrap(),
            " word".repeat(20)
        );
        call.answer(200, json!({"text_output": text}));
    });
    let recorder = place.recorder(&triton.url, "");
    recorder.connect().exchange(post(
        "/v2/models/m/generate",
        "",
        json!({"text_input": "text ".repeat(400)}).to_string(),
    ));
    recorder.stop();
    assert_eq!(place.rows("trace")[0]["output_tokens"], 20);
}

#[test]
fn the_upstreams_query_goes_with_every_request_and_into_no_log() {
    let (place, upstream) = (Place::new(), Upstream::new());
    let recorder = place.recorder(&format!("'{}/base?key=hush'", upstream.url), "");
    let mut client = recorder.connect();
    client.send(post("/chat/completions?a=b", "", CHAT));
    assert_eq!(
        upstream.next_request().1.first_line,
        "POST /base/chat/completions?a=b&key=hush HTTP/1.1"
    );
    assert!(!recorder.stop().contains("hush"));
}
