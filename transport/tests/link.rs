//! Links, servers and the blocking wrappers on real sockets: redialling, deadlines and
//! unauthenticated peers.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::*;

fn options() -> Options {
    let mut options = Options::new(TransportKind::Tcp.open().unwrap(), "echo");
    options.reconnect_timeout = Duration::from_secs(60);
    options
}

/// A random loopback address, so that no other test can take a stopped server's port.
fn private_address() -> Address {
    let [a, b, c, ..] = options().incarnation.to_le_bytes();
    Address::new(format!("127.{}.{b}.{}", a | 1, c % 250 + 1), 0)
}

/// An echo server on a thread of its own, which stops when this is dropped.
struct Echo {
    address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Echo {
    fn start(address: &Address, options: &Options) -> Self {
        let mut server = blocking::Server::bind(address, options).unwrap();
        server.set_max_body(1 << 20);
        let (address, stop) = (server.address(), Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        let serve = move || {
            while !stopped.load(Ordering::Relaxed) {
                if let Some((client, message)) =
                    server.receive_within(Duration::from_millis(10)).unwrap()
                {
                    server.send(client, message).unwrap();
                }
            }
        };
        Self { address, stop, thread: Some(thread::spawn(serve)) }
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

/// A link with a poller of its own.
struct Dialler {
    link: Link,
    poller: Poller,
}

impl Dialler {
    fn new(address: Address, options: &Options) -> Self {
        let poller = Poller::new().unwrap();
        Self {
            link: Link::new("the peer".into(), address, options, &poller, Token(0), Instant::now()),
            poller,
        }
    }

    fn next_within(&mut self, limit: Duration) -> Result<Option<Event>, Error> {
        let deadline = Instant::now() + limit;
        while let now = Instant::now()
            && now < deadline
        {
            if let Some(event) = self.link.poll(now)? {
                return Ok(Some(event));
            }
            let until = self.link.wake_at().map_or(deadline, |due| due.min(deadline));
            self.poller.wait(Some(until), &mut self.link)?;
        }
        Ok(None)
    }

    fn next(&mut self) -> Result<Event, Error> {
        Ok(self.next_within(Duration::from_secs(60))?.expect("an event"))
    }

    fn connected(&mut self) -> u64 {
        match self.next().unwrap() {
            Event::Connected { incarnation } => incarnation,
            other => panic!("{other:?}"),
        }
    }
}

/// TCP, with a name service that the test controls.
#[derive(Debug)]
struct FakeNames(Mutex<Vec<SocketAddr>>);

impl Transport for FakeNames {
    fn name(&self) -> &'static str {
        "fake names"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        options().transport.connect(peer)
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        options().transport.listen(address)
    }

    fn local_host(&self) -> Result<IpAddr, Error> {
        options().transport.local_host()
    }

    fn resolve(&self, _: &Address) -> Lookup {
        Lookup::ready(Ok(self.0.lock().unwrap().clone()))
    }
}

fn assert_echoes(client: &mut blocking::Client) {
    let body = client.pool().copy(&[7u8; 100_000]).unwrap();
    client.send(Message::new(b"head".to_vec(), vec![body])).unwrap();
    let reply = client.receive().unwrap();
    assert!(reply.head() == b"head" && *reply.body()[0] == [7; 100_000]);
}

#[test]
fn names_work_for_listening_and_for_dialling() {
    let echo = Echo::start(&Address::new("localhost", 0), &options());
    assert_echoes(
        &mut blocking::Client::connect(&Address::new("localhost", echo.address.port()), &options())
            .unwrap(),
    );
}

#[test]
fn ipv6_works_where_the_host_has_it() {
    if TcpListener::bind("[::1]:0").is_err() {
        let _ = writeln!(io::stderr(), "skipped: this host has no IPv6 loopback");
        return;
    }
    let echo = Echo::start(&"[::1]:0".parse().unwrap(), &options());
    assert_echoes(&mut blocking::Client::connect(&echo.address.into(), &options()).unwrap());
}

#[test]
fn a_name_is_looked_up_again_at_each_reconnection_and_all_its_addresses_are_tried() {
    let (before, after) = (options(), options());
    let echo = Echo::start(&private_address(), &before);
    let (old, names) = (echo.address, Arc::new(FakeNames(Mutex::new(vec![echo.address]))));
    let mut dialler = Dialler::new(Address::new("node7", 1), &Options::new(names.clone(), "echo"));
    assert_eq!(dialler.connected(), before.incarnation);

    drop(echo);
    assert!(matches!(dialler.next().unwrap(), Event::Lost { .. }));
    let moved = Echo::start(&private_address(), &after);
    *names.0.lock().unwrap() = vec![old, moved.address];
    assert_eq!(dialler.connected(), after.incarnation);
}

#[test]
fn a_restarted_server_gets_its_port_back_at_once_and_its_client_hears_of_the_loss_once() {
    let echo = Echo::start(&private_address(), &options());
    let address = echo.address.into();
    let mut client = blocking::Client::connect(&address, &options()).unwrap();
    drop(echo);
    let _echo = Echo::start(&address, &options());
    assert!(matches!(client.receive(), Err(Error::Lost { .. })));
    assert_echoes(&mut client);
}

#[test]
fn a_connection_that_ends_for_lack_of_something_is_not_dialled_again() {
    let echo = Echo::start(&private_address(), &options());
    let mut dialler = Dialler::new(echo.address.into(), &options());
    dialler.connected();
    dialler.link.reconnect(Disconnect::Unavailable("raise `ulimit -l`".into()), Instant::now());
    assert!(matches!(dialler.next(), Ok(Event::Lost { .. })));
    assert_eq!(dialler.next().unwrap_err().to_string(), "raise `ulimit -l`");
}

#[test]
fn redialling_backs_off_with_jitter_and_gives_up_at_the_deadline() {
    let attempts = |incarnation| {
        let mut options = Options::new(Arc::new(FakeNames(Mutex::default())), "echo");
        (options.incarnation, options.reconnect_timeout) = (incarnation, Duration::from_secs(30));
        let (start, poller) = (Instant::now(), Poller::new().unwrap());
        let mut link = Link::new(
            "the peer".into(),
            Address::new("node7", 1),
            &options,
            &poller,
            Token(0),
            start,
        );
        let mut times = vec![start];
        let error = loop {
            match link.poll(*times.last().unwrap()) {
                Ok(_) => times.push(link.wake_at().unwrap()),
                Err(error) => break error.to_string(),
            }
        };
        assert!(
            error.starts_with("the peer unreachable for 30.") && error.contains("no address"),
            "{error}"
        );
        times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect::<Vec<_>>()
    };
    let delays = attempts(1);
    let mut waited = 0;
    for (delay, least) in
        delays.iter().zip([5, 10, 20, 40, 80, 160].into_iter().chain(std::iter::repeat(250)))
    {
        // After ten seconds the delays are four times as long, but for the last.
        let allowed = match waited {
            ..9900 => least..=2 * least,
            10_000..28_000 => 1000..=2000,
            _ => least..=2000,
        };
        assert!(allowed.contains(delay), "{delays:?}");
        waited += delay;
    }
    assert_eq!(delays, attempts(1));
    assert_ne!(delays, attempts(2));
}

#[test]
fn heartbeats_keep_an_idle_link_and_their_absence_ends_it() {
    let mut options = options();
    (options.heartbeat, options.silence_timeout) =
        (Duration::from_millis(10), Duration::from_secs(1));
    let poller = Poller::new().unwrap();
    let mut server = Server::bind(&private_address(), &options, &poller, Instant::now()).unwrap();
    let mut dialler = Dialler::new(server.address().into(), &options);
    // One thread and one made-up clock drive both, so that a busy machine changes nothing.
    let mut now = Instant::now();
    let mut run = |server: Option<&mut Server>, turns| {
        let (mut server, mut events) = (server, Vec::new());
        for _ in 0..turns {
            now += Duration::from_millis(10);
            let readiness = Readiness { readable: true, writable: true, closed: false };
            if let Some(server) = &mut server {
                server.notify(Token(1), readiness);
                while server.poll(now).is_some() {}
            }
            dialler.link.notify(readiness);
            events.extend(dialler.link.poll(now).unwrap());
        }
        events
    };
    assert!(matches!(run(Some(&mut server), 1000)[..], [Event::Connected { .. }]));
    assert!(matches!(run(None, 110)[..], [Event::Lost { cause: Disconnect::Silent(_), .. }]));
}

#[test]
fn a_listener_that_stays_silent_or_hangs_up_is_named_with_the_cause() {
    let mut options = options();
    options.reconnect_timeout = Duration::from_millis(200);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().into();
    let error = Dialler::new(address, &options).next().unwrap_err().to_string();
    assert!(error.contains("no handshake within 1.0s"), "{error}");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().into();
    thread::spawn(move || {
        for mut stream in listener.incoming().take(100).flatten() {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n");
        }
    });
    let error = Dialler::new(address, &options).next().unwrap_err().to_string();
    assert!(error.contains("not an Outrigger frame"), "{error}");
}

#[test]
fn a_wrong_token_or_job_is_refused_at_once() {
    let mut right = options();
    (right.secret, right.job) = (Some(Secret::new("right")), "ads".into());
    let echo = Echo::start(&private_address(), &right);
    for (token, job, words) in
        [("wrong", "ads", "the tokens differ"), ("right", "news", r#"job "ads", not "news""#)]
    {
        let mut wrong = options();
        (wrong.secret, wrong.job) = (Some(Secret::new(token)), job.into());
        let error = Dialler::new(echo.address.into(), &wrong).next().unwrap_err();
        assert!(
            error.to_string().contains(words) && error.severity() == Severity::Usage,
            "{error}"
        );
    }
    assert_echoes(&mut blocking::Client::connect(&echo.address.into(), &right).unwrap());
}

#[test]
fn listening_beyond_loopback_takes_a_token_and_a_taken_port_is_named() {
    let bind = |address: &Address| {
        blocking::Server::bind(address, &options()).map(drop).unwrap_err().to_string()
    };
    assert!(bind(&Address::new("0.0.0.0", 0)).contains("OUTRIGGER_TOKEN"));
    let echo = Echo::start(&private_address(), &options());
    let error = bind(&echo.address.into());
    assert!(
        error.contains(&echo.address.to_string()) && error.contains("already in use"),
        "{error}"
    );
}

#[test]
fn a_server_listens_on_one_port_at_each_of_its_hosts_and_at_no_other() {
    let [first, second, third] = [(); 3].map(|()| private_address());
    let mut several = options();
    several.more_hosts = [&second, &first].map(|address| address.host().parse().unwrap()).into();
    let echo = Echo::start(&first, &several);
    for host in [first.host(), second.host()] {
        let address = Address::new(host, echo.address.port());
        assert_echoes(&mut blocking::Client::connect(&address, &options()).unwrap());
    }
    assert!(TcpStream::connect((third.host(), echo.address.port())).is_err());

    several.more_hosts = vec![[0, 0, 0, 0].into()];
    let error = blocking::Server::bind(&first, &several).map(drop).unwrap_err().to_string();
    assert!(error.starts_with("0.0.0.0:0 is open to other hosts"), "{error}");
}

fn is_dropped(mut stream: TcpStream) -> bool {
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream
        .read(&mut [0])
        .map_or_else(|error| error.kind() == io::ErrorKind::ConnectionReset, |len| len == 0)
}

#[test]
fn unauthenticated_peers_are_dropped_and_hold_up_no_one() {
    let mut short_timeout = options();
    short_timeout.silence_timeout = Duration::from_secs(2);
    let echo = Echo::start(&private_address(), &short_timeout);
    let mut client = blocking::Client::connect(&echo.address.into(), &options()).unwrap();
    let unauthenticated = [&b""[..], b"abc", b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"]
        .map(|bytes| {
            TcpStream::connect(echo.address).unwrap().write_all(bytes).unwrap();
            let mut lingering = TcpStream::connect(echo.address).unwrap();
            lingering.write_all(bytes).unwrap();
            lingering
        });
    assert_echoes(&mut client);
    assert!(unauthenticated.into_iter().all(is_dropped));
    assert_echoes(&mut client);
}

#[test]
fn a_flood_of_connections_evicts_the_oldest_pending_one_and_not_a_client() {
    let mut long_timeout = options();
    long_timeout.silence_timeout = Duration::from_secs(600);
    let echo = Echo::start(&private_address(), &long_timeout);
    let mut client = blocking::Client::connect(&echo.address.into(), &options()).unwrap();
    let mut flood: Vec<_> = (0..257).map(|_| TcpStream::connect(echo.address).unwrap()).collect();
    assert!(is_dropped(flood.remove(0)));
    assert_echoes(&mut client);
    assert_echoes(&mut blocking::Client::connect(&echo.address.into(), &options()).unwrap());
}

#[test]
fn a_body_over_the_limit_ends_only_its_connection() {
    let echo = Echo::start(&private_address(), &options());
    let mut client = blocking::Client::connect(&echo.address.into(), &options()).unwrap();
    let body = client.pool().take_zeroed((1 << 20) + 1).unwrap().freeze();
    let outcome = client.send(Message::new(Vec::new(), vec![body])).and_then(|()| client.receive());
    assert!(matches!(outcome, Err(Error::Lost { .. })), "{outcome:?}");
    assert_echoes(&mut client);
}
