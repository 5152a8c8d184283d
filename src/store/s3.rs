//! Objects in S3, or in any store that speaks its protocol, behind calls that block.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, mpsc};
use std::time::Duration;

use bytes::{Buf, Bytes};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path as Key;
use object_store::{
    Certificate, ClientConfigKey, ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, PutMode,
    RetryConfig,
};
use tokio::runtime::Runtime;

use super::existing::Existing;

const SCHEME: &str = "s3://";
/// An object of this size or more moves in parts, so that memory stays small and no request
/// outlasts its time limit. S3 takes up to 10,000 parts.
const PART_BYTES: u64 = 16 << 20;
const REQUEST_TIMEOUT: &str = "120s";

pub fn is_remote(path: &Path) -> bool {
    path.as_os_str()
        .as_encoded_bytes()
        .starts_with(SCHEME.as_bytes())
}

/// An object, or the objects under one prefix.
pub struct Object {
    bucket: Arc<AmazonS3>,
    bucket_name: String,
    key: Key,
}

impl Object {
    /// The object that an `s3://` path names. No request is sent yet.
    pub fn at(path: &Path) -> io::Result<Self> {
        static BUCKETS: Mutex<BTreeMap<String, Arc<AmazonS3>>> = Mutex::new(BTreeMap::new());
        let invalid = || io::Error::other("expected s3://BUCKET/KEY");
        let rest = path
            .to_str()
            .and_then(|text| text.strip_prefix(SCHEME))
            .ok_or_else(invalid)?;
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        if name.is_empty()
            || !name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
        {
            return Err(invalid());
        }
        let mut buckets = BUCKETS.lock().unwrap_or_else(PoisonError::into_inner);
        let bucket = buckets
            .get(name)
            .cloned()
            .map_or_else(|| connect(name).map(Arc::new), Ok)?;
        buckets.insert(name.into(), bucket.clone());
        Ok(Self {
            bucket,
            bucket_name: name.into(),
            key: Key::parse(key).map_err(|_| invalid())?,
        })
    }

    /// Runs a request on a thread of its own, so that the caller may be inside a runtime or not.
    fn call<T, F>(&self, request: impl FnOnce(Arc<AmazonS3>, Key) -> F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .thread_name("s3")
                .enable_all()
                .build()
        });
        let request = request(self.bucket.clone(), self.key.clone());
        let (answer, answered) = mpsc::channel();
        RUNTIME
            .as_ref()
            .map_err(io::Error::kind)?
            .spawn(async move { answer.send(request.await).is_ok() });
        answered
            .recv()
            .map_err(io::Error::other)?
            .map_err(|error| explained(&error))
    }

    /// Whether the object exists. An empty one does not count, because some stores answer for a
    /// prefix as if it were an empty object.
    pub fn exists(&self) -> io::Result<bool> {
        if self.key.as_ref().is_empty() {
            return Ok(false);
        }
        match self.call(async |bucket, key| bucket.head(&key).await) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            metadata => Ok(metadata?.size > 0),
        }
    }

    pub fn reader(self) -> io::Result<ObjectReader> {
        let metadata = self.call(async |bucket, key| bucket.head(&key).await)?;
        Ok(ObjectReader {
            object: self,
            unread: 0..metadata.size,
            version: metadata.e_tag,
            part: Bytes::new(),
        })
    }

    /// A text that changes whenever the object is written.
    pub fn version(&self) -> io::Result<String> {
        let metadata = self.call(async |bucket, key| bucket.head(&key).await)?;
        Ok(format!("{:?} {}", metadata.e_tag, metadata.last_modified))
    }

    /// The objects right under this prefix.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let listed = self
            .call(async |bucket, key| bucket.list_with_delimiter(Some(&key)).await)?
            .objects;
        let objects = listed
            .into_iter()
            .filter(|object| object.location != self.key);
        Ok(objects
            .map(|object| format!("{SCHEME}{}/{}", self.bucket_name, object.location).into())
            .collect())
    }

    /// The prefixes right under this one.
    pub fn prefixes(&self) -> io::Result<Vec<PathBuf>> {
        let listed = self.call(async |bucket, key| bucket.list_with_delimiter(Some(&key)).await)?;
        let path = |prefix| format!("{SCHEME}{}/{prefix}", self.bucket_name).into();
        Ok(listed.common_prefixes.into_iter().map(path).collect())
    }

    /// Uploads the object, which appears whole or not at all.
    pub fn write(&self, mut source: impl Read, existing: Existing) -> io::Result<()> {
        if existing == Existing::Keep && self.exists()? {
            return Err(io::Error::new(
                ErrorKind::AlreadyExists,
                "it exists already",
            ));
        }
        let mut next_part = || {
            let mut part = Vec::new();
            source
                .by_ref()
                .take(PART_BYTES)
                .read_to_end(&mut part)
                .map(|_| Bytes::from(part))
        };
        let content = next_part()?;
        if content.len() as u64 == PART_BYTES {
            return self.write_in_parts(content, next_part);
        }
        let sent = content.clone();
        let written = self.call(async move |bucket, key| {
            let mode = if existing == Existing::Keep {
                PutMode::Create
            } else {
                PutMode::Overwrite
            };
            match bucket
                .put_opts(&key, content.clone().into(), mode.into())
                .await
            {
                // The store has no conditional writes, so the earlier check that the object does
                // not exist has to suffice.
                Err(error) if existing == Existing::Keep && lacks_conditional_writes(&error) => {
                    bucket.put(&key, content.into()).await
                }
                written => written,
            }
            .map(drop)
        });
        match written {
            // If an attempt was stored but answered with an error, the retry finds the object that
            // this call wrote.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists && self.holds(&sent) => Ok(()),
            written => written,
        }
    }

    /// Whether an object that has just appeared holds `content`. Its size decides if the store does
    /// not allow reading it.
    fn holds(&self, content: &Bytes) -> bool {
        let length = content.len() as u64;
        let metadata = self.call(async |bucket, key| bucket.head(&key).await);
        if !metadata.is_ok_and(|metadata| metadata.size == length) {
            return false;
        }
        match self.call(async move |bucket, key| bucket.get_range(&key, 0..length).await) {
            Ok(stored) => stored == content,
            Err(cause) => cause.kind() == ErrorKind::PermissionDenied,
        }
    }

    fn write_in_parts(
        &self,
        mut part: Bytes,
        mut next_part: impl FnMut() -> io::Result<Bytes>,
    ) -> io::Result<()> {
        let mut upload = self.call(async |bucket, key| bucket.put_multipart(&key).await)?;
        while !part.is_empty() {
            let sending = upload.put_part(part.into());
            match self.call(|_, _| sending).and_then(|()| next_part()) {
                Ok(next) => part = next,
                Err(cause) => {
                    // Without an abort, the store would keep the parts so far and charge for them.
                    let _ = self.call(async move |_, _| upload.abort().await);
                    return Err(cause);
                }
            }
        }
        self.call(async move |_, _| upload.complete().await)
            .map(drop)
    }

    /// Shows that objects can be written under this prefix. Readers pass over hidden names, so a
    /// policy that forbids deleting does no harm.
    pub fn try_writing(self) -> io::Result<()> {
        let probe = Self {
            key: self
                .key
                .join(format!(".tailgate-{:016x}", rand::random::<u64>())),
            ..self
        };
        probe.write(&b"\n"[..], Existing::Keep)?;
        let _ = probe.remove();
        Ok(())
    }

    pub fn remove(&self) -> io::Result<()> {
        self.call(async |bucket, key| bucket.delete(&key).await)
    }
}

