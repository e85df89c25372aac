//! Drives channels exactly as the contract says, and no more: a side takes a turn only after an
//! event, a `send` or a `land`. So an event that a back end fails to raise fails the test.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use outrigger_transport::{Buf, BufMut, Channel, Disconnect, Listener, Message, Pool, Received};

use crate::case::Case;

/// The limit on every wait. It is long enough for an emulated machine on a busy host.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Bytes that differ by seed and by position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let word = |at: usize| ((at + (seed << 32) + 1) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let words: Vec<_> = (0..len.div_ceil(8)).map(word).collect();
    bytemuck::cast_slice(&words)[..len].to_vec()
}

/// A message whose head is `seed`, and whose body is its pattern, in one block for each of
/// `buffer_lens`.
pub fn message(pool: &Pool, seed: usize, buffer_lens: &[usize]) -> Message {
    let whole = pattern(seed, buffer_lens.iter().sum());
    let mut rest = whole.as_slice();
    let body = buffer_lens.iter().map(|&len| pool.copy(rest.split_off(..len).unwrap()).unwrap());
    Message::new(seed.to_string().into(), body.collect())
}

pub fn buffers(pool: &Pool, buffer_lens: &[usize]) -> Vec<BufMut> {
    buffer_lens.iter().map(|&len| pool.take(len).unwrap()).collect()
}

/// Where each buffer lies, and how long it is.
pub fn addresses_and_lens(buffers: &[BufMut]) -> Vec<(usize, usize)> {
    buffers.iter().map(|buffer| (buffer.as_ptr().addr(), buffer.len())).collect()
}

#[track_caller]
pub fn assert_pattern(received: &Message, seed: usize, len: usize) {
    assert_eq!(String::from_utf8_lossy(received.head()), seed.to_string());
    assert!(bytes(received.body()) == pattern(seed, len), "the body of message {seed} differs");
}

pub fn bytes(body: &[Buf]) -> Vec<u8> {
    body.iter().map(|buffer| &**buffer).collect::<Vec<_>>().concat()
}

/// Which of a channel's methods a [`Side`] calls in its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    /// Lands each body in one buffer.
    Eager,
    /// Leaves each head for the test to answer.
    Waiting,
    /// Calls only `flush`, as a server does on a channel without room.
    Flushing,
    /// Calls nothing.
    Away,
}

/// One end of a connection under test, with a record of what has happened to it.
pub struct Side {
    pub channel: Box<dyn Channel>,
    pub behaviour: Behaviour,
    pub pool: Pool,
    /// What has not fitted into the channel's queue yet.
    pub backlog: VecDeque<Message>,
    pub received: Vec<Message>,
    /// The length of the body whose head is unanswered.
    pub announced: Option<u64>,
    /// How often `receive` has returned `Activity`.
    pub activity: usize,
    pub flushed: bool,
    pub send_failure: Option<Disconnect>,
    /// The error with which `receive` failed.
    pub end: Option<Disconnect>,
    head: Vec<u8>,
    /// Whether the contract entitles this side to a turn.
    is_due_a_turn: bool,
}

impl Side {
    pub fn send(&mut self, message: Message) {
        self.backlog.push_back(message);
        (self.is_due_a_turn, self.flushed) = (true, false);
    }

    pub fn send_pattern(&mut self, seed: usize, buffer_lens: &[usize]) {
        self.send(message(&self.pool, seed, buffer_lens));
    }

    pub fn heartbeat(&mut self) {
        self.channel.heartbeat();
        (self.is_due_a_turn, self.flushed) = (true, false);
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        self.announced.take().expect("a head is waiting");
        self.channel.land(buffers);
        self.is_due_a_turn = true;
    }

    /// Makes the side eager again, so that it does what its earlier behaviour left undone.
    pub fn resume(&mut self) {
        (self.behaviour, self.is_due_a_turn) = (Behaviour::Eager, true);
    }

    /// Calls `receive` once, and says whether it gave anything.
    pub fn receive_once(&mut self) -> bool {
        match self.channel.receive() {
            Ok(Some(Received::Head { head, body_len })) => {
                (self.head, self.announced) = (head, Some(body_len));
            }
            Ok(Some(Received::Body(body))) => {
                let body = body.into_iter().map(BufMut::freeze).collect();
                self.received.push(Message::new(mem::take(&mut self.head), body));
            }
            Ok(Some(_)) => self.activity += 1,
            Ok(None) => return false,
            Err(cause) => self.end = Some(cause),
        }
        self.end.is_none()
    }

