//! The address of a server. It holds no userinfo, and shows neither its query nor any part of its
//! path that could be a key, so it is safe to print and to store.

use std::fmt;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::uri::Authority;

/// The segments of a path that are shown, beside versions such as `v1`.
const HARMLESS_SEGMENTS: [&str; 18] = [
    "anthropic",
    "api",
    "chat",
    "completions",
    "deployments",
    "embeddings",
    "engines",
    "gateway",
    "inference",
    "llm",
    "messages",
    "metrics",
    "models",
    "openai",
    "prometheus",
    "rerank",
    "responses",
    "serve",
];

#[derive(Clone, PartialEq)]
pub struct BaseUrl {
    pub tls: bool,
    pub authority: Authority,
    /// Empty, or a path without its final slash.
    pub prefix: String,
    /// It goes with every request, and may hold a key.
    query: Option<String>,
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
        let authority = uri
            .authority()
            .filter(|authority| !authority.host().is_empty())
            .ok_or(ADVICE)?
            .clone();
        if authority.as_str().contains('@') {
            return Err("a URL may not hold a user or a password. Send credentials in a header");
        }
        if authority.as_str() != authority.host()
            && authority.port_u16().is_none_or(|port| port == 0)
        {
            return Err("expected a port from 1 to 65535");
        }
        let query = uri
            .query()
            .filter(|query| !query.is_empty())
            .map(String::from);
        Ok(Self {
            tls,
            authority,
            prefix: uri.path().trim_end_matches('/').into(),
            query,
        })
    }

    pub fn of_address(address: std::net::SocketAddr) -> Self {
        Self::parse(&format!("http://{address}")).expect("a socket address is an authority")
    }

    /// Drops the `/v1` or the endpoint that people copy from a client's settings; we add our own.
    pub fn without_api_path(mut self) -> Self {
        let mut root = self.prefix.as_str();
        for endpoint in ["/chat/completions", "/completions"] {
            root = root.strip_suffix(endpoint).unwrap_or(root);
        }
        // On their own these could be a gateway's name for a whole server.
        let endpoints = ["/embeddings", "/rerank", "/responses", "/messages"];
        let before = endpoints
            .iter()
            .find_map(|endpoint| root.strip_suffix(endpoint));
        root = before
            .filter(|before| before.contains("/deployments/") || ends_in_version(before))
            .unwrap_or(root);
        self.prefix = root.strip_suffix("/v1").unwrap_or(root).into();
        self
    }

    /// What may stand between this URL and an API's routes, the likelier first.
    pub fn version_paths(&self) -> &'static [&'static str] {
        match self.prefix.as_str() {
            prefix if prefix.contains("/deployments/") || ends_in_version(prefix) => &["", "/v1"],
            _ => &["/v1", ""],
        }
    }

    /// The target of a request for `path`, which may have a query of its own.
    pub fn request_target(&self, path: &str) -> String {
        let mut target = format!("{}{path}", self.prefix);
        if let Some(query) = &self.query {
            target.push(if path.contains('?') { '&' } else { '?' });
            target.push_str(query);
        }
        target
    }

    /// Whether a request's own target needs no change.
    pub fn is_bare(&self) -> bool {
        self.prefix.is_empty() && self.query.is_none()
    }

    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// Whether its host is `domain` or lies below it.
    pub fn is_in_domain(&self, domain: &str) -> bool {
        let host = self.host().to_ascii_lowercase();
        host.strip_suffix(domain)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    /// Whether the two differ at most in spelling, as `localhost:80` and `127.0.0.1` do.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let host = |url: &Self| match url.host().to_ascii_lowercase().as_str() {
            "localhost" | "::1" | "0.0.0.0" => "127.0.0.1".to_string(),
            host => host.to_string(),
        };
        (host(self), self.port(), &self.prefix, &self.query)
            == (host(other), other.port(), &other.prefix, &other.query)
    }

    pub fn port(&self) -> u16 {
        self.authority
            .port_u16()
            .unwrap_or(if self.tls { 443 } else { 80 })
    }

    pub fn host_header(&self) -> HeaderValue {
        HeaderValue::from_str(self.authority.as_str())
            .expect("an authority is a valid header value")
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }
}

/// As in `/api/paas/v4` or `/v1beta`.
fn ends_in_version(path: &str) -> bool {
    let last = path.rsplit('/').next().unwrap_or_default();
    last.strip_prefix('v')
        .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

fn is_harmless(segment: &str) -> bool {
    let version = segment
        .strip_prefix('v')
        .map(|rest| rest.trim_end_matches("beta").trim_end_matches("alpha"));
    HARMLESS_SEGMENTS.contains(&segment)
        || version.is_some_and(|number| number.len() == 1 && number.parse::<u8>().is_ok())
}

impl fmt::Debug for BaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://{}", self.scheme(), self.authority)?;
        for segment in self.prefix.split('/').skip(1) {
            write!(out, "/{}", if is_harmless(segment) { segment } else { "…" })?;
        }
        Ok(())
    }
}
