//! Passes bytes both ways after a switch of protocols, such as to WebSocket. Nothing in them is
//! recorded.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::net::Socket;

/// Ends when either side closes, or when nothing has passed for `idle_timeout`.
pub async fn run(
    client: OnUpgrade,
    mut upstream: Box<dyn Socket>,
    already_read: Vec<u8>,
    idle_timeout: Duration,
) {
    let Ok(mut client) = client.await.map(TokioIo::new) else {
        return;
    };
    // Either side may break the tunnel, and the other then sees it closed.
    let mut copying = Box::pin(async move {
        client.write_all(&already_read).await?;
        client.flush().await?;
        tokio::io::copy_bidirectional(&mut client, &mut upstream).await
    });
    let moved = Arc::new(Notify::new());
    let on_poll = moved.clone();
    // In a task of its own it is polled only when a socket wakes it, so each poll is a sign of
    // life.
    let mut task = JoinSet::new();
    task.spawn(poll_fn(move |context| {
        on_poll.notify_one();
        copying.as_mut().poll(context)
    }));
    let idle = async {
        while tokio::time::timeout(idle_timeout, moved.notified())
            .await
            .is_ok()
        {}
    };
    tokio::select! {
        _ = task.join_next() => {}
        () = idle => {}
    }
}
