//! What only this back end has: events that are held back, and its addresses and users.

use std::net::Ipv4Addr;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};

use super::*;
use crate::Pool;

/// Both ends of a connection. The listener's end is registered with the poller, and has blocked.
fn pair() -> (Box<dyn Channel>, Box<dyn Channel>, Poll) {
    let mut listener = Shm::default().listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let dialler = Shm::default().connect(listener.address()).unwrap();
    let (mut accepted, poll) = (listener.accept().unwrap().unwrap().0, Poll::new().unwrap());
    assert!(accepted.receive().unwrap().is_none());
    poll.registry().register(&mut *accepted, Token(0), Interest::READABLE).unwrap();
    (dialler, accepted, poll)
}

/// Passes on the event that is waiting, and says whether there was one.
fn take_event(poll: &mut Poll, channel: &mut dyn Channel) -> bool {
    let mut events = Events::with_capacity(1);
    poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
    events.iter().next().map(|event| channel.notify(event.into())).is_some()
}

fn send_heartbeat(channel: &mut dyn Channel) {
    channel.heartbeat();
    assert!(channel.flush().unwrap());
}

fn assert_heartbeat_arrives(channel: &mut dyn Channel) {
    assert!(matches!(channel.receive(), Ok(Some(Received::Activity))));
    assert!(channel.receive().unwrap().is_none());
}

#[test]
fn a_peek_stands_in_for_events_until_they_are_resumed() {
    let (mut dialler, mut accepted, mut poll) = pair();
    let (dialler, accepted) = (&mut *dialler, &mut *accepted);
    assert_eq!(accepted.peek(), Some(false));
    send_heartbeat(dialler);
    assert!(!take_event(&mut poll, accepted));
    assert_eq!([accepted.peek(), accepted.peek()], [Some(true), Some(false)]);
    assert_heartbeat_arrives(accepted);

    // What arrives after the last peek is not lost.
    send_heartbeat(dialler);
    assert!(accepted.resume_events());
    assert_heartbeat_arrives(accepted);

    assert_eq!(accepted.peek(), Some(false));
    assert!(!accepted.resume_events());
    send_heartbeat(dialler);
    assert!(take_event(&mut poll, accepted));
    assert_heartbeat_arrives(accepted);
}

#[test]
fn room_in_a_full_ring_is_found_by_a_peek_or_announced_by_an_event() {
    for resumes in [false, true] {
        let (mut dialler, mut accepted, mut poll) = pair();
        let body = vec![Pool::new().take(MEMORY_LEN).unwrap().freeze()];
        accepted.send(Message::new(Vec::new(), body)).unwrap();
        assert!(!accepted.flush().unwrap());
        assert_eq!(accepted.peek(), Some(false));
        assert!(!(resumes && accepted.resume_events()));
        assert!(matches!(dialler.receive(), Ok(Some(Received::Head { .. }))));
        assert_eq!(take_event(&mut poll, &mut *accepted), resumes);
        assert_eq!(accepted.peek(), Some(!resumes));
    }
}

#[test]
fn a_hang_up_raises_an_event_even_after_a_peek() {
    let (dialler, mut accepted, mut poll) = pair();
    assert_eq!(accepted.peek(), Some(false));
    dialler.close();
    assert!(take_event(&mut poll, &mut *accepted));
    assert!(matches!(accepted.receive(), Err(Disconnect::Closed)));
}

#[test]
fn an_address_beyond_loopback_is_refused_by_name() {
    for address in ["192.0.2.1:7164", "0.0.0.0:7164"].map(|text| text.parse().unwrap()) {
        let Err(Disconnect::Unavailable(dialling)) = Shm::default().connect(address) else {
            panic!()
        };
        for text in [dialling, Shm::default().listen(address).err().unwrap().to_string()] {
            assert!(text.starts_with("shared memory reaches only this host"), "{text}");
        }
    }
}

#[test]
fn another_user_gets_no_memory_and_can_bring_none() {
    if !rustix::process::geteuid().is_root() {
        io::Write::write_all(&mut io::stderr(), b"skipped: only root can be two users\n").unwrap();
        return;
    }
    let mut listener = Shm::default().listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = listener.address();
    let as_nobody = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65_534)).unwrap();
        let refusal = Shm::default().connect(address).err().unwrap().to_string();
        assert!(refusal.contains("runs as user 0") && refusal.contains("65534"), "{refusal}");
        // This dialler leaves out its own check.
        let socket = UnixStream::connect_addr(&socket::name_of(address).unwrap()).unwrap();
        socket::send_memory(&socket, mapping::create_file(MEMORY_LEN).unwrap()).unwrap();
        socket
    });
    let _socket = as_nobody.join().unwrap();
    for _ in 0..2 {
        let refusal = listener.accept().unwrap().unwrap().0.receive().unwrap_err().to_string();
        assert!(refusal.contains("runs as user 65534"), "{refusal}");
    }
}
