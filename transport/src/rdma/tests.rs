//! Tests on a device that reach below the public API. `ci/rdma-test` runs them.

use std::cell::{Cell, RefCell};
use std::io::BufRead;
use std::process::Command;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};

use super::protocol::{Completion, Remote, Wire};
use super::*;
use crate::{Message, Pool, Readiness, Received};

thread_local! {
    /// The calls to let pass before one fails, and then the name of that one.
    static SABOTAGE: RefCell<Result<usize, &'static str>> = const { RefCell::new(Ok(usize::MAX)) };
    /// The `errno` with which the next `ibv_create_qp` fails.
    static QUEUE_PAIR_REFUSAL: Cell<Option<i32>> = const { Cell::new(None) };
}

/// Stands in for a device that rejects one call.
pub fn sabotage(call: &'static str) -> Option<io::Error> {
    // These two are asked as often as there are events, which would shift the count.
    if matches!(call, "rdma_get_cm_event" | "ibv_get_cq_event") {
        return None;
    }
    if call == "ibv_create_qp"
        && let Some(errno) = QUEUE_PAIR_REFUSAL.take()
    {
        return Some(io::Error::from_raw_os_error(errno));
    }
    SABOTAGE.with_borrow_mut(|plan| {
        *plan = plan.ok()?.checked_sub(1).ok_or(call);
        plan.err().map(|_| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    })
}

struct Rig {
    poll: Poll,
    listener: RdmaListener,
    /// The dialler first.
    channels: Vec<RdmaChannel>,
}

impl Rig {
    fn new(address: IpAddr) -> Result<Self, Disconnect> {
        let (poll, mut listener) = (Poll::new()?, RdmaListener::bind((address, 0).into())?);
        poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
        Ok(Self { poll, listener, channels: Vec::new() })
    }

    /// Dials, and waits until a message has passed.
    fn connect(&mut self, rdma: &Rdma) -> Result<(), Disconnect> {
        self.channels.clear();
        self.add(rdma.dial(self.listener.address())?)?;
        self.channels[0].send(Message::default()).unwrap();
        self.run_until(|rig| {
            rig.channels[0].flush()?;
            if let Some((channel, _)) = rig.listener.next()? {
                rig.add(channel)?;
            }
            let Some(accepted) = rig.channels.get_mut(1) else { return Ok(false) };
            while let Some(received) = accepted.receive()? {
                match received {
                    Received::Head { .. } => accepted.land(Vec::new()),
                    Received::Body(_) => return Ok(true),
                    Received::Activity => {}
                }
            }
            Ok(false)
        })
    }

    fn add(&mut self, mut channel: RdmaChannel) -> io::Result<()> {
        self.poll.registry().register(&mut channel, Token(0), Interest::READABLE)?;
        self.channels.push(channel);
        Ok(())
    }

    fn run_until(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Result<bool, Disconnect>,
    ) -> Result<(), Disconnect> {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !done(self)? {
            let left = deadline.checked_duration_since(Instant::now()).expect("stuck");
            self.poll.poll(&mut Events::with_capacity(8), Some(left))?;
            self.channels.iter_mut().for_each(|channel| channel.notify(Readiness::default()));
        }
        Ok(())
    }

    fn queue_pair(&mut self, side: usize) -> &mut verbs::QueuePair {
        self.channels[side].queue_pair.as_mut().unwrap()
    }

    /// What a READ by one side fetches, if the other side's device allows it.
    fn read(&mut self, side: usize, from: Remote) -> Option<Vec<u8>> {
        self.queue_pair(side).read(Pool::new().take(6).unwrap(), from);
        let (mut done, mut fetched) = (Vec::new(), None);
        let finished = |rig: &mut Self| {
            let queue_pair = rig.queue_pair(side);
            queue_pair.rearm();
            queue_pair.poll(&mut done);
            fetched = done.drain(..).find_map(|completion| match completion {
                Completion::Read(target) => Some(target.to_vec()),
                _ => None,
            });
            Ok(fetched.is_some() || queue_pair.failure().is_some())
        };
        self.run_until(finished).unwrap();
        fetched
    }
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_known_key_is_useless_to_a_peer_that_is_not_trusted() {
    let rdma = Rdma::open().unwrap();
    let rig = || Rig::new(rdma.local_host().unwrap()).unwrap();
    let weights = Pool::new().copy(b"secret").unwrap();

    let mut friends = rig();
    friends.connect(&rdma).unwrap();
    friends.channels[1].trust_peer().unwrap();
    let place = friends.queue_pair(1).expose(&weights).unwrap();
    assert_eq!(friends.read(0, place).unwrap(), b"secret");

    for side in [0, 1] {
        let mut strangers = rig();
        strangers.connect(&rdma).unwrap();
        assert_eq!(strangers.read(side, place), None);
        let failure = strangers.queue_pair(side).failure().unwrap().to_string();
        // siw just hangs up. rxe gives a status, which must come with its place.
        let in_words =
            failure.contains(" port 1 (GID ") && failure.contains("READ ended with \"remote");
        assert!(in_words || failure == "closed by the peer", "{failure}");
    }
    assert_eq!(friends.read(0, place).unwrap(), b"secret");
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_device_that_refuses_the_inline_length_with_or_without_a_reason_is_asked_for_less() {
    let rdma = Rdma::open().unwrap();
    for errno in [libc::EINVAL, 0] {
        QUEUE_PAIR_REFUSAL.set(Some(errno));
        Rig::new(rdma.local_host().unwrap()).unwrap().connect(&rdma).unwrap();
        assert_eq!(QUEUE_PAIR_REFUSAL.get(), None);
    }
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn each_call_that_fails_is_named_and_leaks_nothing() {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let census = || {
        let objects = ["mr", "pd", "cq", "qp", "cm_id"].map(|kind| {
            let arguments = ["resource", "show", kind, "pid"];
            let listing = Command::new("rdma").args(arguments).args(thread.file_name()).output();
            let listing = listing.unwrap();
            assert!(listing.status.success());
            listing.stdout.lines().count()
        });
        (objects, std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    let rdma = Rdma::open().unwrap();
    let address = rdma.local_host().unwrap();
    let connect = || {
        let mut rig = Rig::new(address)?;
        rig.connect(&rdma)?;
        rig.channels.iter_mut().try_for_each(RdmaChannel::trust_peer)?;
        Ok::<_, Disconnect>(rig)
    };
    let while_open = connect().map(|_rig| census()).unwrap();
    let before = census();
    assert_eq!(while_open.0[0], before.0[0] + 2, "the census must see the two rings");

    let mut failed = Vec::new();
    loop {
        SABOTAGE.set(Ok(failed.len()));
        let outcome = connect().map(drop);
        let Err(call) = SABOTAGE.replace(Ok(usize::MAX)) else { break outcome.unwrap() };
        let text = outcome.expect_err(call).to_string();
        assert!(text.contains(&format!("{call} failed: Operation not supported")), "{text}");
        failed.push(call);
    }
    for call in ["rdma_listen", "ibv_reg_mr", "ibv_create_qp", "rdma_connect", "rdma_accept"] {
        assert!(failed.contains(&call), "{call} is not among {failed:?}");
    }
    assert_eq!(census(), before);
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_path_that_passes_no_data_fails_with_device_port_gid_and_status() {
    if std::env::var("RDMA_VM_PROVIDER").is_ok_and(|provider| provider == "siw") {
        return io::Write::write_all(&mut io::stderr(), b"skipped: iWARP has no GIDs\n").unwrap();
    }
    let rdma = Rdma::open().unwrap();
    let mut rig = Rig::new(rdma.local_host().unwrap()).unwrap();
    rig.connect(&rdma).unwrap();
    rig.queue_pair(1).go_deaf();
    rig.channels[0].send(Message::default()).unwrap();
    let failure =
        rig.run_until(|rig| rig.channels[0].flush().map(|_| false)).unwrap_err().to_string();
    for words in [" port 1 (GID ", "retry counter exceeded", "no data passes"] {
        assert!(failure.contains(words), "{failure}");
    }
}
