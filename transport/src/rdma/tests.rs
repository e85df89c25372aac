//! Tests on a device that reach below the public API. `ci/rdma-test` runs them.

use std::io::BufRead;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::protocol::{Completion, RemoteAddress, Wire};
use super::verbs::fault_injection::{FAIL_NEXT, FAULT_PLAN, FaultPlan};
use super::*;
use crate::{Message, Pool, Received};

/// A listener and both ends of its connections, on one poller.
struct Loopback {
    poll: Poll,
    listener: RdmaListener,
    /// For each connection, the dialling end and then the accepted end. A token is an index.
    channels: Vec<RdmaChannel>,
}

fn open() -> Rdma {
    Rdma::open(&TransportSettings::default()).unwrap()
}

impl Loopback {
    fn new(rdma: &Rdma) -> Result<Self, Disconnect> {
        let (poll, mut listener) = (Poll::new()?, rdma.bind((Ipv4Addr::LOCALHOST, 0).into())?);
        poll.registry().register(&mut listener, Token(usize::MAX), Interest::READABLE)?;
        Ok(Self { poll, listener, channels: Vec::new() })
    }

    /// Adds two ends, and waits until a message has passed between them over TCP.
    fn connect_untrusted(&mut self, rdma: &Rdma) -> Result<(), Disconnect> {
        let dialler = self.channels.len();
        self.add(rdma.dial(self.listener.address())?)?;
        self.run_until(|loopback| match loopback.listener.next()? {
            Some((channel, _)) => Ok(loopback.add(channel).map(|()| true)?),
            None => Ok(false),
        })?;
        self.pass(dialler, Message::default())
    }

    /// Adds two ends, and waits until a message has passed between them over RDMA.
    fn connect(&mut self, rdma: &Rdma) -> Result<(), Disconnect> {
        let dialler = self.channels.len();
        self.connect_untrusted(rdma)?;
        self.channels[dialler..].iter_mut().try_for_each(RdmaChannel::trust_peer)?;
        self.pass(dialler, Message::default())
    }

    /// Sends a message from one end, and waits until the other has it.
    fn pass(&mut self, from: usize, message: Message) -> Result<(), Disconnect> {
        self.channels[from].send(message).unwrap();
        let mut has_arrived = false;
        self.run_until(|loopback| {
            for end in [from, from ^ 1] {
                let channel = &mut loopback.channels[end];
                while let Some(received) = channel.receive()? {
                    match received {
                        Received::Head { body_len, .. } => {
                            channel.land(vec![Pool::new().take(body_len as usize).unwrap()])
                        }
                        Received::Body(_) => has_arrived = true,
                        Received::Activity => {}
                    }
                }
                channel.flush()?;
            }
            Ok(has_arrived && loopback.channels[from].flush()?)
        })
    }

    fn add(&mut self, mut channel: RdmaChannel) -> io::Result<()> {
        self.poll.registry().register(
            &mut channel,
            Token(self.channels.len()),
            Interest::READABLE,
        )?;
        self.channels.push(channel);
        Ok(())
    }

    /// Passes on the events that come within `timeout`, and returns their tokens.
    fn wait(&mut self, timeout: Duration) -> Vec<usize> {
        let mut events = Events::with_capacity(64);
        self.poll.poll(&mut events, Some(timeout)).unwrap();
        for event in &events {
            if let Some(channel) = self.channels.get_mut(event.token().0) {
                channel.notify(event.into());
            }
        }
        events.iter().map(|event| event.token().0).collect()
    }

