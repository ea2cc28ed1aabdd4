//! The server's certificate, which is taken up again when its files are renewed.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Chooses the cryptography of every TLS connection that this process makes or takes.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but the other provider needs CMake to build")]
pub fn set_up_tls() {
    _ = rustls::crypto::ring::default_provider().install_default();
}

type Pems = [Vec<u8>; 2];

pub struct Tls {
    paths: [PathBuf; 2],
    /// What the files last held, and the last of their contents that worked.
    loaded: Mutex<(Pems, TlsAcceptor)>,
}

fn read([certificate, key]: &[PathBuf; 2]) -> Result<Pems> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    Ok([read(certificate)?, read(key)?])
}

fn build([certificate, key]: &Pems) -> Result<TlsAcceptor> {
    let provider = CryptoProvider::get_default().context("TLS has not been set up")?.clone();
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
    Ok(Arc::new(config).into())
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path) -> Result<Tls> {
        let paths = [std::path::absolute(certificate)?, std::path::absolute(key)?];
        let pems = read(&paths)?;
        let acceptor = build(&pems)
            .context("--tls-cert and --tls-key must be a certificate and its unencrypted key, both in PEM")?;
        Ok(Tls { paths, loaded: Mutex::new((pems, acceptor)) })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        let mut loaded = crate::lock(&self.loaded);
        if let Some(pems) = read(&self.paths).ok().filter(|pems| *pems != loaded.0) {
            match build(&pems) {
                Ok(acceptor) => loaded.1 = acceptor,
                Err(error) => tracing::warn!("the changed certificate cannot be used, so the old one stays: {error}"),
            }
            loaded.0 = pems;
        }
        loaded.1.clone()
    }
}
