//! Streams of bytes that behave like sockets: windows, delays, partial transfers, edges and resets.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use mio::event::Source;
use mio::{Interest, Registry, Token};
use outrigger_transport::{
    Channel, Disconnect, Error, Listener, Readiness, Stream, StreamChannel, Transport,
};

use super::rng::SeededRng;

/// Names a process. It is never reused.
pub type Pid = usize;

const READABLE: Readiness = Readiness { readable: true, writable: false, closed: false };
const WRITABLE: Readiness = Readiness { readable: false, writable: true, closed: false };
const CLOSED: Readiness = Readiness { readable: true, writable: true, closed: true };

/// A handle to the simulated network, which all processes share.
#[derive(Clone)]
pub struct Network(Arc<Mutex<NetworkState>>);

/// Every connection and listening port of the simulated network.
pub struct NetworkState {
    pub now: Instant,
    rng: SeededRng,
    /// The most bytes on their way to one end, or unread there.
    window: usize,
    longest_delay: Duration,
    /// Endpoints `2n` and `2n + 1` are the two ends of one connection.
    ends: BTreeMap<usize, Endpoint>,
    next_end: usize,
    ports: BTreeMap<u16, ListeningPort>,
    /// Readiness events that have yet to be handed to their processes.
    pub events: Vec<(Pid, Token, Readiness)>,
    pub partial_writes: u64,
}

/// One end of a connection, with the bytes that travel towards it.
#[derive(Default)]
struct Endpoint {
    /// The process that is told of readiness, and the token that it registered.
    watcher: Option<(Pid, Token)>,
    in_flight: VecDeque<u8>,
    unread: VecDeque<u8>,
    /// When the next bytes, or the close of the connection, arrive here.
    due: Option<Instant>,
    /// Whether the process at this end has closed its socket.
    is_dropped: bool,
    /// Whether a fault has broken the connection.
    is_cut: bool,
    /// Whether the close of the connection has arrived here.
    has_seen_close: bool,
}

/// A port that a process listens on, with the endpoints that it has yet to accept.
#[derive(Default)]
struct ListeningPort {
    watcher: Option<(Pid, Token)>,
    backlog: VecDeque<usize>,
}

impl Network {
    pub fn new(now: Instant, rng: SeededRng, window: usize, longest_delay: Duration) -> Self {
        let (ends, ports, events) = Default::default();
        Self(Arc::new(Mutex::new(NetworkState {
            now,
            rng,
            window,
            longest_delay,
            ends,
            next_end: 0,
            ports,
            events,
            partial_writes: 0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, NetworkState> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn transport_of(&self, pid: Pid) -> Arc<dyn Transport> {
        Arc::new(ProcessTransport { network: self.clone(), pid })
    }
}

impl NetworkState {
    pub fn arrivals(&self) -> impl Iterator<Item = (usize, Instant)> {
        self.ends.iter().filter_map(|(&id, end)| Some((id, end.due?)))
    }

    pub fn deliver(&mut self, id: usize) {
        let is_peer_gone = self.is_peer_gone(id);
        let end = self.ends.get_mut(&id).unwrap();
        let len = end.in_flight.len();
        let len = if len > 0 && self.rng.one_in(6) { self.rng.within(1..=len) } else { len };
        end.unread.extend(end.in_flight.drain(..len));
        end.due = None;
        end.has_seen_close = end.in_flight.is_empty() && (end.is_cut || is_peer_gone);
        let (has_more, readiness) =
            (!end.in_flight.is_empty(), if end.has_seen_close { CLOSED } else { READABLE });
        self.signal(id, readiness);
        if has_more {
            self.schedule(id);
        }
    }

    /// Breaks a connection. Each end finds out in its own time, and until then hears nothing.
    pub fn cut(&mut self, longest_silence: Duration) -> bool {
        let live: Vec<_> = self
            .ends
            .iter()
            .filter(|(_, end)| !end.is_cut && !end.is_dropped)
            .map(|(&id, _)| id)
            .collect();
        let Some(id) = self.rng.pick(&live) else { return false };
        for id in [id, id ^ 1] {
            let end = self.ends.get_mut(&id).unwrap();
            end.is_cut = true;
            end.in_flight.truncate(self.rng.within(0..=end.in_flight.len()));
            let silence =
                if self.rng.one_in(4) { longest_silence } else { self.rng.delay(longest_silence) };
            end.due = Some(self.now + silence);
        }
        true
    }

    pub fn flip_a_bit(&mut self) -> bool {
        let busy: Vec<_> = self
            .ends
            .iter()
            .filter(|(_, end)| !end.in_flight.is_empty())
            .map(|(&id, _)| id)
            .collect();
        let Some(id) = self.rng.pick(&busy) else { return false };
        let bytes = &mut self.ends.get_mut(&id).unwrap().in_flight;
        let at = self.rng.below(bytes.len());
        bytes[at] ^= 1 << self.rng.below(8);
        true
    }

    /// Holds back the bytes on their way to one end.
    pub fn delay(&mut self, by: Duration) -> bool {
        let arrivals: Vec<_> = self.arrivals().collect();
        let Some((id, due)) = self.rng.pick(&arrivals) else { return false };
        self.ends.get_mut(&id).unwrap().due = Some(due + by);
        true
    }

    fn is_peer_gone(&self, id: usize) -> bool {
        self.ends[&(id ^ 1)].is_dropped
    }

    fn schedule(&mut self, id: usize) {
        let due = self.now + self.rng.delay(self.longest_delay);
        self.ends.get_mut(&id).unwrap().due.get_or_insert(due);
    }

    fn signal(&mut self, id: usize, readiness: Readiness) {
        if let Some((pid, token)) = self.ends[&id].watcher {
            self.events.push((pid, token, readiness));
        }
    }

    /// Closes an endpoint. The bytes that it has written may still arrive at the other end.
    fn drop_end(&mut self, id: usize) {
        if self.is_peer_gone(id) {
            self.ends.retain(|other, _| other / 2 != id / 2);
        } else {
            self.ends.insert(id, Endpoint { is_dropped: true, ..Endpoint::default() });
            self.schedule(id ^ 1);
        }
    }
}

/// The transport through which one process dials and listens on the simulated network.
struct ProcessTransport {
    network: Network,
    pid: Pid,
}

/// A process's socket on the simulated network. Dropping it closes the connection or the port.
struct Socket {
    network: Network,
    pid: Pid,
    role: SocketRole,
}

/// What a socket stands for: an endpoint by its id, or a listening port by its number.
#[derive(Clone, Copy)]
enum SocketRole {
    Stream(usize),
    Listener(u16),
}

impl fmt::Debug for ProcessTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}", self.pid)
    }
}

impl Transport for ProcessTransport {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        let state = &mut *self.network.lock();
        let port = state
            .ports
            .get_mut(&peer.port())
            .ok_or(io::Error::from(ErrorKind::ConnectionRefused))?;
        let id = state.next_end;
        state.next_end += 2;
        state.ends.extend([(id, Endpoint::default()), (id + 1, Endpoint::default())]);
        port.backlog.push_back(id + 1);
        state.events.extend(port.watcher.map(|(pid, token)| (pid, token, READABLE)));
        Ok(Box::new(StreamChannel::new(Socket {
            network: self.network.clone(),
            pid: self.pid,
            role: SocketRole::Stream(id),
        })))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        assert!(
            self.network.lock().ports.insert(address.port(), ListeningPort::default()).is_none()
        );
        Ok(Box::new(Socket {
            network: self.network.clone(),
            pid: self.pid,
            role: SocketRole::Listener(address.port()),
        }))
    }

    fn local_host(&self) -> Result<IpAddr, Error> {
        Ok(Ipv4Addr::LOCALHOST.into())
    }
}

impl Listener for Socket {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let id =
            self.network.lock().ports.get_mut(&self.address().port()).unwrap().backlog.pop_front();
        let socket = id.map(|id| Socket {
            network: self.network.clone(),
            pid: self.pid,
            role: SocketRole::Stream(id),
        });
        // Every trainer seems to be on another host, so that shards send it staged chunks.
        let peer = (Ipv4Addr::new(192, 0, 2, 1), 1).into();
        Ok(socket.map(|socket| (Box::new(StreamChannel::new(socket)) as _, peer)))
    }

