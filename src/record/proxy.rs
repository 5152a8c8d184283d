//! Forwards one request and its reply. Nothing here waits for the recording, or fails when it does.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Body;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use tokio::sync::mpsc;

use super::bodies::{Download, Upload};
use super::metrics::DropReason;
use super::shared::Shared;
use super::tap::Tap;
use super::{headers, tunnel};
use crate::error::{Error, Result};
use crate::net::server::{self, ClientBody, OpenRequest, ServeOptions, Takeover};
use crate::net::signal::Flag;
use crate::net::{self, BaseUrl, Client, ClientOptions, Failure};
use crate::trace::{Api, Outcome};
use crate::wire;

type Reply = Response<Either<Download, Full<Bytes>>>;

struct Proxy {
    shared: Arc<Shared>,
    upstream: Client<Upload>,
    /// Each tunnel holds a clone, so that a drain can wait for them.
    tunnels: mpsc::WeakSender<()>,
}

/// Starts a forwarding thread. Each has its own runtime and upstream connections, so a stream is
/// read and written on one thread and never wakes another.
pub fn start_worker(
    listener: std::net::TcpListener,
    serving: ServeOptions,
    upstream: ClientOptions,
    shared: Arc<Shared>,
    cut: Flag,
) -> io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = {
        let _context = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let work = async move {
        let (tunnels, mut all_closed) = mpsc::channel(1);
        let proxy = Arc::new(Proxy {
            shared,
            upstream: Client::new(&upstream),
            tunnels: tunnels.downgrade(),
        });
        let drained = async {
            server::serve(listener, serving, move |request, open| {
                proxy.clone().forward(request, open)
            })
            .await;
            drop(tunnels);
            all_closed.recv().await;
        };
        tokio::select! {
            () = drained => {}
            () = cut.wait() => {}
        }
    };
    thread::Builder::new()
        .name("forward".into())
        .spawn(move || {
            runtime.block_on(work);
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
        })
}

/// A recorder that is its own upstream would forward each request to itself until files run out.
pub fn refuse_loop(listen: SocketAddr, upstream: &BaseUrl) -> Result<()> {
    let host = if upstream.host() == "localhost" {
        Ok(IpAddr::from([127, 0, 0, 1]))
    } else {
        upstream.host().parse()
    };
    let is_us = |ip: IpAddr| {
        ip == listen.ip() || ip.is_unspecified() || listen.ip().is_unspecified() && ip.is_loopback()
    };
    if upstream.port() == listen.port() && host.is_ok_and(is_us) {
        return Err(Error::input(format!(
            "--upstream {upstream} is the recorder's own address. Give the server's, or another \
             --listen"
        )));
    }
    Ok(())
}

fn error_reply(status: StatusCode, kind: &str, message: &str) -> Reply {
    server::whole_response(status, "application/json", wire::error_body(kind, message))
        .map(Either::Right)
}

/// The path to ask the upstream for. A host in the client's URI is ignored. `None` if the path
/// could climb out of the upstream's prefix.
fn upstream_uri(upstream: &BaseUrl, uri: &Uri) -> Option<Uri> {
    let target = uri.path_and_query()?;
    if upstream.is_bare() || target.path() == "*" {
        return Some(target.clone().into());
    }
    let decoded = target
        .path()
        .to_ascii_lowercase()
        .replace("%2e", ".")
        .replace("%2f", "/")
        .replace("%5c", "/");
    let climbs = decoded
        .split(['/', '\\', ';'])
        .any(|segment| segment == "..");
    upstream
        .request_target(target.as_str())
        .parse()
        .ok()
        .filter(|_| !climbs)
}

