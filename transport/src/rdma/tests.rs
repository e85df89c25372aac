//! Tests on a device that reach below the public API. `ci/rdma-test` runs them.

use std::io::BufRead;
use std::process::Command;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::protocol::{Completion, RemoteAddress, Wire};
use super::verbs::fault_injection::{FAIL_NEXT, FAULT_PLAN, FaultPlan, LAX_VENDOR};
use super::*;
use crate::{Message, Pool, Readiness, Received};

/// A listener and both ends of one connection to it, on one poller.
struct Loopback {
    poll: Poll,
    listener: RdmaListener,
    /// The dialling end, and then the accepted end.
    channels: Vec<RdmaChannel>,
}

impl Loopback {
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
        self.run_until(|loopback| {
            loopback.channels[0].flush()?;
            if let Some((channel, _)) = loopback.listener.next()? {
                loopback.add(channel)?;
            }
            let Some(accepted) = loopback.channels.get_mut(1) else { return Ok(false) };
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
    fn read(&mut self, side: usize, from: RemoteAddress) -> Option<Vec<u8>> {
        self.queue_pair(side).read(Pool::new().take(6).unwrap(), from);
        let (mut done, mut fetched) = (Vec::new(), None);
        let finished = |loopback: &mut Self| {
            let queue_pair = loopback.queue_pair(side);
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
    assert_only_a_trusted_peer_reads();
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_card_that_ignores_access_flags_keeps_an_untrusted_peer_out_too() {
    const INTEL: u32 = 0x8086;
    LAX_VENDOR.set(Some(INTEL));
    assert_only_a_trusted_peer_reads();
}

fn assert_only_a_trusted_peer_reads() {
    let rdma = Rdma::open().unwrap();
    let loopback = || Loopback::new(rdma.local_host().unwrap()).unwrap();
    let weights = Pool::new().copy(b"secret").unwrap();

    let mut trusted = loopback();
    trusted.connect(&rdma).unwrap();
    trusted.channels[1].trust_peer().unwrap();
    let remote_address = trusted.queue_pair(1).expose(&weights).unwrap();
    assert_eq!(trusted.read(0, remote_address).unwrap(), b"secret");

    for side in [0, 1] {
        let mut untrusted = loopback();
        untrusted.connect(&rdma).unwrap();
        assert_eq!(untrusted.read(side, remote_address), None);
        let failure = untrusted.queue_pair(side).failure().unwrap().to_string();
        // siw just hangs up. rxe gives a status, which must come with its port and GID.
        let is_explained =
            failure.contains(" port 1 (GID ") && failure.contains("READ ended with \"remote");
        assert!(is_explained || failure == "closed by the peer", "{failure}");
    }
    assert_eq!(trusted.read(0, remote_address).unwrap(), b"secret");
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_device_that_refuses_the_inline_length_with_or_without_a_reason_is_asked_for_less() {
    let rdma = Rdma::open().unwrap();
    for errno in [libc::EINVAL, 0] {
        FAIL_NEXT.set(Some(("ibv_create_qp", errno)));
        Loopback::new(rdma.local_host().unwrap()).unwrap().connect(&rdma).unwrap();
        assert_eq!(FAIL_NEXT.get(), None);
    }
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn queues_that_meet_the_locked_memory_limit_name_it() {
    let rdma = Rdma::open().unwrap();
    let limit = getrlimit(Resource::Memlock);
    let finite = Rlimit { current: limit.current.or(Some(1 << 40)), ..limit };
    setrlimit(Resource::Memlock, finite).unwrap();
    for call in ["ibv_create_cq", "ibv_create_qp"] {
        FAIL_NEXT.set(Some((call, libc::ENOMEM)));
        match Loopback::new(rdma.local_host().unwrap()).unwrap().connect(&rdma) {
            Err(Disconnect::Unavailable(text)) => {
                assert!(text.contains(call) && text.contains("ulimit -l"), "{text}");
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_block_whose_deregistration_fails_is_never_reused() {
    let rdma = Rdma::open().unwrap();
    let mut loopback = Loopback::new(rdma.local_host().unwrap()).unwrap();
    loopback.connect(&rdma).unwrap();
    loopback.channels[1].trust_peer().unwrap();
    // A block of this size comes from the heap, which would hand it out again at once.
    let block_of = |byte: u8| Pool::new().copy(&[byte; 16 << 10]).unwrap();
    let exposed = block_of(1);
    let address = loopback.queue_pair(1).expose(&exposed).unwrap();

    FAIL_NEXT.set(Some(("ibv_dereg_mr", libc::EBUSY)));
    drop(exposed);
    assert_eq!(FAIL_NEXT.get(), None);
    let _later_blocks = [2; 8].map(block_of);
    assert_eq!(loopback.read(0, address).unwrap(), [1; 6]);
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn each_call_that_fails_is_named_and_leaks_nothing() {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let count_objects = || {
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
        let mut loopback = Loopback::new(address)?;
        loopback.connect(&rdma)?;
        loopback.channels.iter_mut().try_for_each(RdmaChannel::trust_peer)?;
        Ok::<_, Disconnect>(loopback)
    };
    let while_open = connect().map(|_loopback| count_objects()).unwrap();
    let before = count_objects();
    assert_eq!(while_open.0[0], before.0[0] + 2, "the count must see the two rings");

    let mut failed = Vec::new();
    loop {
        FAULT_PLAN.set(FaultPlan::FailAfter(failed.len()));
        let outcome = connect().map(drop);
        let FaultPlan::Failed(call) = FAULT_PLAN.replace(FaultPlan::Off) else {
            outcome.unwrap();
            break;
        };
        let text = outcome.expect_err(call).to_string();
        assert!(text.contains(&format!("{call} failed: Operation not supported")), "{text}");
        failed.push(call);
    }
    for call in ["rdma_listen", "ibv_reg_mr", "ibv_create_qp", "rdma_connect", "rdma_accept"] {
        assert!(failed.contains(&call), "{call} is not among {failed:?}");
    }
    assert_eq!(count_objects(), before);
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_path_that_passes_no_data_fails_with_device_port_gid_and_status() {
    if std::env::var("RDMA_VM_PROVIDER").is_ok_and(|provider| provider == "siw") {
        io::Write::write_all(&mut io::stderr(), b"skipped: iWARP has no GIDs\n").unwrap();
        return;
    }
    let rdma = Rdma::open().unwrap();
    let mut loopback = Loopback::new(rdma.local_host().unwrap()).unwrap();
    loopback.connect(&rdma).unwrap();
    loopback.queue_pair(1).drop_all_packets();
    loopback.channels[0].send(Message::default()).unwrap();
    let failure = loopback
        .run_until(|loopback| loopback.channels[0].flush().map(|_| false))
        .unwrap_err()
        .to_string();
    for words in [" port 1 (GID ", "retry counter exceeded", "no data passes"] {
        assert!(failure.contains(words), "{failure}");
    }
}
