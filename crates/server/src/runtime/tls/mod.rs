//! The server's certificate. It is either self-signed, or given in files that are reloaded when they change.

mod pin;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use allot_store::Candidate;
use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub use self::pin::Fingerprint;

/// Chooses the cryptography of every TLS connection that this process makes or takes.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but the other provider needs CMake to build")]
pub fn set_up_tls() {
    _ = rustls::crypto::ring::default_provider().install_default();
}

const OWN: &str = "certificate";

type Pems = [Vec<u8>; 2];

pub struct Tls {
    /// The files of the certificate and its key, or `None` for a self-signed certificate.
    paths: Option<[PathBuf; 2]>,
    /// The last contents of the files, and the acceptor for the last contents that were valid.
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
        Ok(Tls { paths: Some(paths), loaded: Mutex::new((pems, acceptor)) })
    }

    /// Returns the self-signed certificate that all servers on a database share, so that a client's pin works whichever
    /// leads. The first server makes it, for these host names.
    pub async fn own(candidate: &mut Candidate, names: Vec<String>) -> Result<Tls> {
        let made =
            rcgen::generate_simple_self_signed(names).context("no certificate can be made for this host's name")?;
        let fresh = serde_json::to_string(&[made.cert.pem(), made.signing_key.serialize_pem()])?;
        let pems =
            serde_json::from_str::<[String; 2]>(&candidate.first_setting(OWN, fresh).await?)?.map(String::into_bytes);
        Ok(Tls { paths: None, loaded: Mutex::new((pems.clone(), build(&pems)?)) })
    }

    /// Returns the certificate in PEM.
    pub fn certificate(&self) -> Vec<u8> {
        allot_executor::lock(&self.loaded).0[0].clone()
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        Ok(Fingerprint::of(&CertificateDer::from_pem_slice(&self.certificate())?))
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        let mut loaded = allot_executor::lock(&self.loaded);
        if let Some(pems) = self.paths.as_ref().and_then(|paths| read(paths).ok()).filter(|pems| *pems != loaded.0) {
            match build(&pems) {
                Ok(acceptor) => loaded.1 = acceptor,
                Err(error) => tracing::warn!("the changed certificate cannot be used, so the old one stays: {error}"),
            }
            loaded.0 = pems;
        }
        loaded.1.clone()
    }
}
