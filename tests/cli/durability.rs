use crate::mock::*;
use crate::support::{Place, Process, wait_until};

fn send(recorder: &Process, requests: usize) {
    let mut client = recorder.connect();
    assert!((0..requests).all(|_| client.exchange(chat("", CHAT)).whole));
}

fn only_parquet(place: &Place) -> bool {
    place
        .list("trace")
        .iter()
        .all(|name| name.ends_with(".parquet"))
}

#[test]
fn a_kill_loses_no_written_row_and_a_restart_leaves_only_parquet() {
    let (place, upstream) = (Place::new(), Upstream::streaming());
    let recorder = place.recorder(&upstream, "");
    send(&recorder, 20);
    recorder.wait_for_metric("rows_written_total 20");
    recorder.signal("KILL");
    recorder.finish();
    let journal = format!("trace/{}", place.list("trace")[0]);
    place.write(&journal, place.read(&journal) + "{\"id\":1,\"arri");
    // As if it had died while sealing.
    place.write(&journal.replace(".journal", ".draft"), "PAR1");
    assert_eq!(place.rows("trace").len(), 20);
    let _restarted = place.recorder(&upstream, "");
    wait_until("the journal is sealed", || only_parquet(&place));
    assert_eq!(place.rows("trace").len(), 20);
}

#[test]
fn two_recorders_share_a_folder_that_can_be_read_while_they_rotate() {
    let (place, upstream) = (Place::new(), Upstream::streaming());
    let first = place.recorder(&upstream, "");
    send(&first, 5);
    first.wait_for_metric("rows_written_total 5");
    let second = place.recorder(&upstream, "--rotate-size 1KB");
    for round in 1..=10 {
        send(&second, 10);
        second.wait_for_metric(&format!("rows_written_total {}", round * 10));
        assert_eq!(place.rows("trace").len(), 5 + round * 10);
    }
    send(&first, 5);
    drop([first.stop(), second.stop()]);
    let ids: std::collections::HashSet<_> = place
        .rows("trace")
        .iter()
        .map(|row| row["id"].as_u64())
        .collect();
    assert!(ids.len() == 110 && only_parquet(&place) && place.list("trace").len() >= 11);
    assert!(place.ok("report trace").contains("--hash-key-file"));
}

#[test]
fn time_rotates_a_file_and_no_traffic_makes_none() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "--rotate-every 50ms");
    send(&recorder, 1);
    wait_until("a file is sealed", || {
        only_parquet(&place) && place.list("trace").len() == 1
    });
    recorder.stop();
    assert_eq!(place.list("trace").len(), 1);
}

#[test]
fn a_vanished_folder_costs_counted_rows_and_recording_resumes_by_itself() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "");
    std::fs::remove_dir(place.path("trace")).unwrap();
    place.write("trace", "a file is in the folder's place");
    send(&recorder, 3);
    recorder.wait_for_metric("rows_dropped_total{reason=\"disk\"} 3");
    std::fs::remove_file(place.path("trace")).unwrap();
    send(&recorder, 2);
    recorder.wait_for_metric("rows_written_total 2");
    // Rows of a journal that is removed while it is open are not lost.
    std::fs::remove_dir_all(place.path("trace")).unwrap();
    send(&recorder, 1);
    assert!(recorder.stop().contains("3 disk"));
    assert_eq!(place.rows("trace").len(), 3);
}

#[test]
fn a_write_that_fails_half_way_leaves_whole_rows_and_counts_the_rest() {
    let place = Place::new();
    let line = format!(
        "record --listen 127.0.0.1:0 --admin 127.0.0.1:0 --upstream {} --out trace",
        Upstream::streaming()
    );
    // A limit on the size of files fails writes as a full disk does.
    let recorder = place
        .spawn("trap '' XFSZ; ulimit -f 64;", &line)
        .listening();
    send(&recorder, 600);
    let log = recorder.stop();
    let dropped: usize = log
        .rsplit_once("dropped: ")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(dropped > 0 && log.contains("traffic is not affected"));
    assert_eq!(place.rows("trace").len() + dropped, 600);
}

#[test]
fn an_object_that_was_stored_and_answered_with_an_error_is_known_as_our_own() {
    convert_to_a_store_that_fails_once(403).assert(0, &[]);
}

#[test]
fn an_object_of_the_same_size_that_fails_to_be_read_is_not_taken_for_our_own() {
    convert_to_a_store_that_fails_once(400).assert(3, &["it exists already", "is kept in"]);
}

/// The store keeps the first upload but answers it with an error. It answers a read with
/// `status_of_reads`.
fn convert_to_a_store_that_fails_once(status_of_reads: u16) -> crate::support::Ran {
    let place = Place::new();
    place.small_trace(2, "");
    let stored = std::sync::Arc::new(std::sync::Mutex::new(None::<usize>));
    let (url, _requests) = Upstream::serving(move |request, peer| {
        let mut stored = stored.lock().unwrap();
        let is_ours = request.first_line.contains("t.parquet ");
        let (status, length) = match (request.first_line.split(' ').next().unwrap(), *stored) {
            ("PUT", None) if is_ours => (500, stored.replace(request.body.len()).unwrap_or(0)),
            ("PUT", Some(_)) if is_ours => (412, 0),
            ("HEAD", Some(length)) if is_ours => (200, length),
            ("HEAD", _) => (404, 0),
            ("GET", _) if is_ours => (status_of_reads, 0),
            _ => (200, 0),
        };
        peer.send(format!(
            "HTTP/1.1 {status} X\r\netag: \"1\"\r\nlast-modified: Thu, 31 Dec 2026 09:00:00 \
             GMT\r\ncontent-length: {length}\r\n\r\n"
        ));
    });
    let variables = format!(
        "export AWS_ENDPOINT_URL={url} AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b AWS_REGION=r \
         TMPDIR=.;"
    );
    place.run_with(
        &variables,
        "convert trace.parquet --out s3://bucket/t.parquet",
    )
}
