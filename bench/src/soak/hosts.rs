//! Collects samples from the hosts whose links are soaked: this process, or servers elsewhere.

use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Options, Poller, Pool};

use super::probes::{LEASE, Probes};
use crate::line::{Line, News};
use crate::protocol::{Answer, Ask, Order, Sample};
use crate::{Error, Machine};

/// The end that dials some links.
pub struct Host {
    pub name: String,
    order: Order,
    place: Place,
    /// Whether its last samples have come.
    pub is_done: bool,
    /// How long it has sent nothing because its lease had run out.
    pub paused: Duration,
    last_samples: Option<Instant>,
}

enum Place {
    Here(Probes),
    There(Box<Remote>),
}

struct Remote {
    line: Line,
    machine: Option<Machine>,
    /// Whether the present connection has its welcome, and whether it carries our order.
    is_welcome: bool,
    is_asked: bool,
    /// Why it did not take the last order.
    refusal: Option<String>,
}

impl Host {
    pub fn here(order: Order, options: &Options) -> Result<Self, Error> {
        let place = Place::Here(Probes::start(&order, options)?);
        Ok(Self::new(Machine::here().host, order, place))
    }

    /// `index` is its token in `poller`.
    pub fn there(
        address: &Address,
        order: Order,
        options: &Options,
        poller: &Poller,
        index: usize,
    ) -> Self {
        let mut options = options.clone();
        // It is dialled until the soak ends.
        options.reconnect_timeout = Duration::MAX;
        let line = Line::new(address, &options, poller, index, Pool::new());
        let remote =
            Remote { line, machine: None, is_welcome: false, is_asked: false, refusal: None };
        Self::new(address.to_string(), order, Place::There(Box::new(remote)))
    }

    fn new(name: String, order: Order, place: Place) -> Self {
        Self { name, order, place, is_done: false, paused: Duration::ZERO, last_samples: None }
    }

    pub fn peers(&self) -> impl Iterator<Item = String> {
        self.order.peers.iter().map(|(host, port)| Address::new(host, *port).to_string())
    }

    /// A server's, once it has said.
    pub fn machine(&self) -> Option<&Machine> {
        let Place::There(remote) = &self.place else { return None };
        remote.machine.as_ref()
    }

    /// Why it cannot be asked now.
    pub fn problem(&self) -> Option<String> {
        let Place::There(remote) = &self.place else { return None };
        remote.line.link.outage().map(ToString::to_string).or_else(|| remote.refusal.clone())
    }

    /// Whether samples are on their way.
    pub fn is_asked(&self) -> bool {
        matches!(&self.place, Place::There(remote) if remote.is_asked)
    }

    pub fn link(&mut self) -> Option<&mut transport::Link> {
        let Place::There(remote) = &mut self.place else { return None };
        Some(&mut remote.line.link)
    }

    /// This process's samples come at once, and a server's from [`poll`](Self::poll).
    pub fn ask(&mut self, seconds: f64, is_ending: bool) -> Result<Option<Vec<Sample>>, Error> {
        (self.order.seconds, self.order.is_ending) = (seconds, is_ending);
        match &mut self.place {
            _ if self.is_done => {}
            Place::Here(probes) => {
                let samples = probes.take(is_ending);
                return Ok(Some(self.accept(samples)));
            }
            Place::There(remote) if remote.is_welcome && !remote.is_asked => {
                remote.is_asked = remote.line.ask(&Ask::Soak(self.order.clone()))?;
            }
            Place::There(_) => {}
        }
        Ok(None)
    }

    /// Call it until `None`. It fails for a server that has another token or too low a limit.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Vec<Sample>>, Error> {
        let Place::There(remote) = &mut self.place else { return Ok(None) };
        while let Some(news) = remote.line.poll(now)? {
            match news {
                News::Connected { .. } => {}
                News::Lost(cause) => {
                    (remote.is_welcome, remote.is_asked) = (false, false);
                    tracing::warn!(
                        "lost touch with {}: {cause}; its samples will come late",
                        self.name
                    );
                }
                News::Reply(..) => remote.line.reject(now),
                News::Answer(answer) => match (*answer, std::mem::take(&mut remote.is_asked)) {
                    (Answer::Welcome(welcome), _) => {
                        let size = self.order.traffic.size;
                        Error::check_size(remote.line.link.peer(), size, welcome.max_size)?;
                        (remote.machine, remote.is_welcome) = (Some(welcome.machine), true);
                    }
                    (Answer::Failed(problem), true) => remote.refusal = Some(problem),
                    (Answer::Samples(samples), true) if samples.len() == self.order.peers.len() => {
                        remote.refusal = None;
                        let earlier = self.last_samples.replace(now).unwrap_or(now);
                        if let Some(pause) = (now - earlier).checked_sub(LEASE) {
                            tracing::warn!(
                                "{} sent nothing for {pause:.1?}, while it was not asked",
                                self.name
                            );
                            self.paused += pause;
                        }
                        return Ok(Some(self.accept(samples)));
                    }
                    _ => remote.line.reject(now),
                },
            }
        }
        Ok(None)
    }

    /// Notes why a server cannot be used, for as long as that lasts.
    pub fn blame(&mut self, error: Error) {
        if let Place::There(remote) = &mut self.place {
            remote.refusal = Some(error.to_string());
        }
    }

    fn accept(&mut self, samples: Vec<Sample>) -> Vec<Sample> {
        self.order.round += 1;
        self.is_done = samples.iter().all(|sample| sample.is_done);
        samples
    }
}