pub struct ObjectReader {
    object: Object,
    unread: std::ops::Range<u64>,
    /// The object's ETag. Each read requires it, so that parts of two versions are never mixed.
    version: Option<String>,
    part: Bytes,
}

impl Read for ObjectReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() && !self.unread.is_empty() {
            let range = self.unread.start..self.unread.end.min(self.unread.start + PART_BYTES);
            self.unread.start = range.end;
            let options = GetOptions::new()
                .with_range(Some(range))
                .with_if_match(self.version.clone());
            let read = self
                .object
                .call(async |bucket, key| bucket.get_opts(&key, options).await?.bytes().await);
            self.part = read.map_err(|cause| match cause.kind() {
                ErrorKind::AlreadyExists => io::Error::other("it was replaced while it was read"),
                _ => cause,
            })?;
        }
        (&mut self.part).reader().read(out)
    }
}

fn status_of(error: &object_store::Error) -> Option<u16> {
    error
        .to_string()
        .split_once("status code: ")
        .and_then(|(_, rest)| rest.get(..3)?.parse().ok())
}

fn lacks_conditional_writes(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotImplemented { .. })
        || matches!(status_of(error), Some(400 | 405 | 501))
}

/// Refuses incomplete credentials. The library would fall back to the machine's own role, which
/// only AWS itself accepts, and half a pair of variables is a mistake anyway.
fn check_credentials(variable: impl Fn(&str) -> Option<String>) -> Result<(), String> {
    const PAIRS: [[&str; 2]; 3] = [
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
        ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        [
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        ],
    ];
    let is_set = |name: &str| variable(name).is_some();
    let is_true = |name| variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let has_source = PAIRS
        .iter()
        .any(|pair| pair.iter().all(|name| is_set(name)))
        || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        || is_true("AWS_SKIP_SIGNATURE");
    if has_source {
        return Ok(());
    }
    if let Some([given, missing]) = PAIRS.iter().find(|[first, _]| is_set(first)) {
        return Err(format!("{given} is set, but {missing} is not"));
    }
    let has_endpoint = ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]
        .into_iter()
        .any(is_set);
    if has_endpoint || is_true("AWS_EC2_METADATA_DISABLED") {
        Err("there are no credentials".into())
    } else {
        Ok(())
    }
}

