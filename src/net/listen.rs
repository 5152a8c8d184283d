//! The sockets that clients connect to: our own, shared with a successor, or handed over by
//! systemd.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

use crate::error::{Error, Result};

const BACKLOG: i32 = 16_384;

/// Reads `host:port`. A bare port means loopback, and `:port` every interface.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let full = match text {
        _ if text.parse::<u16>().is_ok() => format!("127.0.0.1:{text}"),
        _ if text.starts_with(':') => format!("0.0.0.0{text}"),
        _ => text.into(),
    };
    let found = full
        .to_socket_addrs()
        .ok()
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected an address and a port, such as 127.0.0.1:8080".into())
}

#[derive(Default)]
pub struct Listeners {
    /// Lets another process of this user listen on the same ports at the same time.
    reuse_port: bool,
    inherited: Vec<TcpListener>,
}

impl Listeners {
    /// Takes over the sockets that `LISTEN_FDS` announces.
    pub fn with_inherited(reuse_port: bool) -> Self {
        let mut passed = listenfd::ListenFd::from_env();
        let inherited = (0..passed.len())
            .filter_map(|place| passed.take_tcp_listener(place).ok()?)
            .collect();
        Self {
            reuse_port,
            inherited,
        }
    }

    /// An inherited socket with this port, or with any for port 0; else a new one.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
        let has_port = |listener: &TcpListener| {
            address.port() == 0
                || listener
                    .local_addr()
                    .is_ok_and(|bound| bound.port() == address.port())
        };
        let mut open = || {
            let listener = match self.inherited.iter().position(has_port) {
                Some(place) => self.inherited.remove(place),
                None => self.bind(address)?,
            };
            listener.set_nonblocking(true)?;
            // Each connection inherits this.
            super::keep_alive(&listener)?;
            listener.local_addr().map(|bound| (listener, bound))
        };
        open().map_err(|cause| {
            Error::input(format!(
                "cannot listen on {address}: {cause}. Choose another address or port"
            ))
        })
    }

    fn bind(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(self.reuse_port)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    }
}
