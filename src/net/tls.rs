//! TLS by rustls, as a client and as a listener. Certificates are always verified.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::error::{Error, Result};
use crate::store;

pub const ALPN_H2: &[u8] = b"h2";
pub const ALPN_HTTP1: &[u8] = b"http/1.1";

/// A certificate chain and its private key, in PEM files.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(&store::read(path)?)
        .collect::<Result<Vec<_>, _>>()
        .ok();
    chain
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| Error::in_file(path, "it holds no certificate. Give a PEM file"))
}

fn add_roots(roots: &mut RootCertStore, path: &Path) -> Result<()> {
    let invalid = |_| {
        Error::in_file(
            path,
            "a certificate in it is damaged. Export it again as PEM",
        )
    };
    certificates(path)?
        .into_iter()
        .try_for_each(|root| roots.add(root).map_err(invalid))
}

impl Identity {
    fn load(&self) -> Result<CertifiedKey> {
        let key = PrivateKeyDer::from_pem_slice(&store::read(&self.key)?).map_err(|_| {
            Error::in_file(
                &self.key,
                "it holds no private key. Give an unencrypted PEM file",
            )
        })?;
        CertifiedKey::from_der(certificates(&self.cert)?, key, &provider()).map_err(|cause| {
            Error::in_file(
                &self.key,
                format!(
                    "it is no usable key for {}: {cause}. Give a matching pair",
                    self.cert.display()
                ),
            )
        })
    }
}

/// Trusts the system's roots, and those in `ca` besides.
pub fn client_config(ca: Option<&Path>, identity: Option<&Identity>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ca.map_or(Ok(()), |ca| add_roots(&mut roots, ca))?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::runtime)?;
    let builder = builder.with_root_certificates(roots);
    Ok(match identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.load()?)))
        }
        None => builder.with_no_client_auth(),
    })
}

/// A listener's certificate, which can be renewed while connections stay up.
#[derive(Debug)]
pub struct ListenerCertificate {
    files: Identity,
    current: RwLock<Arc<CertifiedKey>>,
}

impl ListenerCertificate {
    pub fn load(files: Identity) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            current: RwLock::new(Arc::new(files.load()?)),
            files,
        }))
    }

    /// Reads the files again and says whether they changed. On an error the old certificate stays.
    pub fn reload(&self) -> Result<bool> {
        let loaded = self.files.load()?;
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        let changed = current.cert != loaded.cert;
        *current = Arc::new(loaded);
        Ok(changed)
    }

    /// With `client_ca`, only clients that it vouches for may connect.
    pub fn acceptor(self: &Arc<Self>, client_ca: Option<&Path>) -> Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::runtime)?;
        let builder = match client_ca {
            None => builder.with_no_client_auth(),
            Some(ca) => {
                let mut roots = RootCertStore::empty();
                add_roots(&mut roots, ca)?;
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build();
                builder.with_client_cert_verifier(
                    verifier.map_err(|cause| Error::in_file(ca, cause.to_string()))?,
                )
            }
        };
        let mut config = builder.with_cert_resolver(self.clone());
        config.alpn_protocols = vec![ALPN_H2.into(), ALPN_HTTP1.into()];
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for ListenerCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current.read().ok().map(|current| current.clone())
    }
}
