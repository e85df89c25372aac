//! TLS on real sockets: what a relay sees and can do, and how two ends that disagree are refused.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use outrigger_transport::*;

const JOB: &str = "a job with a secret name";
const WEIGHTS: &[u8] = b"these weights are private";
const TIMEOUT: Duration = Duration::from_secs(60);

fn options(encrypt: Encrypt) -> Options {
    let mut settings = TransportSettings::default();
    settings.encrypt = encrypt;
    let mut options = Options::new(TransportKind::Tcp.open_with(&settings).unwrap(), "echo");
    options.secret = Some(Secret::new("the token"));
    options.job = JOB.into();
    options.reconnect_timeout = TIMEOUT;
    options
}

/// Starts an echo server. Returns its address, and the cause of each connection that it loses.
fn echo(encrypt: Encrypt) -> (SocketAddr, mpsc::Receiver<Disconnect>) {
    let (mut poller, pool, (losses, lost)) = (Poller::new().unwrap(), Pool::new(), mpsc::channel());
    let any_port = "127.0.0.1:0".parse().unwrap();
    let mut server = Server::bind(&any_port, &options(encrypt), &poller, Instant::now()).unwrap();
    let address = server.address();
    thread::spawn(move || {
        loop {
            match server.poll(Instant::now()) {
                Some((id, Event::Head { body_len, .. })) => {
                    server.land(id, vec![pool.take(body_len as usize).unwrap()]);
                }
                Some((id, Event::Body(body))) => {
                    let body = body.into_iter().map(BufMut::freeze).collect();
                    server.send(id, Message::new(Vec::new(), body)).unwrap();
                }
                Some((_, Event::Lost { cause, .. })) => _ = losses.send(cause),
                Some(_) => {}
                None => poller.wait(Some(server.wake_at(Instant::now())), &mut server).unwrap(),
            }
        }
    });
    (address, lost)
}

fn connect(address: SocketAddr, encrypt: Encrypt) -> Result<blocking::Client, Error> {
    blocking::Client::connect(&address.into(), &options(encrypt))
}

fn round_trip(client: &mut blocking::Client) -> Result<(), Error> {
    client.send(Message::new(Vec::new(), vec![client.pool().copy(WEIGHTS)?]))?;
    assert_eq!(*client.receive()?.body()[0], *WEIGHTS);
    Ok(())
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// A relay of bytes. `visit` sees, and may change, each chunk, and is told if it goes to the server.
fn byte_relay(
    server: SocketAddr,
    visit: impl Fn(&mut [u8], bool) + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming() {
            let ends = [client.unwrap(), TcpStream::connect(server).unwrap()];
            for source in [0, 1] {
                let [mut from, mut to] =
                    [source, 1 - source].map(|end| ends[end].try_clone().unwrap());
                let (visit, mut chunk) = (visit.clone(), [0; 4096]);
                thread::spawn(move || {
                    while let Ok(len @ 1..) = from.read(&mut chunk) {
                        visit(&mut chunk[..len], source == 0);
                        let _ = to.write_all(&chunk[..len]);
                    }
                    to.shutdown(Shutdown::Both)
                });
            }
        }
    });
    address
}

/// A relay that has no token, and is itself an end of two connections. It passes the messages of
/// one connection on, and records their heads.
fn message_relay(
    server: SocketAddr,
    [to_client, to_server]: [Encrypt; 2],
) -> (SocketAddr, Arc<Mutex<Vec<u8>>>) {
    let mut listener = options(to_client).transport.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, seen) = (listener.address(), Arc::<Mutex<Vec<u8>>>::default());
    let record = seen.clone();
    thread::spawn(move || -> Result<(), Disconnect> {
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(8));
        let interest = Interest::READABLE | Interest::WRITABLE;
        poll.registry().register(&mut *listener, Token(0), interest)?;
        poll.poll(&mut events, Some(TIMEOUT))?;
        let mut ends =
            [listener.accept()?.unwrap().0, options(to_server).transport.connect(server)?];
        for end in &mut ends {
            poll.registry().register(&mut **end, Token(0), interest)?;
        }
        loop {
            for from in [0, 1] {
                ends[from].notify(Readiness { readable: true, writable: true, closed: false });
                while let Some(received) = ends[from].receive()? {
                    if let Received::Head { head, .. } = received {
                        record.lock().unwrap().extend(&head);
                        ends[from].land(Vec::new());
                        ends[1 - from].send(Message::new(head, Vec::new())).unwrap();
                    }
                }
            }
            for end in &mut ends {
                end.flush()?;
            }
            poll.poll(&mut events, Some(TIMEOUT))?;
        }
    });
    (address, seen)
}

