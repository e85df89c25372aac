//! The background threads with which a server tests its own paths to other servers, when a client
//! asks it to.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use mio::Waker;
use outrigger_transport::{ConnectionId, Options};

use crate::protocol::{
    BurstRequest, BurstResult, ControlReply, LinkSample, SoakRequest, StreamConfig,
};
use crate::soak::{LEASE, ProbeThread};
use crate::stopper::StopOnDrop;
use crate::throughput::Streams;
use crate::{Error, Stopper};

/// How long a soak's counts are kept after the last request. A soak outlives its client's
/// connection, which the network under test may break, and only pauses when its [`LEASE`] ends.
const RETENTION: Duration = Duration::from_secs(3600);
const MAX_SOAKS: usize = 16;
/// How long a burst tries to reach its target. The client has reached that server already, so it is
/// up.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The bursts and soaks that one port runs for its clients.
pub struct Workers {
    options: Options,
    max_size: u64,
    /// Wakes the port's thread when a burst has ended.
    waker: Arc<Waker>,
    burst_threads: BTreeMap<ConnectionId, BurstThread>,
    /// The channel on which burst threads hand their replies to the port's thread.
    reply_sender: Sender<(ConnectionId, ControlReply)>,
    replies: Receiver<(ConnectionId, ControlReply)>,
    /// The soaks, by [`SoakRequest::id`].
    soaks: BTreeMap<u64, HostedSoak>,
}

/// A handle to the thread that runs one client's bursts. Dropping the handle ends the thread.
struct BurstThread {
    requests: SyncSender<BurstRequest>,
    _stop: StopOnDrop,
}

/// This server's part of a soak that a client coordinates.
struct HostedSoak {
    /// `None` once all probes are done.
    probes: Option<ProbeThread>,
    /// When the client last asked for samples, which renews the lease.
    asked_at: Instant,
    /// The last round and its samples, kept to be sent again if the reply is lost.
    last_reply: Option<(u64, Vec<LinkSample>)>,
}

impl Workers {
    pub fn new(options: &Options, max_size: u64, waker: Arc<Waker>) -> Self {
        let (reply_sender, replies) = mpsc::channel();
        Self {
            options: options.clone(),
            max_size,
            waker,
            burst_threads: BTreeMap::new(),
            reply_sender,
            replies,
            soaks: BTreeMap::new(),
        }
    }

    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        Error::check_size("it", size, self.max_size)
    }

    /// Pauses the soaks whose lease has ended, and forgets those that are done or long abandoned.
    pub fn expire_soaks(&mut self, now: Instant) {
        self.soaks.retain(|_, soak| {
            let idle = now - soak.asked_at;
            if idle < LEASE {
                return true;
            }
            match &soak.probes {
                Some(probes) if idle < RETENTION => {
                    probes.pause();
                    true
                }
                _ => false,
            }
        });
    }

    /// The reply to a burst that has ended, with the client to send it to.
    pub fn poll_reply(&mut self) -> Option<(ConnectionId, ControlReply)> {
        self.replies.try_recv().ok()
    }

    /// Ends the bursts of a client that has gone. Its soaks go on.
    pub fn remove_client(&mut self, client: ConnectionId) {
        self.burst_threads.remove(&client);
    }

    /// Starts a burst on the client's thread. The reply comes from [`Self::poll_reply`].
    pub fn start_burst(&mut self, client: ConnectionId, burst: BurstRequest) -> Result<(), Error> {
        self.check_size(burst.size)?;
        if !self.burst_threads.contains_key(&client) {
            let thread = self.spawn_burst_thread(client)?;
            self.burst_threads.insert(client, thread);
        }
        let queued = self.burst_threads[&client].requests.try_send(burst);
        queued.map_err(|_| Error::Invalid("it runs one burst at a time".into()))
    }

    fn spawn_burst_thread(&self, client: ConnectionId) -> Result<BurstThread, Error> {
        let (requests, queued) = mpsc::sync_channel(1);
        let stop = StopOnDrop::default();
        let stopper = stop.0.clone();
        let mut options = self.options.clone();
        options.reconnect_timeout = options.reconnect_timeout.min(DIAL_TIMEOUT);
        let (reply_sender, waker) = (self.reply_sender.clone(), self.waker.clone());
        let work = move || {
            let mut open = None;
            for burst in queued {
                let reply = match run_burst(&mut open, burst, &options, &stopper) {
                    Ok(result) => ControlReply::BurstDone(result),
                    Err(error) => ControlReply::Failed(error.to_string()),
                };
                // The port may have stopped meanwhile, and then nobody needs the reply.
                let _ = reply_sender.send((client, reply));
                let _ = waker.wake();
            }
        };
        thread::Builder::new().name("streams".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(BurstThread { requests, _stop: stop })
    }

    /// Starts the soak if it is new, renews its lease, and returns its samples for the request's
    /// round.
    pub fn sample_soak(
        &mut self,
        request: SoakRequest,
        now: Instant,
    ) -> Result<Vec<LinkSample>, Error> {
        self.check_size(request.traffic.size)?;
        if self.soaks.len() >= MAX_SOAKS && !self.soaks.contains_key(&request.id) {
            self.soaks.retain(|_, soak| now - soak.asked_at < LEASE);
        }
        let running = self.soaks.values().filter(|soak| soak.probes.is_some()).count();
        let soak = match self.soaks.entry(request.id) {
            Entry::Occupied(soak) => soak.into_mut(),
            Entry::Vacant(_) if running >= MAX_SOAKS => {
                return Err(Error::Invalid(format!("it runs {MAX_SOAKS} soaks already; stop one")));
            }
            Entry::Vacant(entry) => {
                let probes = Some(ProbeThread::start(&request, &self.options)?);
                entry.insert(HostedSoak { probes, asked_at: now, last_reply: None })
            }
        };
        soak.asked_at = now;
        if let Some(probes) = &soak.probes
            && soak.last_reply.as_ref().is_none_or(|(round, _)| *round != request.round)
        {
            let samples = probes.take_samples(request.is_ending);
            if samples.iter().all(|sample| sample.is_done) {
                soak.probes = None;
            }
            soak.last_reply = Some((request.round, samples));
        }
        let (_, samples) = soak.last_reply.clone().unwrap_or_default();
        Ok(samples)
    }
}

/// Runs one burst. `open` keeps the connections for the next burst with the same streams.
fn run_burst(
    open: &mut Option<(StreamConfig, Streams)>,
    burst: BurstRequest,
    options: &Options,
    stopper: &Stopper,
) -> Result<BurstResult, Error> {
    let mut streams = match open.take() {
        Some((config, streams)) if config == burst.config => streams,
        _ => Streams::connect(&burst.config, options, stopper)?,
    };
    let result = streams.burst(burst.size, burst.duration)?;
    *open = Some((burst.config, streams));
    Ok(result)
}
