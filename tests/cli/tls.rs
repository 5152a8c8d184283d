use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;

use crate::fake::Fake;
use crate::support::{Place, column};

/// Writes `NAME-ca.pem`, and `NAME.pem` with `NAME.key`, which that CA issued for localhost.
fn issue(place: &Place, name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    let (issuer, key) = (
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let certificate = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])
        .unwrap()
        .signed_by(&key, &issuer)
        .unwrap();
    place.write(&format!("{name}-ca.pem"), issuer.pem());
    place.write(&format!("{name}.key"), key.serialize_pem());
    place.write(&format!("{name}.pem"), certificate.pem());
}

#[test]
fn both_http_versions_work_over_mutual_tls_on_both_sides() {
    let place = Place::new();
    ["server", "client"]
        .iter()
        .for_each(|name| issue(&place, name));
    // More at once than one HTTP/2 connection may carry.
    place.write(
        "in.csv",
        format!("time_s,isl,osl\n{}", "0,40,3\n".repeat(300)),
    );
    let sim = place.sim("--slots 300");
    let serve = "--tls-cert server.pem --tls-key server.key --tls-client-ca client-ca.pem";
    let inner = place.recorder(&sim.url, &format!("{serve} --sample 0 --upstream-http2"));
    for (upstream_version, client_version) in [("--upstream-http2", ""), ("", "--http2")] {
        let trust = format!(
            "--upstream-ca server-ca.pem --upstream-cert client.pem --upstream-key client.key \
             {upstream_version}"
        );
        let outer = place.recorder(
            &inner.url.replace("127.0.0.1", "localhost"),
            &format!("{serve} {trust}"),
        );
        let report = place.replay(
            "in.csv",
            &outer.url,
            &format!(
                "--ca-cert server-ca.pem --client-cert client.pem --client-key client.key \
                 {client_version}"
            ),
        );
        assert_eq!(
            (
                &report["runs"][0]["total"]["ok"],
                &report["runs"][0]["audit"]["output_tokens"]["exact"]
            ),
            (&json!(300), &json!(300))
        );
        assert_eq!(
            place
                .run(&format!(
                    "replay in.csv --target {} --out x --ca-cert server-ca.pem",
                    outer.url
                ))
                .code,
            3
        );
        outer.stop();
    }
    assert_eq!(
        column(&place.rows("trace"), "class")
            .as_array()
            .unwrap()
            .iter()
            .filter(|class| **class == "chat-short")
            .count(),
        600
    );
}

#[test]
fn an_unknown_ca_is_refused_and_a_renewed_certificate_is_served_without_a_restart() {
    let place = Place::new();
    ["old", "new"].iter().for_each(|name| issue(&place, name));
    place.write("in.csv", "time_s,isl,osl\n0,40,3\n");
    let sim = place.sim("--speed 100");
    let mut recorder = place.recorder(&sim.url, "--tls-cert old.pem --tls-key old.key");
    let refused = place.run(&format!(
        "replay in.csv --target {} --out x --ca-cert new-ca.pem",
        recorder.url
    ));
    assert!(
        refused.code == 3 && refused.err.contains("--ca-cert"),
        "{refused:?}"
    );
    place.write("old.key", place.read("new.key"));
    recorder.wait_for("still serving the old certificate");
    place.replay("in.csv", &recorder.url, "--ca-cert old-ca.pem");
    place.write("old.pem", place.read("new.pem"));
    recorder.wait_for("renewed certificate");
    // The system's roots are whatever this variable names.
    let by_system_roots = place.run_with(
        "export SSL_CERT_FILE=new-ca.pem;",
        &format!("replay in.csv --target {} --out y", recorder.url),
    );
    assert!(
        by_system_roots.out.contains("1 of 1 exact"),
        "{by_system_roots:?}"
    );
}

/// Passes each connection on to `url` after a pause, as a distant server's handshake would take.
fn far_away(url: &str) -> String {
    use std::net::{Shutdown, TcpListener, TcpStream};
    let (listener, address) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        url.rsplit('/').next().unwrap().to_string(),
    );
    let own = format!("https://{}", listener.local_addr().unwrap());
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        drop(std::io::copy(&mut from, &mut to).map(|_| to.shutdown(Shutdown::Write)))
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let address = address.clone();
            std::thread::spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(50));
                let server = TcpStream::connect(address).unwrap();
                std::thread::scope(|scope| {
                    scope.spawn(|| pass(&client, &server));
                    pass(&server, &client);
                });
            });
        }
    });
    own
}

#[test]
fn slow_handshakes_do_not_keep_a_run_from_starting() {
    let place = Place::new();
    issue(&place, "server");
    let server = place.recorder(
        &Fake::plain().url,
        "--tls-cert server.pem --tls-key server.key",
    );
    let line = format!(
        "replay --target {} --ca-cert server-ca.pem --concurrency 128 --requests 128",
        far_away(&server.url)
    );
    assert!(
        place
            .spawn("", &line)
            .finish()
            .1
            .contains("128/128 sent, 0 errors")
    );
}

#[test]
fn a_store_with_a_private_ca_and_no_conditional_writes_takes_a_file() {
    let place = Place::new();
    issue(&place, "server");
    let store = Fake::start(|call| match &call.request.first_line[..4] {
        "PUT " if call.request.header("if-none-match").is_some() => call.answer(400, json!({})),
        "PUT " => call.send("HTTP/1.1 200 OK\r\netag: \"1\"\r\ncontent-length: 0\r\n\r\n"),
        _ => call.send("HTTP/1.1 404 X\r\ncontent-length: 0\r\n\r\n"),
    });
    let front = place.recorder(&store.url, "--tls-cert server.pem --tls-key server.key");
    let access = format!(
        "export AWS_ENDPOINT_URL={} AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b",
        front.url
    );
    let write = |more: &str| {
        place.run_with(
            &format!("{access} {more};"),
            "synth --requests 1 --rate 1 --out s3://bucket/t.parquet",
        )
    };
    write("AWS_CA_BUNDLE=server-ca.pem").assert(0, &["wrote 1 request"]);
    write("AWS_CA_BUNDLE=server-ca.pem AWS_CONDITIONAL_PUT=disabled")
        .assert(0, &["wrote 1 request"]);
    issue(&place, "other");
    write("AWS_CA_BUNDLE=other-ca.pem").assert(2, &["certificate is not trusted"]);
}
