//! Trusting one certificate, by its SHA-256 fingerprint, whatever its names and its issuer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use allot_core::Refusal;
use allot_core::refusal::quoted;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use sha2::{Digest, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 32]);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Accepts plain hex, and the forms that OpenSSL and browsers show.
impl FromStr for Fingerprint {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Fingerprint, Refusal> {
        let digits =
            text.rsplit('=').next().unwrap_or_default().to_lowercase().replace("sha256:", "").replace([':', ' '], "");
        let bytes = hex::decode(digits.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Fingerprint).ok_or_else(|| {
            let remedy = "give the 64 digits that `allot server status` shows on the server";
            Refusal::invalid(format!("{} is not a SHA-256 fingerprint; {remedy}", quoted(text)))
        })
    }
}

fn provider() -> &'static Arc<CryptoProvider> {
    CryptoProvider::get_default().expect("TLS is set up first of all")
}

fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &provider().signature_verification_algorithms
}

impl Fingerprint {
    pub fn of(certificate: &CertificateDer) -> Fingerprint {
        Fingerprint(Sha256::digest(certificate).into())
    }

    pub fn client_config(self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(provider().clone()).with_safe_default_protocol_versions();
        builder
            .expect("the provider has those versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth()
    }
}

impl ServerCertVerifier for Fingerprint {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if Fingerprint::of(certificate) == *self {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(Error::General("its certificate has another fingerprint".to_owned()))
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
