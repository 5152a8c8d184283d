//! One keep-alive connection, which holds no buffer while it streams. Requests are not pipelined.

use std::io::{self, IoSliceMut, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::net::TcpStream;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use crate::reply::Stream;
use crate::request::Request;

pub struct Connection {
    socket: TcpStream,
    /// The part of a request that has come so far, and when it began to.
    partial: Vec<u8>,
    arrival: Duration,
    unsent: Vec<u8>,
    pub stream: Option<Stream>,
}

impl Connection {
    pub fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            partial: Vec::new(),
            arrival: Duration::ZERO,
            unsent: Vec::new(),
            stream: None,
        }
    }

    /// Reads what there is, and gives a request with its time of arrival once it is whole.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<(Request, Duration)>> {
        loop {
            // A read bears the stamp of its last segment, so a request's first read is a short one.
            let room = if self.partial.is_empty() {
                16 << 10
            } else {
                buffer.len()
            };
            let Some((length, stamp)) = self.read(&mut buffer[..room])? else {
                return Ok(None);
            };
            if self.partial.is_empty() {
                self.arrival = stamp;
            }
            self.partial.extend_from_slice(&buffer[..length]);
            if let Some(request) = Request::parse(&self.partial)? {
                self.partial = Vec::new();
                return Ok(Some((request, self.arrival)));
            }
        }
    }

    /// The kernel's stamp says when the bytes came, however late this thread gets to them.
    fn read(&self, buffer: &mut [u8]) -> io::Result<Option<(usize, Duration)>> {
        let (mut slices, mut control) = (
            [IoSliceMut::new(buffer)],
            nix::cmsg_space!(nix::libc::timespec),
        );
        let received = recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut slices,
            Some(&mut control),
            MsgFlags::empty(),
        );
        let message = match received {
            Err(Errno::EAGAIN) => return Ok(None),
            Ok(message) if message.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            received => received?,
        };
        let stamp = match message.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmTimestampns(stamp)) => stamp.into(),
            _ => crate::now(),
        };
        Ok(Some((message.bytes, stamp)))
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let written = if self.unsent.is_empty() {
            write_some(&self.socket, bytes)?
        } else {
            0
        };
        self.unsent.extend_from_slice(&bytes[written..]);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let written = write_some(&self.socket, &self.unsent)?;
        self.unsent.drain(..written);
        Ok(())
    }
}

/// Writes until the socket is full, since only then does it announce that it has room again.
fn write_some(mut socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    let mut written = 0;
    while written < bytes.len() {
        match socket.write(&bytes[written..]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            length => written += length?,
        }
    }
    Ok(written)
}
