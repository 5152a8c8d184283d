//! The address of a server. It holds no userinfo and no query, so it is safe to print and to store.

use std::fmt;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::uri::Authority;

#[derive(Clone, Debug, PartialEq)]
pub struct BaseUrl {
    pub tls: bool,
    pub authority: Authority,
    /// Empty, or a path without its final slash.
    pub prefix: String,
}

impl BaseUrl {
    /// The messages never quote `text`, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const ADVICE: &str = "expected a URL such as http://localhost:8000";
        let uri: Uri = text.trim().parse().map_err(|_| ADVICE)?;
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => {
                return Err(
                    "expected a URL that starts with http:// or https://, such as http://localhost:8000",
                );
            }
        };
        let authority =
            uri.authority().filter(|authority| !authority.host().is_empty()).ok_or(ADVICE)?.clone();
        if authority.as_str().contains('@') {
            return Err("a URL may not hold a user or a password. Send credentials in a header");
        }
        if uri.query().is_some() {
            return Err("a URL may not hold a query. Give the server's address and, at most, a path");
        }
        if authority.as_str() != authority.host() && authority.port_u16().is_none_or(|port| port == 0) {
            return Err("expected a port from 1 to 65535");
        }
        Ok(Self { tls, authority, prefix: uri.path().trim_end_matches('/').into() })
    }

    pub fn of_address(address: std::net::SocketAddr) -> Self {
        Self::parse(&format!("http://{address}")).expect("a socket address is an authority")
    }

    /// Drops the `/v1` or the endpoint that people copy from a client's settings; we add our own.
    pub fn without_api_path(mut self) -> Self {
        for suffix in ["/chat/completions", "/completions", "/v1"] {
            self.prefix.truncate(self.prefix.strip_suffix(suffix).map_or(self.prefix.len(), str::len));
        }
        self
    }

    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.tls { 443 } else { 80 })
    }

    pub fn host_header(&self) -> HeaderValue {
        HeaderValue::from_str(self.authority.as_str()).expect("an authority is a valid header value")
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://{}{}", self.scheme(), self.authority, self.prefix)
    }
}