#[test]
fn a_relay_sees_no_frame_of_an_encrypted_connection() {
    for (encrypt, is_visible) in [(Encrypt::Off, true), (Encrypt::On, false)] {
        let seen = Arc::<Mutex<Vec<u8>>>::default();
        let record = seen.clone();
        let relay =
            byte_relay(echo(encrypt).0, move |chunk, _| record.lock().unwrap().extend(&*chunk));
        round_trip(&mut connect(relay, encrypt).unwrap()).unwrap();
        for part in [b"OTRG", &b"echo"[..], JOB.as_bytes(), WEIGHTS] {
            assert_eq!(contains(&seen.lock().unwrap(), part), is_visible, "{encrypt}");
        }
    }
}

#[test]
fn a_relay_that_decrypts_learns_nothing_of_the_job_and_cannot_take_over() {
    use Encrypt::{Auto, Off, On};
    // Without encryption the same relay gets in, and could now send what it likes.
    let (relay, seen) = message_relay(echo(Off).0, [Off, Off]);
    connect(relay, Off).unwrap();
    assert!(contains(&seen.lock().unwrap(), JOB.as_bytes()));

    // The relay may also try to leave one of its two connections unencrypted.
    for (dialler, relayed, listener) in
        [(On, [On, On], On), (On, [On, Off], Auto), (Auto, [Off, On], On)]
    {
        let (relay, seen) = message_relay(echo(listener).0, relayed);
        let refusal = connect(relay, dialler).unwrap_err();
        assert!(refusal.to_string().contains("the token is wrong"), "{refusal}");
        assert!(!contains(&seen.lock().unwrap(), JOB.as_bytes()));
    }
}

#[test]
fn ends_that_disagree_are_refused_with_the_cause() {
    use Encrypt::{Auto, Off, On};
    for (dialler, listener, cause) in [
        (Off, On, "the listener encrypts and the dialler does not; set encrypt to on for both"),
        (Auto, On, "the listener encrypts and the dialler does not"),
        (On, Off, "the dialler encrypts and the listener does not"),
    ] {
        match connect(echo(listener).0, dialler) {
            Err(Error::Refused { reason, .. }) => assert!(reason.starts_with(cause), "{reason}"),
            other => panic!("{other:?}"),
        }
    }
    for (dialler, listener) in [(On, Auto), (Off, Auto), (Auto, Off)] {
        round_trip(&mut connect(echo(listener).0, dialler).unwrap()).unwrap();
    }
}

#[test]
fn by_default_everything_beyond_loopback_is_encrypted() {
    let tcp = TransportKind::Tcp.open().unwrap();
    let required =
        ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1", "127.0.1.1", "::1", "::ffff:127.0.0.1"]
            .map(|peer| tcp.requires_encryption(peer.parse().unwrap()));
    assert_eq!(required, [Some(true), Some(true), Some(true), None, None, None]);
}

#[test]
fn back_ends_that_cannot_encrypt_refuse_to_pretend() {
    let mut settings = TransportSettings::default();
    settings.encrypt = Encrypt::On;
    for kind in [TransportKind::Rdma, TransportKind::Shm] {
        let refusal = kind.open_with(&settings).unwrap_err().to_string();
        assert!(refusal.starts_with(&format!("{kind} cannot be encrypted")), "{refusal}");
    }
}

/// Flips bits of one byte in the first record after the handshake, and returns why the server ended
/// the connection.
fn loss_after_flipping(offset: usize, bits: u8) -> Disconnect {
    let ((server, lost), is_armed) = (echo(Encrypt::On), Arc::new(Mutex::new(false)));
    let trigger = is_armed.clone();
    let relay = byte_relay(server, move |chunk, is_to_server| {
        if is_to_server && std::mem::take(&mut *is_armed.lock().unwrap()) {
            chunk[offset] ^= bits;
        }
    });
    let mut client = connect(relay, Encrypt::On).unwrap();
    *trigger.lock().unwrap() = true;
    assert!(matches!(round_trip(&mut client), Err(Error::Lost { .. })));
    round_trip(&mut client).unwrap();
    lost.recv_timeout(TIMEOUT).unwrap()
}

#[test]
fn a_flipped_bit_counts_as_damage() {
    // The record has a header of 5 bytes, a frame of 53 bytes, a type, and a tag of 16 bytes. Bytes 3
    // and 4 are its length, which one flip makes impossible and one too small.
    for (offset, bits) in [(0, 1), (2, 1), (3, 0x80), (4, 2), (5, 1), (60, 1), (74, 1)] {
        let cause = loss_after_flipping(offset, bits);
        assert!(matches!(cause, Disconnect::Damaged(Damage::Record)), "{offset}: {cause}");
    }
}

#[test]
fn a_record_that_damage_has_lengthened_is_not_awaited_for_ever() {
    assert_eq!(loss_after_flipping(3, 1).to_string(), "a TLS record stayed incomplete for 10s");
}
