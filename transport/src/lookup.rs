//! Looks host names up without blocking the caller.
//!
//! The system's resolver can block for a long time, so background threads call it. A host name
//! takes one thread however many links ask for it, so a name that hangs delays no other name. Only
//! when `MAX_THREADS` different names are being looked up at once does a further name wait its
//! turn. An answer is reused for a second, so links that keep redialling do not flood the name service.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use crate::Address;
use crate::sync::lock;

/// The limit on the threads of a [`Resolver`].
const MAX_THREADS: usize = 32;

/// How long the answer for a name, or its failure, is reused.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);

static SYSTEM_RESOLVER: Resolver = Resolver::new(|host| Address::new(host, 0).resolve());

/// The result of looking up one name. It is set once, and read by every [`Lookup`] of that name.
type SharedResult = Arc<OnceLock<Result<Vec<SocketAddr>, Arc<io::Error>>>>;

/// A name lookup that may still be running, from [`Transport::resolve`](crate::Transport::resolve).
#[derive(Debug)]
pub struct Lookup {
    result: SharedResult,
    /// The port to give each address of the result. `None` if the addresses have their ports.
    port: Option<u16>,
}

impl Lookup {
    /// A lookup that already has its answer.
    pub fn ready(answer: io::Result<Vec<SocketAddr>>) -> Self {
        Self { result: Arc::new(OnceLock::from(answer.map_err(Arc::new))), port: None }
    }

    /// Starts to ask the system's resolver, unless the host is an IP address.
    pub(crate) fn system(address: &Address) -> Self {
        match address.host().parse::<IpAddr>() {
            Ok(ip) => Self::ready(Ok(vec![SocketAddr::new(ip, address.port())])),
            Err(_) => SYSTEM_RESOLVER.start(address),
        }
    }

    /// The addresses that were found, or `None` while the lookup is running.
    pub(crate) fn poll(&self) -> Option<io::Result<Vec<SocketAddr>>> {
        let mut addresses = match self.result.get()? {
            Ok(addresses) => addresses.clone(),
            Err(error) => return Some(Err(io::Error::new(error.kind(), error.clone()))),
        };
        if let Some(port) = self.port {
            for address in &mut addresses {
                address.set_port(port);
            }
        }
        Some(Ok(addresses))
    }
}

/// Runs a blocking lookup function on a bounded number of threads, which end when they are idle.
struct Resolver {
    resolve: fn(&str) -> io::Result<Vec<SocketAddr>>,
    work: Mutex<ResolverWork>,
}

/// The lookups of a [`Resolver`].
struct ResolverWork {
    /// The id of the process that started the threads. A forked child inherits no threads.
    process: u32,
    threads: usize,
    /// The host names that are queued or being looked up, each with the place for its result.
    unfinished: BTreeMap<String, SharedResult>,
    /// The recent answers, each with the time at which it came.
    finished: BTreeMap<String, (Instant, SharedResult)>,
    /// The host names that no thread has taken yet, oldest first.
    queue: VecDeque<String>,
}

impl ResolverWork {
    const fn new(process: u32) -> Self {
        Self {
            process,
            threads: 0,
            unfinished: BTreeMap::new(),
            finished: BTreeMap::new(),
            queue: VecDeque::new(),
        }
    }
}

impl Resolver {
    const fn new(resolve: fn(&str) -> io::Result<Vec<SocketAddr>>) -> Self {
        Self { resolve, work: Mutex::new(ResolverWork::new(0)) }
    }

    /// Starts to look up the address's host, or joins the unfinished or recent lookup of that host.
    fn start(&'static self, address: &Address) -> Lookup {
        let (host, port) = (address.host(), Some(address.port()));
        let mut work = lock(&self.work);
        if work.process != process::id() {
            *work = ResolverWork::new(process::id());
        }
        work.finished.retain(|_, (answered_at, _)| answered_at.elapsed() < ANSWER_LIFETIME);
        let recent = work.finished.get(host).map(|(_, result)| result);
        if let Some(result) = recent.or(work.unfinished.get(host)) {
            return Lookup { result: result.clone(), port };
        }
        if work.threads < MAX_THREADS {
            match thread::Builder::new().name("resolver".into()).spawn(|| self.drain_queue()) {
                Ok(_) => work.threads += 1,
                Err(error) => return Lookup::ready(Err(error)),
            }
        }
        let result = SharedResult::default();
        work.unfinished.insert(host.to_owned(), result.clone());
        work.queue.push_back(host.to_owned());
        Lookup { result, port }
    }