    fn run_until(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Result<bool, Disconnect>,
    ) -> Result<(), Disconnect> {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !done(self)? {
            self.wait(deadline.checked_duration_since(Instant::now()).expect("stuck"));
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
            queue_pair.poll(true, &mut done);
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

fn run(command: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// How many RDMA objects of one kind, such as `qp`, this thread has made.
fn count(kind: &str) -> usize {
    let thread = rustix::thread::gettid().as_raw_nonzero();
    run(&format!("rdma resource show {kind} pid {thread}")).lines().count()
}

/// The software device's kind, if the test runs in `ci/rdma-vm`, and so may change the interfaces.
fn vm_provider() -> Option<String> {
    std::env::var("RDMA_VM_PROVIDER").ok()
}

fn skip(reason: &str) {
    io::Write::write_all(&mut io::stderr(), format!("skipped: {reason}\n").as_bytes()).unwrap();
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_peer_that_is_not_trusted_has_nothing_on_the_card() {
    let rdma = open();
    let objects = || ["qp", "mr", "cm_id"].map(count);
    let (mut loopback, before) = (Loopback::new(&rdma).unwrap(), objects());
    loopback.connect_untrusted(&rdma).unwrap();
    assert_eq!(objects(), before);

    // The dialler goes ahead as if it had proved the token. Its endpoint is then a mere message.
    loopback.channels[0].trust_peer().unwrap();
    loopback
        .run_until(|loopback| {
            loopback.channels[0].flush()?;
            Ok(matches!(loopback.channels[1].receive()?, Some(Received::Head { .. })))
        })
        .unwrap();
    assert!(loopback.channels[1].queue_pair.is_none());
    assert_eq!(count("qp"), before[0] + 1);
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn connections_share_a_completion_queue_and_peeking_raises_no_events() {
    let rdma = open();
    let (mut loopback, before) = (Loopback::new(&rdma).unwrap(), count("cq"));
    (0..4).for_each(|_| loopback.connect(&rdma).unwrap());
    assert_eq!(count("cq"), before + 1);

    // The first connection has watched the queue for the others.
    loopback.channels.drain(..2).for_each(drop);
    for (token, channel) in loopback.channels.iter_mut().enumerate() {
        loopback.poll.registry().reregister(channel, Token(token), Interest::READABLE).unwrap();
    }
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut events = 0;
    for round in 0..50 {
        loopback.channels.iter_mut().for_each(|channel| _ = channel.peek());
        loopback.channels[4].send(Message::default()).unwrap();
        loop {
            loopback.channels[4].flush().unwrap();
            loopback.channels.iter_mut().for_each(|channel| _ = channel.peek().unwrap());
            match loopback.channels[5].receive().unwrap() {
                Some(Received::Head { .. }) => loopback.channels[5].land(Vec::new()),
                Some(Received::Body(_)) => break,
                _ => assert!(Instant::now() < deadline, "stuck in round {round}"),
            }
        }
        let raised = loopback.wait(Duration::ZERO).len();
        events += if round == 0 { 0 } else { raised };
    }
    assert!(events <= 1, "{events} events, though the queue was armed only before the peeks");

    loopback.channels.iter_mut().for_each(|channel| _ = channel.resume_events());
    loopback.pass(3, Message::default()).unwrap();
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_growing_pool_gets_registered_blocks_ahead_of_their_use() {
    const LEN: usize = 128 << 10;
    let (rdma, pool) = (open(), Pool::new());
    let mut loopback = Loopback::new(&rdma).unwrap();
    loopback.connect(&rdma).unwrap();
    let (before, mut log) = (count("mr"), Vec::new());
    for step in 1..=12 {
        log.push(pool.take(LEN).unwrap().freeze());
        loopback.queue_pair(0).expose(log.last().unwrap()).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while step >= 4 && pool.wants_spare(LEN * (step / 4)) {
            assert!(Instant::now() < deadline, "no spare block after step {step}");
            std::thread::yield_now();
        }
    }
    // This thread has registered only the first four, and one spare block is left.
    assert_eq!((count("mr") - before, pool.allocated_bytes()), (4, 13 * LEN));
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn connections_are_dealt_over_two_devices_and_a_port_that_goes_down_is_logged() {
    static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    struct Log;
    impl io::Write for Log {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            LOG.lock().unwrap().write(line)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let Some(provider) = vm_provider() else { return skip("it adds a device to the host") };
    tracing::subscriber::set_global_default(tracing_subscriber::fmt().with_writer(|| Log).finish())
        .unwrap();
    run(&format!(
        "ip link add rdma1 mtu 1500 type dummy; ip address add 198.51.100.1/24 dev rdma1
         ip link set rdma1 up; rdma link add second type {provider} netdev rdma1"
    ));
    let rdma = open();
    let mut loopback = Loopback::new(&rdma).unwrap();
    (0..2).for_each(|_| loopback.connect(&rdma).unwrap());
    let devices = [0, 1, 2, 3].map(|end| loopback.queue_pair(end).port.device.clone());
    assert!(
        devices[0] == devices[1] && devices[1] != devices[2] && devices[2] == devices[3],
        "{devices:?}"
    );
    for from in 0..4 {
        let body = vec![Pool::new().take(100_000).unwrap().freeze()];
        loopback.pass(from, Message::new(Vec::new(), body)).unwrap();
    }
    drop(loopback);

    run("ip link set rdma1 down");
    let deadline = Instant::now() + Duration::from_secs(60);
    let log = || String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned();
    while !log().contains("second port 1 is down") {
        assert!(Instant::now() < deadline, "{}", log());
        std::thread::yield_now();
    }
    assert!(
        log().contains("RDMA uses second port 1 (") && log().contains("Gb/s, MTU 1024"),
        "{}",
        log()
    );
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_device_that_refuses_the_inline_length_with_or_without_a_reason_is_asked_for_less() {
    let rdma = open();
    for errno in [libc::EINVAL, 0] {
        FAIL_NEXT.set(Some(("ibv_create_qp", errno)));
        Loopback::new(&rdma).unwrap().connect(&rdma).unwrap();
        assert_eq!(FAIL_NEXT.get(), None);
    }
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn queues_that_meet_the_locked_memory_limit_name_it() {
    let rdma = open();
    let limit = getrlimit(Resource::Memlock);
    let finite = Rlimit { current: limit.current.or(Some(1 << 40)), ..limit };
    setrlimit(Resource::Memlock, finite).unwrap();
    for call in ["ibv_create_cq", "ibv_create_qp"] {
        FAIL_NEXT.set(Some((call, libc::ENOMEM)));
        match Loopback::new(&rdma).unwrap().connect(&rdma) {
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
    let rdma = open();
    let mut loopback = Loopback::new(&rdma).unwrap();
    loopback.connect(&rdma).unwrap();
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
    let count_objects = || {
        let objects = ["mr", "pd", "cq", "qp", "cm_id"].map(count);
        (objects, std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    let rdma = open();
    let connect = || {
        let mut loopback = Loopback::new(&rdma)?;
        loopback.connect(&rdma)?;
        Ok::<_, Disconnect>(loopback)
    };
    let while_open = connect().map(|_loopback| count_objects()).unwrap();
    let before = count_objects();
    assert_eq!(while_open.0[0], before.0[0] + 4, "the count must see the packet memory");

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
    for call in ["ibv_query_port", "ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "ibv_modify_qp"]
    {
        assert!(failed.contains(&call), "{call} is not among {failed:?}");
    }
    assert_eq!(count_objects(), before);
}

#[test]
#[ignore = "needs an RDMA device: run ci/rdma-test"]
fn a_path_that_passes_no_data_fails_with_device_port_gid_and_status() {
    if vm_provider().is_some_and(|provider| provider == "siw") {
        return skip("iWARP has no GIDs");
    }
    let rdma = open();
    let mut loopback = Loopback::new(&rdma).unwrap();
    loopback.connect(&rdma).unwrap();
    loopback.queue_pair(1).drop_all_packets();
    loopback.channels[0].send(Message::default()).unwrap();
    let failure = loopback
        .run_until(|loopback| {
            loopback.channels[0].flush().and(loopback.channels[0].receive()).map(|_| false)
        })
        .unwrap_err()
        .to_string();
    for words in [" port 1 (GID ", "retry counter exceeded", "no data passes"] {
        assert!(failure.contains(words), "{failure}");
    }
}
