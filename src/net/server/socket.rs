//! A client's socket, which can be watched for the client's leaving while hyper owns it.
//!
//! hyper notices a closed connection by reading. It does not read while it holds bytes that came
//! after the current request, such as a pipelined request or a stray line break. Without this
//! watch, the upstream would go on generating for such a client after it has gone.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

pub struct ClientSocket {
    reading: OwnedReadHalf,
    writing: Arc<OwnedWriteHalf>,
}

pub struct CloseWatch(Arc<OwnedWriteHalf>);

pub fn watch(stream: TcpStream) -> (ClientSocket, CloseWatch) {
    let (reading, writing) = stream.into_split();
    let writing = Arc::new(writing);
    let watch = CloseWatch(writing.clone());
    (ClientSocket { reading, writing }, watch)
}

impl CloseWatch {
    /// Ends when the client has closed its side, whether or not all that it sent has been read.
    #[cfg(target_os = "linux")]
    pub async fn client_closed(&self) {
        // The socket is not registered for urgent data, so only a close satisfies this interest.
        // Interest in reading would be satisfied by every unread byte.
        let _ = self.0.ready(tokio::io::Interest::PRIORITY).await;
    }

    /// Ends when the client has closed its side, whether or not all that it sent has been read.
    #[cfg(not(target_os = "linux"))]
    pub async fn client_closed(&self) {
        while let Ok(ready) = self.0.ready(tokio::io::Interest::READABLE).await
            && !ready.is_read_closed()
        {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }
}

impl ClientSocket {
    fn poll_write_with(
        &self,
        context: &mut Context<'_>,
        write: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let stream = self.reading.as_ref();
        loop {
            ready!(stream.poll_write_ready(context))?;
            match write(stream) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reading).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(context, |stream| stream.try_write(bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(context, |stream| stream.try_write_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream: &TcpStream = self.writing.as_ref().as_ref();
        Poll::Ready(SockRef::from(stream).shutdown(Shutdown::Write))
    }
}
