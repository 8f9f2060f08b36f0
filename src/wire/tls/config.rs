//! What a node presents in a handshake, and what it accepts.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::ALPN;
use super::error::{CertificateError, Certificates};
use crate::wire::sasl::Secret;

const SUPPORTED: &str = "the provider supports TLS 1.3 and Ed25519";

/// One node's side of all its TLS connections.
#[derive(Clone, Debug)]
pub struct TlsConfig {
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
    pub(super) secret: Option<Secret>,
}

impl TlsConfig {
    /// With no `certificates`, it makes one that says nothing, and only the secret proves a peer.
    pub fn new(
        secret: Option<Secret>,
        certificates: Option<&Certificates>,
    ) -> Result<Self, CertificateError> {
        let mut provider = aws_lc_rs::default_provider();
        // With the processor's help, AES-128 is the fastest of the three.
        provider
            .cipher_suites
            .sort_by_key(|suite| *suite != aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256);
        let provider = Arc::new(provider);
        let roots = certificates.map(|files| read_roots(&files.authority)).transpose()?;
        let own = match certificates {
            Some(files) => read_own(&files.chain, &files.key, &provider)?,
            None => throwaway(&provider),
        };
        let own = Arc::new(SingleCertAndKey::from(own));

        let verifier =
            Arc::new(ChainVerifier { roots: roots.clone(), provider: Arc::clone(&provider) });
        let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect(SUPPORTED)
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let server = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect(SUPPORTED);
        let (mut client, server) = match roots {
            Some(roots) => {
                let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider).build();
                let verifier = verifier.expect("there is a root, and no revocation list");
                (
                    client.with_client_cert_resolver(own.clone()),
                    server.with_client_cert_verifier(verifier),
                )
            }
            None => (client.with_no_client_auth(), server.with_no_client_auth()),
        };
        let mut server = server.with_cert_resolver(own);
        (client.alpn_protocols, server.alpn_protocols) = (vec![ALPN.into()], vec![ALPN.into()]);
        // Every connection checks its peer's certificate afresh.
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Ok(Self { client: Arc::new(client), server: Arc::new(server), secret })
    }
}

/// A server that asks its clients for no certificate and no proof.
#[cfg(feature = "shuffle-service")]
pub(crate) fn public_server(
    chain: &Path,
    key: &Path,
) -> Result<Arc<ServerConfig>, CertificateError> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let own = Arc::new(SingleCertAndKey::from(read_own(chain, key, &provider)?));
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect(SUPPORTED);
    Ok(Arc::new(server.with_no_client_auth().with_cert_resolver(own)))
}

/// Nothing in it follows from the secret, or a stranger could test guesses against it.
fn throwaway(provider: &CryptoProvider) -> CertifiedKey {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).expect(SUPPORTED);
    let certificate = rcgen::CertificateParams::default().self_signed(&key).expect(SUPPORTED);
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    CertifiedKey::from_der(vec![certificate.into()], key, provider).expect(SUPPORTED)
}

fn read_own(
    chain_file: &Path,
    key_file: &Path,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, CertificateError> {
    const CHAIN: &str = "this node's certificate";
    const KEY: &str = "this node's private key";
    let chain = read_pem::<CertificateDer<'_>>(chain_file, CHAIN)?;
    ParsedCertificate::try_from(&chain[0]).map_err(|cause| unusable(chain_file, CHAIN, cause))?;
    let key = read_pem(key_file, KEY)?.swap_remove(0);
    CertifiedKey::from_der(chain, key, provider).map_err(|cause| match cause {
        rustls::Error::InconsistentKeys(_) => {
            unusable(key_file, KEY, "it is not the certificate's key")
        }
        other => unusable(key_file, KEY, other),
    })
}

fn read_roots(path: &Path) -> Result<Arc<RootCertStore>, CertificateError> {
    const ROLE: &str = "the CA's certificate";
    let mut roots = RootCertStore::empty();
    for certificate in read_pem(path, ROLE)? {
        roots.add(certificate).map_err(|cause| unusable(path, ROLE, cause))?;
    }
    Ok(Arc::new(roots))
}

/// At least one item.
fn read_pem<T: PemObject>(path: &Path, role: &'static str) -> Result<Vec<T>, CertificateError> {
    let text = std::fs::read_to_string(path).map_err(|cause| unusable(path, role, cause))?;
    let items = T::pem_slice_iter(text.trim_start_matches('\u{feff}').as_bytes());
    match items.collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if items.is_empty() => {
            Err(unusable(path, role, "it has none in PEM form, or only an encrypted one"))
        }
        items => items.map_err(|cause| unusable(path, role, cause)),
    }
}

fn unusable(path: &Path, role: &'static str, cause: impl Display) -> CertificateError {
    CertificateError { path: path.into(), role, cause: cause.to_string() }
}

/// Checks who has signed a certificate, and not its names: the master lists nodes by addresses that change.
#[derive(Debug)]
struct ChainVerifier {
    roots: Option<Arc<RootCertStore>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let algorithms = self.provider.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &certificate.try_into()?,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
