//! Forwards one request and its reply. Nothing here waits for the recording, or fails when it does.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use tokio::sync::mpsc;

use super::metrics::{DropReason, InFlight};
use super::reply_body::Download;
use super::request_body::Upload;
use super::shared::Shared;
use super::tap::Tap;
use super::{headers, tunnel};
use crate::error::{Error, Result};
use crate::net::server::{self, OpenRequest, ServeOptions};
use crate::net::signal::Flag;
use crate::net::{self, BaseUrl, Client, ClientOptions, Failure, ReplyBody};
use crate::trace::{Api, Outcome};
use crate::wire;

type Reply = Response<Either<Download, Full<Bytes>>>;

const INVALID_REQUEST: &str = "invalid_request_error";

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
pub fn refuse_loop(listen: SocketAddr, flag: &str, upstream: &BaseUrl) -> Result<()> {
    let host = if upstream.host() == "localhost" {
        Ok(IpAddr::from([127, 0, 0, 1]))
    } else {
        upstream.host().parse()
    };
    let is_us = |ip: IpAddr| {
        let listens_everywhere = listen.ip().is_unspecified();
        ip == listen.ip() || ip.is_unspecified() || (listens_everywhere && ip.is_loopback())
    };
    if upstream.port() == listen.port() && host.is_ok_and(is_us) {
        return Err(Error::input(format!(
            "{flag} {upstream} is the recorder's own address. Give the server's, or another \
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
    if climbs {
        return None;
    }
    upstream.request_target(target.as_str()).parse().ok()
}

/// Makes a request ask for usage, and says whether it was changed.
async fn inject_usage(request: &mut Request<Upload>, shared: &Shared) -> bool {
    let is_compressed = request.headers().contains_key(header::CONTENT_ENCODING);
    if is_compressed || !request.body_mut().inject_usage(shared).await {
        return false;
    }
    let length = request.body().size_hint().lower();
    let headers = request.headers_mut();
    headers.insert(header::CONTENT_LENGTH, length.into());
    // The added event could not be taken out of a compressed stream.
    headers.remove(header::ACCEPT_ENCODING);
    true
}

/// What is kept of a request while it waits for the upstream's reply.
struct Pending {
    tap: Option<Tap>,
    open: OpenRequest,
    in_flight: InFlight,
    /// Set if the client asked to switch protocols.
    upgrade: Option<Upgrade>,
    /// The upstream was asked for usage that the client did not ask for.
    is_usage_injected: bool,
}

struct Refusal {
    status: StatusCode,
    message: &'static str,
}

struct Upgrade {
    client: OnUpgrade,
    may_carry_inference: bool,
}

/// A request that is ready to go to the upstream.
struct Accepted {
    request: Request<Upload>,
    pending: Pending,
}

impl Proxy {
    /// The request is counted and tapped before the future is first polled. hyper drops the future
    /// unpolled if the client has already left, and that request must still get its row.
    fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
        open: OpenRequest,
    ) -> impl Future<Output = Reply> {
        let accepted = self.accept(request, open);
        async move {
            match accepted {
                Ok(accepted) => self.ask_upstream(accepted).await,
                Err(Refusal { status, message }) => error_reply(status, INVALID_REQUEST, message),
            }
        }
    }

    fn accept(
        &self,
        mut request: Request<Incoming>,
        open: OpenRequest,
    ) -> Result<Box<Accepted>, Refusal> {
        let shared = &self.shared;
        let in_flight = shared.metrics.begin_request();
        if request.method() == Method::CONNECT {
            return Err(Refusal {
                status: StatusCode::METHOD_NOT_ALLOWED,
                message: "tailgate does not tunnel to other hosts",
            });
        }
        let Some(uri) = upstream_uri(self.upstream.url(), request.uri()) else {
            return Err(Refusal {
                status: StatusCode::BAD_REQUEST,
                message: "the path is not valid behind this proxy",
            });
        };
        let protocol = if request.version() == Version::HTTP_11 {
            headers::upgrade(request.headers())
        } else {
            None
        };
        let upgrade = protocol.is_some().then(|| Upgrade {
            client: hyper::upgrade::on(&mut request),
            may_carry_inference: wire::may_carry_inference(uri.path()),
        });
        let (mut head, body) = request.into_parts();
        let (tap, capture) =
            Tap::begin(shared, &head, uri.path(), body.size_hint().exact()).unzip();
        let upload = Upload::new(body, capture, open.client_wait());
        self.readdress(&mut head, uri, protocol);
        Ok(Box::new(Accepted {
            request: Request::from_parts(head, upload),
            pending: Pending {
                tap,
                open,
                in_flight,
                upgrade,
                is_usage_injected: false,
            },
        }))
    }

    async fn ask_upstream(&self, accepted: Box<Accepted>) -> Reply {
        let shared = &self.shared;
        let Accepted {
            mut request,
            mut pending,
        } = *{ accepted };
        let api = pending.tap.as_ref().map(Tap::api);
        if shared.forwarding.inject_usage && matches!(api, Some(Api::Chat | Api::Completions)) {
            pending.is_usage_injected = Box::pin(inject_usage(&mut request, shared)).await;
        }
        let sending = self.upstream.send(request);
        match tokio::time::timeout(shared.forwarding.upstream_timeout, sending).await {
            Ok(Ok(reply)) if reply.status() == StatusCode::SWITCHING_PROTOCOLS => {
                self.open_tunnel(reply, pending)
            }
            Ok(Ok(reply)) => self.pass_reply(reply, pending),
            Ok(Err(failure)) => self.failed(&failure, pending.tap),
            Err(_) => self.timed_out("no reply within --upstream-timeout", pending.tap),
        }
    }

    /// Turns the head of the client's request into the head that the upstream gets.
    fn readdress(&self, head: &mut request::Parts, uri: Uri, upgrade_to: Option<HeaderValue>) {
        headers::prepare_request(&mut head.headers, head.version == Version::HTTP_2);
        if !self.shared.forwarding.preserve_host {
            head.headers.remove(header::HOST);
        } else if let Some(authority) = head.uri.authority()
            && let Ok(host) = HeaderValue::from_str(authority.as_str())
        {
            head.headers.insert(header::HOST, host);
        }
        if let Some(protocol) = upgrade_to {
            headers::set_upgrade(&mut head.headers, protocol);
        }
        head.uri = uri;
    }

    fn pass_reply(&self, reply: Response<ReplyBody>, mut pending: Pending) -> Reply {
        let (mut head, body) = reply.into_parts();
        let has_length = body.size_hint().exact().is_some();
        let ends_by_closing = head.version < Version::HTTP_2
            && !has_length
            && !head.headers.contains_key(header::TRANSFER_ENCODING);
        headers::remove_hop_by_hop(&mut head.headers);
        headers::merge_repeated_length(&mut head.headers);
        head.version = Version::HTTP_11;
        if let Some(tap) = &mut pending.tap {
            tap.reply_began(&head);
        }
        // Some proxies label a stream as JSON, so a success of unknown length counts as one too.
        let content_type = net::header(&head.headers, header::CONTENT_TYPE);
        let is_stream = content_type.starts_with("text/event-stream")
            || (head.status.is_success() && !has_length);
        let hides_usage = pending.is_usage_injected
            && is_stream
            && !head.headers.contains_key(header::CONTENT_ENCODING);
        if hides_usage || head.status == StatusCode::NO_CONTENT {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        let idle_timeout = self.shared.forwarding.idle_timeout;
        let mut download = Download::new(
            body,
            pending.tap,
            pending.open,
            pending.in_flight,
            idle_timeout,
        );
        download.ends_by_closing = ends_by_closing;
        download.usage_filter = hides_usage.then(Box::default);
        Response::from_parts(head, Either::Left(download))
    }

    fn open_tunnel(&self, reply: Response<ReplyBody>, pending: Pending) -> Reply {
        let (mut head, body) = reply.into_parts();
        let protocol = headers::upgrade(&head.headers);
        let (Some(upgrade), Some(protocol), Some((upstream, already_read))) =
            (pending.upgrade, protocol, body.into_tunnel())
        else {
            return self.unreachable("it switched protocols unasked", pending.tap);
        };
        if upgrade.may_carry_inference {
            self.shared.metrics.dropped(DropReason::Websocket, 1);
        }
        let idle_timeout = self.shared.forwarding.idle_timeout;
        let counted_as_open = (pending.in_flight, self.tunnels.upgrade());
        tokio::spawn(async move {
            tunnel::run(upgrade.client, upstream, already_read, idle_timeout).await;
            drop(counted_as_open);
        });
        headers::remove_hop_by_hop(&mut head.headers);
        headers::set_upgrade(&mut head.headers, protocol);
        Response::from_parts(head, Either::Right(Full::default()))
    }

    /// Answers a request that got no reply from the upstream.
    fn failed(&self, failure: &Failure, tap: Option<Tap>) -> Reply {
        if matches!(failure, Failure::Upload) {
            let message = "the request's body broke off";
            error_reply(StatusCode::BAD_REQUEST, INVALID_REQUEST, message)
        } else if failure.is_our_limit() {
            self.out_of_sockets(failure, tap)
        } else if failure.is_timeout() {
            self.timed_out(failure, tap)
        } else {
            self.unreachable(failure, tap)
        }
    }

    /// The upstream is not to blame, so the request gets no row that says it failed there.
    fn out_of_sockets(&self, cause: &Failure, tap: Option<Tap>) -> Reply {
        if self.shared.metrics.is_time_to_log_failure() {
            let advice = "the recorder ran out of files or ports; raise `ulimit -n`";
            tracing::warn!(%cause, "{advice}");
        }
        if let Some(tap) = tap {
            tap.abandon(DropReason::NoSocket);
        }
        let message = "the proxy has run out of files or ports";
        error_reply(StatusCode::SERVICE_UNAVAILABLE, "proxy_error", message)
    }

    fn timed_out(&self, cause: impl Display, tap: Option<Tap>) -> Reply {
        let status = StatusCode::GATEWAY_TIMEOUT;
        self.blame_upstream(cause, tap, Outcome::Timeout, status);
        let message = "the upstream server did not answer in time";
        error_reply(status, "upstream_timeout", message)
    }

    fn unreachable(&self, cause: impl Display, tap: Option<Tap>) -> Reply {
        let status = StatusCode::BAD_GATEWAY;
        self.blame_upstream(cause, tap, Outcome::ConnectError, status);
        let message = "the upstream server could not be reached, or closed the connection";
        error_reply(status, "upstream_error", message)
    }

    fn blame_upstream(
        &self,
        cause: impl Display,
        tap: Option<Tap>,
        outcome: Outcome,
        status: StatusCode,
    ) {
        let metrics = &self.shared.metrics;
        metrics.upstream_failures.inc();
        if metrics.is_time_to_log_failure() {
            let cause = cause.to_string();
            tracing::warn!(upstream = %self.upstream.url(), cause, "the upstream failed a request");
        }
        if let Some(tap) = tap {
            tap.failed(outcome, status);
        }
    }
}
