//! Collects samples from the hosts whose links are soaked: this process, or servers elsewhere.

use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Options, Poller, Pool};

use super::probe_thread::{LEASE, ProbeThread};
use crate::protocol::{ControlReply, ControlRequest, LinkSample, SoakRequest};
use crate::server_link::{ServerEvent, ServerLink};
use crate::{Error, Machine};

/// One host of a soak, as the coordinating process sees it: the source of the samples of all links
/// that the host dials.
pub struct SoakHost {
    pub name: String,
    /// The next request for samples.
    request: SoakRequest,
    location: ProbeLocation,
    /// Whether the host's last samples have arrived.
    pub is_done: bool,
    /// How long the host has sent nothing because its lease had run out.
    pub paused: Duration,
    /// When the host's samples last arrived.
    last_samples: Option<Instant>,
}

/// Where a host's probes run.
enum ProbeLocation {
    /// In this process.
    Local(ProbeThread),
    /// In a bench server.
    Remote(Box<RemoteProbes>),
}

/// The control connection to a bench server that runs a host's probes.
struct RemoteProbes {
    server: ServerLink,
    machine: Option<Machine>,
    /// Whether the server's welcome has arrived on the current connection.
    has_welcome: bool,
    /// Whether a request for samples awaits its reply on the current connection.
    is_request_pending: bool,
    /// Why the server refused the last request.
    refusal: Option<String>,
}

impl SoakHost {
    /// Starts probes in this process.
    pub fn local(request: SoakRequest, options: &Options) -> Result<Self, Error> {
        let location = ProbeLocation::Local(ProbeThread::start(&request, options)?);
        Ok(Self::new(Machine::here().host, request, location))
    }

    /// Dials the bench server at `address`, which will run the probes. `index` is the link's token
    /// in `poller`.
    pub fn remote(
        address: &Address,
        request: SoakRequest,
        options: &Options,
        poller: &Poller,
        index: usize,
    ) -> Self {
        let mut options = options.clone();
        // Keep dialling the server until the soak ends.
        options.reconnect_timeout = Duration::MAX;
        let server = ServerLink::new(address, &options, poller, index, Pool::new());
        let remote = RemoteProbes {
            server,
            machine: None,
            has_welcome: false,
            is_request_pending: false,
            refusal: None,
        };
        Self::new(address.to_string(), request, ProbeLocation::Remote(Box::new(remote)))
    }

    fn new(name: String, request: SoakRequest, location: ProbeLocation) -> Self {
        Self { name, request, location, is_done: false, paused: Duration::ZERO, last_samples: None }
    }

    pub fn peers(&self) -> impl Iterator<Item = String> {
        self.request.peers.iter().map(|(host, port)| Address::new(host, *port).to_string())
    }

    /// The description of a remote host, once its welcome has arrived.
    pub fn machine(&self) -> Option<&Machine> {
        let ProbeLocation::Remote(remote) = &self.location else { return None };
        remote.machine.as_ref()
    }

    /// Why a remote host cannot be asked for samples now, if it cannot.
    pub fn problem(&self) -> Option<String> {
        let ProbeLocation::Remote(remote) = &self.location else { return None };
        remote.server.link.outage().map(ToString::to_string).or_else(|| remote.refusal.clone())
    }

    /// Whether a request for samples awaits its reply.
    pub fn is_request_pending(&self) -> bool {
        matches!(&self.location, ProbeLocation::Remote(remote) if remote.is_request_pending)
    }

    pub fn link(&mut self) -> Option<&mut transport::Link> {
        let ProbeLocation::Remote(remote) = &mut self.location else { return None };
        Some(&mut remote.server.link)
    }

    /// Asks for samples. Local probes return them at once, and a server's come from
    /// [`poll`](Self::poll).
    pub fn request_samples(
        &mut self,
        seconds: f64,
        is_ending: bool,
    ) -> Result<Option<Vec<LinkSample>>, Error> {
        if self.is_done {
            return Ok(None);
        }
        self.request.seconds = seconds;
        self.request.is_ending = is_ending;
        match &mut self.location {
            ProbeLocation::Local(probes) => {
                let samples = probes.take_samples(is_ending);
                Ok(Some(self.accept(samples)))
            }
            ProbeLocation::Remote(remote) => {
                if remote.has_welcome && !remote.is_request_pending {
                    remote.is_request_pending =
                        remote.server.send_control(&ControlRequest::Soak(self.request.clone()))?;
                }
                Ok(None)
            }
        }
    }

    /// Drives the connection to a remote host, and returns any samples that have arrived. Call
    /// until `None`. Fails if the server has another token, or too low a limit on message sizes.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Vec<LinkSample>>, Error> {
        let ProbeLocation::Remote(remote) = &mut self.location else { return Ok(None) };
        while let Some(event) = remote.server.poll(now)? {
            match event {
                ServerEvent::Connected { .. } => {}
                ServerEvent::Lost(cause) => {
                    remote.has_welcome = false;
                    remote.is_request_pending = false;
                    tracing::warn!(
                        "lost touch with {}: {cause}; its samples will come late",
                        self.name
                    );
                }
                ServerEvent::Data(..) => remote.server.reject(now),
                ServerEvent::Control(reply) => {
                    let was_pending = std::mem::take(&mut remote.is_request_pending);
                    match *reply {
                        ControlReply::Welcome(welcome) => {
                            let size = self.request.traffic.size;
                            Error::check_size(remote.server.link.peer(), size, welcome.max_size)?;
                            remote.machine = Some(welcome.machine);
                            remote.has_welcome = true;
                        }
                        ControlReply::Failed(problem) if was_pending => {
                            remote.refusal = Some(problem)
                        }
                        ControlReply::Samples(samples)
                            if was_pending && samples.len() == self.request.peers.len() =>
                        {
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
                        _ => remote.server.reject(now),
                    }
                }
            }
        }
        Ok(None)
    }

    /// Records why a server cannot be used. The server's next samples clear the record.
    pub fn record_refusal(&mut self, error: Error) {
        if let ProbeLocation::Remote(remote) = &mut self.location {
            remote.refusal = Some(error.to_string());
        }
    }

    /// Moves on to the next round, now that this round's `samples` have arrived.
    fn accept(&mut self, samples: Vec<LinkSample>) -> Vec<LinkSample> {
        self.request.round += 1;
        self.is_done = samples.iter().all(|sample| sample.is_done);
        samples
    }
}
