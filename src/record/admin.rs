//! The admin port: health, readiness, metrics, pause and resume. It is never the traffic port.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Method, Request, Response, StatusCode, header};
use tokio::net::TcpListener;

use super::shared::Shared;
use super::upload;
use crate::net::server::{self, ServeOptions, whole_response};
use crate::net::signal::Flag;

/// Serves until `close` is set.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>, close: Flag) {
    let options = ServeOptions {
        client_timeout: Some(shared.forwarding.client_timeout),
        tls: None,
        drain: close,
    };
    server::serve(listener, options, move |request, _| {
        std::future::ready(answer(&shared, &request))
    })
    .await;
}

fn answer<B>(shared: &Shared, request: &Request<B>) -> Response<Full<Bytes>> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/healthz" | "/health") => (StatusCode::OK, "ok\n"),
        // A failing disk or upstream does not make the recorder unready: traffic must keep coming.
        (&Method::GET | &Method::HEAD, "/readyz" | "/ready") if shared.drain.is_set() => {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        }
        (&Method::GET | &Method::HEAD, "/readyz" | "/ready") => (StatusCode::OK, "ready\n"),
        (&Method::GET, "/metrics") => {
            // Counted here, since the uploader may be stuck in a request just when it matters.
            let waiting = shared
                .spool
                .as_deref()
                .map_or(0, |spool| upload::waiting_in(spool).len());
            shared.metrics.files_awaiting_upload.set(waiting as i64);
            return whole_response(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                shared.metrics.text(),
            );
        }
        // A web page open on the same machine could otherwise post here.
        (&Method::POST, _) if request.headers().contains_key(header::ORIGIN) => {
            (StatusCode::FORBIDDEN, "not from a browser\n")
        }
        (&Method::POST, path @ ("/pause" | "/resume")) => {
            let paused = path == "/pause";
            shared.paused.store(paused, Relaxed);
            shared.metrics.paused.set(paused.into());
            tracing::info!(paused, "recording was switched");
            (
                StatusCode::OK,
                if paused { "paused\n" } else { "recording\n" },
            )
        }
        (_, "/pause" | "/resume") => (StatusCode::METHOD_NOT_ALLOWED, "use POST\n"),
        _ => (
            StatusCode::NOT_FOUND,
            "GET /healthz, /readyz or /metrics; POST /pause or /resume\n",
        ),
    };
    whole_response(status, "text/plain; charset=utf-8", text)
}
