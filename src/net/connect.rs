//! Opens connections to one server, and to nothing else.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{BaseUrl, tls};

/// How long a name's addresses are reused. A failed connection ends that at once.
const DNS_REUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HttpVersion {
    #[default]
    Http1,
    Http2,
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub struct Connector {
    url: BaseUrl,
    /// For each version, in the enum's order.
    tls: Option<[TlsConnector; 2]>,
    timeout: Duration,
    resolved: tokio::sync::Mutex<Resolved>,
}

#[derive(Default)]
struct Resolved {
    addresses: Vec<SocketAddr>,
    valid_until: Option<Instant>,
}

impl Connector {
    pub fn new(url: BaseUrl, config: Option<&ClientConfig>, timeout: Duration) -> Self {
        let offering = |config: &ClientConfig, protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.into()];
            TlsConnector::from(Arc::new(config))
        };
        let tls = config.map(|config| {
            [
                offering(config, tls::ALPN_HTTP1),
                offering(config, tls::ALPN_H2),
            ]
        });
        Self {
            url,
            tls,
            timeout,
            resolved: Default::default(),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub async fn connect(&self, version: HttpVersion) -> io::Result<Box<dyn Socket>> {
        let connecting = async {
            let stream = self.connect_tcp().await?;
            stream.set_nodelay(true)?;
            super::keep_alive(&stream)?;
            let Some(connectors) = &self.tls else {
                return Ok(Box::new(stream) as Box<dyn Socket>);
            };
            let name =
                ServerName::try_from(self.url.host().to_owned()).map_err(io::Error::other)?;
            Ok(Box::new(Box::pin(connectors[version as usize].connect(name, stream)).await?) as _)
        };
        let connected = tokio::time::timeout(self.timeout, connecting)
            .await
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        if let (Err(_), Ok(mut resolved)) = (&connected, self.resolved.try_lock()) {
            resolved.valid_until = None;
        }
        connected
    }

    async fn connect_tcp(&self) -> io::Result<TcpStream> {
        let addresses = self.addresses().await?;
        // An address that answers nothing must leave time for the others.
        let timeout = self.timeout / addresses.len().clamp(1, 4) as u32;
        let mut failure = None;
        for address in addresses {
            match tokio::time::timeout(timeout, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return Ok(stream),
                // A name may have an IPv6 address even where IPv6 is off. That error would hide
                // what went wrong at the addresses before it.
                Ok(Err(_)) if address.is_ipv6() && failure.is_some() => {}
                Ok(Err(cause)) => failure = Some(cause),
                Err(_) => failure = Some(io::ErrorKind::TimedOut.into()),
            }
        }
        Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")))
    }

    async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let mut resolved = self.resolved.lock().await;
        if resolved
            .valid_until
            .is_none_or(|until| until <= Instant::now())
        {
            match tokio::net::lookup_host((self.url.host(), self.url.port())).await {
                Ok(addresses) => resolved.addresses = addresses.collect(),
                Err(cause) if resolved.addresses.is_empty() => return Err(cause),
                // An outage of DNS must not become one of the server.
                Err(_) => {}
            }
            resolved.valid_until = Some(Instant::now() + DNS_REUSE);
        }
        Ok(resolved.addresses.clone())
    }
}