    fn turn(&mut self) {
        while self.behaviour != Behaviour::Away
            && self.end.is_none()
            && mem::take(&mut self.is_due_a_turn)
        {
            while self.channel.has_room()
                && let Some(message) = self.backlog.pop_front()
            {
                self.channel.send(message).unwrap();
            }
            while self.behaviour != Behaviour::Flushing {
                if let (Behaviour::Eager, Some(len)) = (self.behaviour, self.announced) {
                    self.land(buffers(&self.pool, &[len as usize]));
                }
                if !self.receive_once() {
                    break;
                }
            }
            if self.end.is_none() && self.send_failure.is_none() {
                match self.channel.flush() {
                    Ok(flushed) => self.flushed = flushed && self.backlog.is_empty(),
                    Err(cause) => self.send_failure = Some(cause),
                }
            }
            self.is_due_a_turn = !self.backlog.is_empty() && self.channel.has_room();
        }
    }
}

/// The sides of a test's connections, on one poller. A side's token is its index.
pub struct Net {
    pub sides: Vec<Side>,
    poll: Poll,
}

impl Net {
    pub fn new() -> Self {
        Self { sides: Vec::new(), poll: Poll::new().unwrap() }
    }

    /// Two sides, of which side 0 has dialled side 1. A message has gone each way.
    pub fn pair(case: &Case) -> Self {
        let mut net = Self::new();
        let mut listener = net.listen(case);
        net.join(case, &mut *listener);
        net
    }

    pub fn listen(&self, case: &Case) -> Box<dyn Listener> {
        let mut listener = case.transport().listen(case.any_port()).unwrap();
        let registry = self.poll.registry();
        registry.register(&mut *listener, Token(usize::MAX), Interest::READABLE).unwrap();
        listener
    }

    /// Adds a dialling side and its accepted side, and waits for a message to go each way.
    pub fn join(&mut self, case: &Case, listener: &mut dyn Listener) {
        let first = self.sides.len();
        self.dial(case, listener.address());
        self.accept(listener);
        self.sides[first..].iter_mut().for_each(|side| side.send(Message::default()));
        self.run_until(|sides| {
            sides[first..].iter().all(|side| side.flushed && side.received.len() == 1)
        });
        self.sides[first..].iter_mut().for_each(|side| side.received.clear());
    }

    pub fn dial(&mut self, case: &Case, peer: SocketAddr) {
        self.add(case.transport().connect(peer).unwrap());
    }

    pub fn accept(&mut self, listener: &mut dyn Listener) {
        let mut accepted = None;
        self.run_until(|_| {
            accepted = listener.accept().unwrap();
            accepted.is_some()
        });
        self.add(accepted.unwrap().0);
    }

    fn add(&mut self, mut channel: Box<dyn Channel>) {
        let (token, interest) = (Token(self.sides.len()), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut *channel, token, interest).unwrap();
        channel.trust_peer().unwrap();
        self.sides.push(Side {
            channel,
            behaviour: Behaviour::Eager,
            pool: Pool::new(),
            backlog: VecDeque::new(),
            received: Vec::new(),
            announced: None,
            activity: 0,
            flushed: true,
            send_failure: None,
            end: None,
            head: Vec::new(),
            is_due_a_turn: false,
        });
    }

    /// Closes the last side, and gives what it handed back.
    pub fn close_last(&mut self) -> Vec<BufMut> {
        let mut channel = self.sides.pop().unwrap().channel;
        self.poll.registry().deregister(&mut *channel).unwrap();
        channel.close()
    }

    #[track_caller]
    pub fn run_until(&mut self, mut done: impl FnMut(&mut [Side]) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            self.sides.iter_mut().for_each(Side::turn);
            if done(&mut self.sides) {
                return;
            }
            let is_due = |side: &Side| {
                side.is_due_a_turn && side.behaviour != Behaviour::Away && side.end.is_none()
            };
            let left = deadline.saturating_duration_since(Instant::now());
            let timeout = if self.sides.iter().any(is_due) { Duration::ZERO } else { left };
            self.wait(timeout);
            assert!(Instant::now() < deadline, "stuck: {}", self.describe());
        }
    }

    /// Passes events on, and gives their number.
    pub fn wait(&mut self, timeout: Duration) -> usize {
        let mut events = Events::with_capacity(256);
        if let Err(error) = self.poll.poll(&mut events, Some(timeout)) {
            assert_eq!(error.kind(), std::io::ErrorKind::Interrupted);
        }
        for event in &events {
            if let Some(side) = self.sides.get_mut(event.token().0) {
                side.channel.notify(event.into());
                side.is_due_a_turn = true;
            }
        }
        events.iter().count()
    }

    fn describe(&self) -> String {
        let describe = |side: &Side| {
            let Side { announced, flushed, send_failure, end, .. } = side;
            let (received, backlog) = (side.received.len(), side.backlog.len());
            format!(
                "\n{received} received, {backlog} in the backlog, announced {announced:?}, \
                 flushed {flushed}, send failure {send_failure:?}, end {end:?}"
            )
        };
        self.sides.iter().map(describe).collect()
    }
}
