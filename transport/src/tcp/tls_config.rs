//! Starts TLS 1.3 sessions that need no certificates.
//!
//! A listener shows a raw public key (RFC 7250) that its process has made up, and a dialler accepts
//! any key. TLS alone therefore does not say who the peer is. The handshake that follows does: both
//! sides prove the token over a value that only the two ends of this TLS session can compute.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, LazyLock};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group, sign};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, PeerIncompatible,
    ServerConfig, ServerConnection, SignatureScheme, version,
};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519MLKEM768],
        ..default_provider()
    })
});

static DIALLER: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&version::TLS13])
        .expect("the cipher suite is one of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyPublicKey))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Arc::new(config)
});

static LISTENER: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let private = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
        .expect("the kernel supplies random bytes");
    let private = sign::any_eddsa_type(&private.as_ref().into()).expect("the key was just made");
    let public = private.public_key().expect("an Ed25519 key has one").to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], private));
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&version::TLS13])
        .expect("the cipher suite is one of TLS 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.send_tls13_tickets = 0;
    Arc::new(config)
});

pub fn dial() -> io::Result<Connection> {
    // rustls wants the server's name. It sends none that is an IP address, and nothing checks it.
    let name = ServerName::from(IpAddr::from(Ipv4Addr::UNSPECIFIED));
    Ok(ClientConnection::new(DIALLER.clone(), name).map_err(io::Error::other)?.into())
}

pub fn accept() -> io::Result<Connection> {
    Ok(ServerConnection::new(LISTENER.clone()).map_err(io::Error::other)?.into())
}

/// Accepts any listener that holds the private half of the key that it shows.
#[derive(Debug)]
struct AnyPublicKey;

impl ServerCertVerifier for AnyPublicKey {
    fn verify_server_cert(
        &self,
        _key: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _key: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (key, algorithms) =
            (SubjectPublicKeyInfoDer::from(&key[..]), &PROVIDER.signature_verification_algorithms);
        verify_tls13_signature_with_raw_key(message, &key, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