fn client_options() -> io::Result<ClientOptions> {
    let mut options = ClientOptions::new();
    // The library ignores the `AWS_` client settings once it is given options, so they are copied
    // here.
    for (name, value) in std::env::vars_os() {
        let setting = name
            .to_str()
            .filter(|name| name.starts_with("AWS_"))
            .and_then(|name| name.to_lowercase().parse().ok());
        if let (Some(Setting::Client(key)), Some(value)) = (setting, value.to_str()) {
            options = options.with_config(key, value);
        }
    }
    let Some(bundle) = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()) else {
        return Ok(options);
    };
    let roots = std::fs::read(bundle)
        .ok()
        .and_then(|pem| Certificate::from_pem_bundle(&pem).ok());
    let roots = roots
        .filter(|roots| !roots.is_empty())
        .ok_or_else(|| io::Error::other("AWS_CA_BUNDLE names no readable PEM file"))?;
    Ok(roots
        .into_iter()
        .fold(options, ClientOptions::with_root_certificate))
}

fn connect(bucket: &str) -> io::Result<AmazonS3> {
    let builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_client_options(client_options()?);
    let endpoint = builder
        .get_config_value(&Setting::S3Endpoint)
        .or(builder.get_config_value(&Setting::Endpoint));
    check_credentials(|name| std::env::var(name).ok()).map_err(io::Error::other)?;
    let is_url = |url: &String| {
        url.parse::<hyper::Uri>()
            .is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
    };
    if !endpoint.as_ref().is_none_or(is_url) {
        return Err(io::Error::other(
            "the endpoint is not a URL such as https://store.example:9000",
        ));
    }
    let timeout = std::env::var("AWS_TIMEOUT").unwrap_or(REQUEST_TIMEOUT.into());
    builder
        .with_allow_http(endpoint.is_some_and(|url| url.starts_with("http://")))
        .with_config(Setting::Client(ClientConfigKey::Timeout), timeout)
        .with_retry(RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(30),
            ..RetryConfig::default()
        })
        .build()
        .map_err(|_| io::Error::other("the AWS variables are incomplete or not valid"))
}

/// Describes a store's error in fixed words, because the store's own answer may repeat the signed
/// request with its token.
fn explained(error: &object_store::Error) -> io::Error {
    use object_store::Error::*;
    let said = error.to_string();
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    let (kind, words) = match (error, status_of(error)) {
        (_, None) if causes.any(|cause| cause.to_string().contains("invalid peer certificate")) => {
            (
                ErrorKind::InvalidInput,
                "the store's certificate is not trusted; name its CA with AWS_CA_BUNDLE".into(),
            )
        }
        _ if said.contains("NoSuchBucket") => {
            (ErrorKind::InvalidInput, "there is no such bucket".into())
        }
        (NotFound { .. }, _) | (_, Some(404)) => (
            ErrorKind::NotFound,
            "there is no such bucket or object".into(),
        ),
        (AlreadyExists { .. } | Precondition { .. }, _) => {
            (ErrorKind::AlreadyExists, "it exists already".into())
        }
        (PermissionDenied { .. } | Unauthenticated { .. }, _) | (_, Some(401 | 403)) => (
            ErrorKind::PermissionDenied,
            "the store denies access".into(),
        ),
        _ if said.contains("redirect") => (
            ErrorKind::InvalidInput,
            "the bucket is in another region".into(),
        ),
        (_, Some(status @ ..500)) => (
            ErrorKind::InvalidInput,
            format!("the store answers HTTP {status}"),
        ),
        (_, Some(status)) => (
            ErrorKind::NotConnected,
            format!("the store answers HTTP {status}"),
        ),
        (_, None) => (
            ErrorKind::NotConnected,
            "the store, or the source of credentials, does not answer".into(),
        ),
    };
    io::Error::new(kind, words)
}

#[cfg(test)]
mod tests {
    #[test]
    fn half_a_source_of_credentials_is_named_and_never_leads_to_the_machines_role() {
        let check = |set: &[&str]| {
            super::check_credentials(|name| set.contains(&name).then(|| "true".into()))
        };
        assert!(
            check(&["AWS_WEB_IDENTITY_TOKEN_FILE"])
                .unwrap_err()
                .ends_with("AWS_ROLE_ARN is not")
        );
        assert!(
            check(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"])
                .unwrap_err()
                .contains("AUTHORIZATION_TOKEN_FILE")
        );
        assert!(
            check(&["AWS_ENDPOINT_URL"]).is_err() && check(&["AWS_EC2_METADATA_DISABLED"]).is_err()
        );
        assert_eq!(
            check(&[
                "AWS_WEB_IDENTITY_TOKEN_FILE",
                "AWS_ROLE_ARN",
                "AWS_ENDPOINT_URL"
            ]),
            Ok(())
        );
        assert_eq!(check(&[]), Ok(()));
    }
}