    fn address(&self) -> SocketAddr {
        let SocketRole::Listener(port) = self.role else { unreachable!() };
        (Ipv4Addr::LOCALHOST, port).into()
    }
}

impl Stream for Socket {
    fn short_means_would_block(&self) -> bool {
        true
    }
}

impl Read for Socket {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(target)])
    }

    fn read_vectored(&mut self, targets: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (SocketRole::Stream(id), mut state) = (self.role, self.network.lock()) else {
            unreachable!()
        };
        let window = state.window;
        let end = state.ends.get_mut(&id).unwrap();
        match (end.unread.is_empty(), end.has_seen_close, end.is_cut) {
            (true, false, _) => return Err(ErrorKind::WouldBlock.into()),
            (true, true, true) => return Err(ErrorKind::ConnectionReset.into()),
            _ => {}
        }
        let was_full = end.unread.len() + end.in_flight.len() == window;
        let len = (&*end.unread.make_contiguous()).read_vectored(targets)?;
        end.unread.drain(..len);
        if was_full {
            state.signal(id ^ 1, WRITABLE);
        }
        Ok(len)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (SocketRole::Stream(id), mut state) = (self.role, self.network.lock()) else {
            unreachable!()
        };
        let (window, offered) = (state.window, slices.iter().map(|slice| slice.len()).sum());
        if state.ends[&id].has_seen_close {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let peer_end = state.ends.get_mut(&(id ^ 1)).unwrap();
        if peer_end.is_dropped || peer_end.is_cut {
            return Ok(offered);
        }
        let len = offered.min(window - peer_end.unread.len() - peer_end.in_flight.len());
        if len == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        peer_end.in_flight.extend(slices.iter().flat_map(|slice| slice.iter()).take(len));
        state.partial_writes += u64::from(len < offered);
        state.schedule(id ^ 1);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Source for Socket {
    fn register(&mut self, _: &Registry, token: Token, _: Interest) -> io::Result<()> {
        let (watcher, mut state) = (Some((self.pid, token)), self.network.lock());
        match self.role {
            SocketRole::Listener(port) => state.ports.get_mut(&port).unwrap().watcher = watcher,
            SocketRole::Stream(id) => {
                state.ends.get_mut(&id).unwrap().watcher = watcher;
                if state.ends[&id].has_seen_close {
                    state.signal(id, CLOSED);
                }
            }
        }
        Ok(())
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interest: Interest,
    ) -> io::Result<()> {
        self.register(registry, token, interest)
    }

    fn deregister(&mut self, _: &Registry) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut state = self.network.lock();
        match self.role {
            SocketRole::Stream(id) => state.drop_end(id),
            SocketRole::Listener(port) => {
                for id in state.ports.remove(&port).unwrap().backlog {
                    state.drop_end(id);
                }
            }
        }
    }
}
