//! A plain rustls stream, with which `bench/peers/compare.py` compares Outrigger's encrypted one.
//!
//! Usage: `rustls_stream sink|stream ADDRESS MESSAGE_BYTES SECONDS`. `stream` prints the messages a
//! second that the sink has confirmed. The cipher, the congestion control and the sizes of the system
//! calls are Outrigger's. There are no frames and no checksums, and the sink's key is not checked.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, sign};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme, StreamOwned};
use socket2::{Domain, Socket, Type};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role, address, size, seconds] = &arguments[..] else {
        return Err("usage: rustls_stream sink|stream ADDRESS MESSAGE_BYTES SECONDS".into());
    };
    let (address, message): (SocketAddr, _) = (address.parse()?, vec![1; size.parse()?]);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_tcp_congestion(b"reno")?;
    if role == "sink" {
        socket.bind(&address.into())?;
        socket.listen(1)?;
        sink(TcpListener::from(socket).accept()?.0, message)
    } else {
        socket.connect(&address.into())?;
        stream(socket.into(), &message, seconds.parse()?)
    }
}

fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..default_provider() })
}

/// Reads messages until one begins with a zero, and then answers with one byte.
fn sink(socket: TcpStream, mut message: Vec<u8>) -> Outcome {
    let key = sign::any_eddsa_type(&Ed25519KeyPair::generate()?.to_pkcs8()?.as_ref().into())?;
    let key = SingleCertAndKey::from(CertifiedKey::new(vec![vec![0].into()], key));
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(key));
    let session = rustls::ServerConnection::new(Arc::new(config))?;
    let mut tls = StreamOwned::new(session, Buffered(BufReader::with_capacity(128 << 10, socket)));
    while message[0] != 0 {
        tls.read_exact(&mut message)?;
    }
    Ok(tls.write_all(&[0])?)
}

fn stream(socket: TcpStream, message: &[u8], seconds: f64) -> Outcome {
    socket.set_nodelay(true)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey));
    let config = Arc::new(config.with_no_client_auth());
    let mut session = rustls::ClientConnection::new(config, "sink".try_into()?)?;
    session.set_buffer_limit(Some(256 << 10));
    let mut tls = StreamOwned::new(session, socket);
    let mut send_for = |seconds| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed().as_secs_f64() < seconds {
            tls.write_all(message)?;
            count += 1;
        }
        io::Result::Ok((start, count))
    };
    send_for(seconds / 4.0)?;
    let (start, count) = send_for(seconds)?;
    tls.write_all(&vec![0; message.len()])?;
    tls.read_exact(&mut [0])?;
    println!("{}", f64::from(count + 1) / start.elapsed().as_secs_f64());
    Ok(())
}

/// A socket that reads ahead. rustls by itself would read 4 KiB at a time.
struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.0.read(target)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