    /// The body of a thread: looks up queued names until none is left.
    fn drain_queue(&self) {
        let mut work = lock(&self.work);
        while let Some(host) = work.queue.pop_front() {
            drop(work);
            let found = (self.resolve)(&host).map_err(Arc::new);
            work = lock(&self.work);
            let result = work.unfinished.remove(&host).expect("a queued name is unfinished");
            result.set(found).expect("only one thread takes a queued name");
            work.finished.insert(host, (Instant::now(), result));
        }
        work.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    /// A name service in which names that start with `hangs` fail, but only once `gate` is free.
    fn fake_resolve(host: &str, gate: &Mutex<()>) -> io::Result<Vec<SocketAddr>> {
        if host.starts_with("hangs") {
            drop(lock(gate));
            return Err(io::Error::other("no such host"));
        }
        Ok(vec![([127, 0, 0, 7], 0).into()])
    }

    fn wait_for<T>(poll: impl Fn() -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(value) = poll() {
                return value;
            }
            assert!(Instant::now() < deadline, "the wait timed out");
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn a_name_that_hangs_on_many_ports_delays_no_other_name() {
        static GATE: Mutex<()> = Mutex::new(());
        static RESOLVER: Resolver = Resolver::new(|host| fake_resolve(host, &GATE));
        let closed_gate = lock(&GATE);
        let hanging: Vec<_> =
            (0..100).map(|port| RESOLVER.start(&Address::new("hangs", port))).collect();

        let other = RESOLVER.start(&Address::new("node7", 80));
        assert_eq!(wait_for(|| other.poll()).unwrap(), ["127.0.0.7:80".parse().unwrap()]);
        assert!(hanging.iter().all(|lookup| lookup.poll().is_none()));

        drop(closed_gate);
        for lookup in hanging {
            assert_eq!(wait_for(|| lookup.poll()).unwrap_err().to_string(), "no such host");
        }
    }

    #[test]
    fn a_name_is_looked_up_again_only_after_a_second() {
        static LOOKUPS: AtomicU32 = AtomicU32::new(0);
        static RESOLVER: Resolver = Resolver::new(|_| {
            LOOKUPS.fetch_add(1, Ordering::Relaxed);
            Err(io::Error::other("no such host"))
        });
        let start = Instant::now();
        wait_for(|| {
            let lookup = RESOLVER.start(&Address::new("node7", 80));
            wait_for(|| lookup.poll()).unwrap_err();
            (LOOKUPS.load(Ordering::Relaxed) == 2).then_some(())
        });
        assert!(start.elapsed() >= Duration::from_secs(1));
    }

    #[test]
    fn threads_are_bounded_and_end_when_every_name_has_its_answer() {
        static GATE: Mutex<()> = Mutex::new(());
        static RESOLVER: Resolver = Resolver::new(|host| fake_resolve(host, &GATE));
        let closed_gate = lock(&GATE);
        let lookups: Vec<_> =
            (0..100).map(|n| RESOLVER.start(&Address::new(format!("hangs{n}"), 80))).collect();
        assert_eq!(lock(&RESOLVER.work).threads, 32);

        drop(closed_gate);
        for lookup in lookups {
            assert!(wait_for(|| lookup.poll()).is_err());
        }
        wait_for(|| (lock(&RESOLVER.work).threads == 0).then_some(()));
    }

    #[test]
    fn a_forked_child_does_not_wait_for_the_threads_of_its_parent() {
        *lock(&SYSTEM_RESOLVER.work) = ResolverWork {
            threads: MAX_THREADS,
            unfinished: [("localhost".into(), SharedResult::default())].into(),
            ..ResolverWork::new(process::id() + 1)
        };
        let lookup = Lookup::system(&Address::new("localhost", 9));
        let found = wait_for(|| lookup.poll()).unwrap();
        assert!(found[0].ip().is_loopback() && found[0].port() == 9, "{found:?}");
    }
}
