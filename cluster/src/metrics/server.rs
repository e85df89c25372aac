//! Serves one request on each connection, all from one thread that never blocks on a peer.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use outrigger_transport::Setting;

use super::http::{Endpoint, MAX_REQUEST, Response, ResponseKind};
use crate::Failure;

const METRICS_PORT: Setting = Setting("metrics_port");
const HOST: Setting = Setting("host");
const NICS: Setting = Setting("nics");

const LISTENERS: Token = Token(0);
/// The most open connections. A new one evicts the oldest that is not being sent metrics, or else
/// the oldest of all.
const MAX_SCRAPES: usize = 32;
/// How long a connection may stay open.
const DEADLINE: Duration = Duration::from_secs(10);
/// This many connections are accepted at a time, and then none for `ACCEPT_PAUSE`. A flood then takes
/// little of a core that the job needs.
const ACCEPT_BURST: usize = 8;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// The least time between two warnings about a missing or wrong token.
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// The most bytes that a peer may send, including a body, which is ignored.
const MAX_RECEIVED: usize = 8 * MAX_REQUEST;

/// The HTTP server of the metrics port, with limits that keep a flood from harming the job.
pub struct MetricsServer {
    poll: Poll,
    listeners: Vec<TcpListener>,
    endpoint: Endpoint,
    /// The open connections by poll token. Tokens only grow, so the oldest comes first.
    scrapes: BTreeMap<usize, Scrape>,
    last_token: usize,
    /// Whether a listener's backlog may hold a connection.
    may_accept: bool,
    next_accept: Instant,
    next_warning: Instant,
}

/// One accepted connection, with its request so far and its response.
struct Scrape {
    stream: TcpStream,
    address: SocketAddr,
    deadline: Instant,
    received: Vec<u8>,
    response: Option<Response>,
    /// The bytes of the response that have been written.
    sent: usize,
}

impl MetricsServer {
    /// Binds every address, all on the port that the first address gets.
    pub fn bind(addresses: &[SocketAddr], endpoint: Endpoint) -> Result<Self, Failure> {
        let poll = Poll::new().map_err(Failure::cannot("create a poller"))?;
        let (mut listeners, mut port) = (Vec::new(), None);
        for address in addresses {
            let address = SocketAddr::new(address.ip(), port.unwrap_or(address.port()));
            let bound = TcpListener::bind(address).and_then(|mut listener| {
                poll.registry().register(&mut listener, LISTENERS, Interest::READABLE)?;
                port = Some(listener.local_addr()?.port());
                Ok(listener)
            });
            listeners.push(bound.map_err(|cause| cannot_listen(address, &cause))?);
        }
        let now = Instant::now();
        Ok(Self {
            poll,
            listeners,
            endpoint,
            scrapes: BTreeMap::new(),
            last_token: LISTENERS.0,
            may_accept: false,
            next_accept: now,
            next_warning: now,
        })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.iter().filter_map(|listener| listener.local_addr().ok()).collect()
    }

    /// Serves until the process ends. A failure here ends the metrics, and not the job.
    pub fn run(mut self) {
        let mut events = Events::with_capacity(2 * MAX_SCRAPES);
        loop {
            let deadline = self.scrapes.values().next().map(|oldest| oldest.deadline);
            let until =
                deadline.into_iter().chain(self.may_accept.then_some(self.next_accept)).min();
            let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
            if let Err(error) = self.poll.poll(&mut events, timeout)
                && error.kind() != ErrorKind::Interrupted
            {
                tracing::error!("no more metrics are served: cannot poll: {error}");
                return;
            }
            let now = Instant::now();
            for event in &events {
                self.may_accept |= event.token() == LISTENERS;
                self.serve(event.token().0, now);
            }
            self.scrapes.retain(|_, scrape| now < scrape.deadline);
            if self.may_accept && now >= self.next_accept {
                self.accept(now);
            }
        }
    }

    fn accept(&mut self, now: Instant) {
        self.next_accept = now + ACCEPT_PAUSE;
        self.may_accept = false;
        for listener in 0..self.listeners.len() {
            if !self.accept_burst(listener, now) {
                self.may_accept = true;
            }
        }
    }

    /// Returns whether the listener's backlog is empty. Only then is a new event promised, and not
    /// after another error, such as a lack of descriptors.
    fn accept_burst(&mut self, listener: usize, now: Instant) -> bool {
        for _ in 0..ACCEPT_BURST {
            match self.listeners[listener].accept() {
                Ok((stream, address)) => self.admit(stream, address, now),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(_) => {}
            }
        }
        false
    }

    /// Registers a new connection, after evicting another if the server is full.
    fn admit(&mut self, mut stream: TcpStream, address: SocketAddr, now: Instant) {
        if self.scrapes.len() >= MAX_SCRAPES {
            let waiting = self.scrapes.iter().find(|(_, scrape)| !scrape.is_being_served());
            let (&evicted, _) = waiting.or(self.scrapes.first_key_value()).expect("it is full");
            self.scrapes.remove(&evicted);
        }
        self.last_token += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        if self.poll.registry().register(&mut stream, Token(self.last_token), interest).is_ok() {
            let (deadline, received) = (now + DEADLINE, Vec::new());
            let scrape = Scrape { stream, address, deadline, received, response: None, sent: 0 };
            self.scrapes.insert(self.last_token, scrape);
        }
    }

    /// Drives the connection with this poll token, and closes it once it is done or has failed.
    fn serve(&mut self, token: usize, now: Instant) {
        let Some(scrape) = self.scrapes.get_mut(&token) else { return };
        let had_response = scrape.response.is_some();
        let result = scrape.exchange(&self.endpoint);
        let kind = scrape.response.as_ref().map(|response| response.kind);
        if !had_response && kind == Some(ResponseKind::Unauthorized) && now >= self.next_warning {
            self.next_warning = now + WARNING_PERIOD;
            tracing::warn!(
                "refused metrics to {}; give it the token that `outrigger token --metrics` prints",
                scrape.address
            );
        }
        if !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.scrapes.remove(&token);
        }
    }
}

impl Scrape {
    fn is_being_served(&self) -> bool {
        self.response.as_ref().is_some_and(|response| {
            response.kind == ResponseKind::Served && self.sent < response.bytes.len()
        })
    }

    /// Reads the request and writes the response, until the peer hangs up or a call would block.
    fn exchange(&mut self, endpoint: &Endpoint) -> io::Result<()> {
        while self.response.is_none() {
            self.read()?;
            self.response = endpoint.respond(&self.received);
        }
        let response = &self.response.as_ref().expect("the loop above sets it").bytes;
        while self.sent < response.len() {
            self.sent += self.stream.write(&response[self.sent..])?;
            if self.sent == response.len() {
                self.stream.shutdown(Shutdown::Write)?;
            }
        }
        // Closing with unread input would reset the connection, and could lose the response.
        loop {
            self.read()?;
        }
    }

    fn read(&mut self) -> io::Result<()> {
        let mut buffer = [0; MAX_REQUEST];
        let len = self.stream.read(&mut buffer)?;
        self.received.extend(&buffer[..len]);
        let is_over = len == 0 || self.received.len() > MAX_RECEIVED;
        if is_over { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

pub fn cannot_listen(address: impl Display, cause: &io::Error) -> Failure {
    let remedy = match cause.kind() {
        ErrorKind::AddrInUse | ErrorKind::PermissionDenied => {
            format!("choose another {METRICS_PORT}")
        }
        _ => format!("give {HOST} one of this machine's addresses, or use {NICS}"),
    };
    Failure::usage(format_args!("cannot serve metrics on {address}: {cause}; {remedy}"))
}
