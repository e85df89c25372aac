//! The fuzz target of the shared memory's reader. `ci/fuzz` runs it under libFuzzer, and a test on
//! seeded input.

use mio::net::UnixStream;

use super::ShmChannel;
use super::mapping::{Mapping, create_file};
use super::ring::{MEMORY_LEN, Side};
use crate::{Channel, Message, Pool, Readiness, Received};

/// What an honest dialler sends. The listener must deliver this, or nothing.
const HEAD: &[u8] = b"head";
const BODY: [u8; 700] = [7; 700];
/// The bytes of `data` that describe one action.
const ACTION_LEN: usize = 6;

/// Runs both ends of a connection, while `data` scribbles over their memory. Each action either
/// takes a turn of the two ends, or changes a byte of the counters or of the first bytes in a ring.
pub fn shared_memory(data: &[u8]) {
    let (pool, file) = (Pool::new(), create_file(MEMORY_LEN).expect("a memory file"));
    let map = || Mapping::new(&file, MEMORY_LEN).expect("the file is sound");
    let (dialler_socket, listener_socket) = UnixStream::pair().expect("two sockets");
    let mut dialler = ShmChannel::new(dialler_socket, Some(map()), Side::Dialler, None);
    let mut listener = ShmChannel::new(listener_socket, Some(map()), Side::Listener, None);
    let scribbler = map();
    for &[kind, low, high, value, first, second] in data.as_chunks::<ACTION_LEN>().0 {
        match kind % 4 {
            0 => scribbler.copy_in(usize::from(low % 8) * 128 + usize::from(high % 8), &[value]),
            1 => scribbler.copy_in(u16::from_le_bytes([low, high]).into(), &[value, first, second]),
            2 => {
                let body = vec![pool.copy(&BODY).expect("a small buffer")];
                let _ = dialler.send(Message::new(HEAD.to_vec(), body));
                dialler.notify(Readiness::default());
                if dialler.flush().is_err() {
                    return;
                }
            }
            _ => {
                if receive_all(&mut listener, &pool, value).is_none() {
                    return;
                }
            }
        }
    }
}

/// Checks every message that arrives. Returns `None` once the connection has ended.
fn receive_all(listener: &mut ShmChannel, pool: &Pool, choice: u8) -> Option<()> {
    match choice % 3 {
        0 => listener.notify(Readiness::default()),
        1 => drop(listener.peek()),
        _ => drop(listener.resume_events()),
    }
    while let Some(received) = listener.receive().ok()? {
        match received {
            Received::Head { head, body_len } => {
                assert_eq!((&head[..], body_len), (HEAD, BODY.len() as u64));
                listener.land(vec![pool.take(BODY.len()).expect("a small buffer")]);
            }
            Received::Body(buffers) => assert!(*buffers[0] == BODY),
            Received::Activity => {}
        }
    }
    Some(())
}

#[test]
fn nothing_in_the_memory_causes_a_panic_or_a_wrong_message() {
    let mut random = blake3::Hasher::new().finalize_xof();
    for _ in 0..3000 {
        let mut data = [0; 20 * ACTION_LEN];
        random.fill(&mut data);
        // Most scribbles go where the first messages lie.
        data.iter_mut().skip(2).step_by(ACTION_LEN).for_each(|high| *high = 16 + *high % 8);
        shared_memory(&data);
    }
}