impl Proxy {
    async fn forward(self: Arc<Self>, request: Request<ClientBody>, open: OpenRequest) -> Reply {
        let shared = &self.shared;
        let settings = self.shared.forwarding;
        let in_flight = shared.metrics.begin_request();
        if request.method() == Method::CONNECT {
            return error_reply(
                StatusCode::METHOD_NOT_ALLOWED,
                "invalid_request_error",
                "tailgate does not tunnel to other hosts",
            );
        }
        let Some(uri) = upstream_uri(self.upstream.url(), request.uri()) else {
            return error_reply(
                StatusCode::BAD_REQUEST,
                "invalid_request_error",
                "the path is not valid behind this proxy",
            );
        };
        let upgrade =
            headers::upgrade(request.headers()).filter(|_| request.version() == Version::HTTP_11);
        let tunnels_inference = upgrade.is_some() && wire::may_carry_inference(uri.path());
        let (mut head, body) = request.into_parts();
        let tapped = Tap::begin(shared, &head, uri.path(), body.size_hint().exact());
        let (mut tap, capture) = tapped.unzip();
        let mut upload = Upload::new(body, capture, open.client_wait());

        headers::prepare_request(&mut head.headers, head.version == Version::HTTP_2);
        if !settings.preserve_host {
            head.headers.remove(header::HOST);
        } else if let Some(host) = head
            .uri
            .authority()
            .and_then(|authority| HeaderValue::from_str(authority.as_str()).ok())
        {
            head.headers.insert(header::HOST, host);
        }
        if let Some(protocol) = &upgrade {
            headers::set_upgrade(&mut head.headers, protocol.clone());
        }
        head.uri = uri;
        let may_inject = settings.inject_usage
            && tap
                .as_ref()
                .is_some_and(|tap| matches!(tap.api(), Api::Chat | Api::Completions))
            && !head.headers.contains_key(header::CONTENT_ENCODING);
        let injected = may_inject && upload.inject_usage(shared).await;
        if injected {
            head.headers
                .insert(header::CONTENT_LENGTH, upload.size_hint().lower().into());
            // The added event could not be taken out of a compressed stream.
            head.headers.remove(header::ACCEPT_ENCODING);
        }

        let sent = tokio::time::timeout(
            settings.upstream_timeout,
            self.upstream.send(Request::from_parts(head, upload)),
        )
        .await;
        let (mut head, body) = match sent {
            Ok(Ok(response)) => response.into_parts(),
            Ok(Err(failure)) => return self.failed(Some(failure), tap),
            Err(_) => return self.failed(None, tap),
        };
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let (Some(_), Some(protocol), Some((upstream, already_read))) =
                (upgrade, headers::upgrade(&head.headers), body.into_tunnel())
            else {
                let cause = io::Error::other("it switched protocols unasked");
                return self.failed(
                    Some(Failure::Broken {
                        cause,
                        reused: false,
                    }),
                    tap,
                );
            };
            shared
                .metrics
                .dropped(DropReason::Websocket, tunnels_inference.into());
            let (taker, client) = mpsc::channel(1);
            head.extensions.insert(Takeover(taker));
            let counted_as_open = (in_flight, self.tunnels.upgrade());
            tokio::spawn(async move {
                tunnel::run(client, upstream, already_read, settings.idle_timeout).await;
                drop(counted_as_open);
            });
            headers::remove_hop_by_hop(&mut head.headers);
            headers::set_upgrade(&mut head.headers, protocol);
            return Response::from_parts(head, Either::Right(Full::default()));
        }

        let ends_by_closing = head.version < Version::HTTP_2
            && body.size_hint().exact().is_none()
            && !head.headers.contains_key(header::TRANSFER_ENCODING);
        headers::remove_hop_by_hop(&mut head.headers);
        head.version = Version::HTTP_11;
        if let Some(tap) = &mut tap {
            tap.reply_began(&head);
        }
        // Some proxies label a stream as JSON.
        let is_stream = net::header(&head.headers, header::CONTENT_TYPE)
            .starts_with("text/event-stream")
            || head.status.is_success() && body.size_hint().exact().is_none();
        let hide_usage =
            injected && is_stream && !head.headers.contains_key(header::CONTENT_ENCODING);
        if hide_usage {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        let mut download = Download::new(body, tap, open, in_flight, settings.idle_timeout);
        download.ends_by_closing = ends_by_closing;
        download.usage_filter = hide_usage.then(Box::default);
        Response::from_parts(head, Either::Left(download))
    }

    /// Answers for an upstream that did not. `None` is our own time limit.
    fn failed(&self, failure: Option<Failure>, tap: Option<Tap>) -> Reply {
        let (status, outcome, kind, message) = match &failure {
            Some(Failure::Upload) => {
                return error_reply(
                    StatusCode::BAD_REQUEST,
                    "invalid_request_error",
                    "the request's body broke off",
                );
            }
            Some(failure) if !failure.is_timeout() => (
                StatusCode::BAD_GATEWAY,
                Outcome::ConnectError,
                "upstream_error",
                "the upstream server could not be reached, or closed the connection",
            ),
            _ => (
                StatusCode::GATEWAY_TIMEOUT,
                Outcome::Timeout,
                "upstream_timeout",
                "the upstream server did not answer in time",
            ),
        };
        if self.shared.metrics.upstream_failed() {
            let cause = failure.map_or("no reply within --upstream-timeout".into(), |failure| {
                failure.to_string()
            });
            tracing::warn!(upstream = %self.upstream.url(), cause, "the upstream failed a request");
        }
        if let Some(tap) = tap {
            tap.failed(outcome, status);
        }
        error_reply(status, kind, message)
    }
}
