//! Serves one request on each connection, all from one thread that never blocks on a client.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

use super::cannot_listen;
use super::http::{MAX_REQUEST, Outcome, Response, Site};
use outrigger_cluster::Failure;

const LISTENERS: Token = Token(0);
/// A new one pushes out the oldest, and first those that are not being sent metrics.
const MAX_CLIENTS: usize = 32;
/// For a client's whole visit.
const DEADLINE: Duration = Duration::from_secs(10);
/// So many connections are accepted at a time, and then none for `ACCEPT_PAUSE`. A flood then takes
/// little of a core that the job needs.
const ACCEPT_BURST: usize = 8;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// What a client may send in all, a body that nobody reads included.
const MAX_RECEIVED: usize = 8 * MAX_REQUEST;

pub struct Server {
    poll: Poll,
    listeners: Vec<TcpListener>,
    site: Site,
    /// By their tokens, and so the oldest first.
    clients: BTreeMap<usize, Client>,
    last_token: usize,
    may_accept: bool,
    next_accept: Instant,
    next_warning: Instant,
}

struct Client {
    stream: TcpStream,
    address: SocketAddr,
    deadline: Instant,
    received: Vec<u8>,
    response: Option<Response>,
    sent: usize,
}

impl Server {
    /// All on the port that the first one gets.
    pub fn bind(addresses: &[SocketAddr], site: Site) -> Result<Self, Failure> {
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
            site,
            clients: BTreeMap::new(),
            last_token: LISTENERS.0,
            may_accept: false,
            next_accept: now,
            next_warning: now,
        })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.iter().filter_map(|listener| listener.local_addr().ok()).collect()
    }

    /// A failure here ends the metrics, and not the job.
    pub fn run(mut self) {
        let mut events = Events::with_capacity(2 * MAX_CLIENTS);
        loop {
            let deadline = self.clients.values().next().map(|oldest| oldest.deadline);
            let until =
                deadline.into_iter().chain(self.may_accept.then_some(self.next_accept)).min();
            let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    return tracing::error!("no more metrics are served: cannot poll: {error}");
                }
                _ => {}
            }
            let now = Instant::now();
            for event in &events {
                self.may_accept |= event.token() == LISTENERS;
                self.serve(event.token().0, now);
            }
            self.clients.retain(|_, client| now < client.deadline);
            if self.may_accept && now >= self.next_accept {
                self.accept(now);
            }
        }
    }

    fn accept(&mut self, now: Instant) {
        (self.may_accept, self.next_accept) = (false, now + ACCEPT_PAUSE);
        for listener in 0..self.listeners.len() {
            let mut outcomes = (0..ACCEPT_BURST).map(|_| {
                let (stream, address) = self.listeners[listener].accept()?;
                self.admit(stream, address, now)
            });
            // After any other error, such as a lack of descriptors, no new event is promised.
            let is_drained =
                outcomes.any(|it| it.is_err_and(|it| it.kind() == ErrorKind::WouldBlock));
            self.may_accept |= !is_drained;
        }
    }

    fn admit(
        &mut self,
        mut stream: TcpStream,
        address: SocketAddr,
        now: Instant,
    ) -> io::Result<()> {
        if self.clients.len() >= MAX_CLIENTS {
            let least_worth =
                self.clients.iter().min_by_key(|(_, client)| client.is_being_served());
            let token = least_worth.map_or(0, |(token, _)| *token);
            self.clients.remove(&token);
        }
        self.last_token += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut stream, Token(self.last_token), interest)?;
        let (deadline, received) = (now + DEADLINE, Vec::new());
        let client = Client { stream, address, deadline, received, response: None, sent: 0 };
        self.clients.insert(self.last_token, client);
        Ok(())
    }

    fn serve(&mut self, token: usize, now: Instant) {
        let Some(client) = self.clients.get_mut(&token) else { return };
        let (had_response, result) = (client.response.is_some(), client.exchange(&self.site));
        let outcome = client.response.as_ref().map(|response| response.outcome);
        if !had_response && outcome == Some(Outcome::Unauthorized) && now >= self.next_warning {
            self.next_warning = now + WARNING_PERIOD;
            tracing::warn!(
                "refused metrics to {}; give it the token that `outrigger token --metrics` prints",
                client.address
            );
        }
        if !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.clients.remove(&token);
        }
    }
}

impl Client {
    fn is_being_served(&self) -> bool {
        self.response.as_ref().is_some_and(|response| {
            response.outcome == Outcome::Served && self.sent < response.bytes.len()
        })
    }

    /// Goes on until the visit is over, or it would block.
    fn exchange(&mut self, site: &Site) -> io::Result<()> {
        while self.response.is_none() {
            self.read()?;
            self.response = site.respond(&self.received);
        }
        while let Some(rest @ [_, ..]) = self.response.as_ref().map(|it| &it.bytes[self.sent..]) {
            let (written, is_all) = self.stream.write(rest).map(|it| (it, it == rest.len()))?;
            self.sent += written;
            if is_all {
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
