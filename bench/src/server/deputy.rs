//! The threads with which a server tests its own paths to other servers, on a client's word.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use mio::Waker;
use outrigger_transport::{ConnectionId, Options};

use crate::protocol::{Answer, Burst, Order, Route, Sample};
use crate::soak::{LEASE, Probes};
use crate::stopper::StopOnDrop;
use crate::throughput::Streams;
use crate::{Error, Stopper};

/// A soak outlives its client's connection, which the network under test may break. It pauses at the
/// end of its lease, and keeps its counts for this long.
const MEMORY: Duration = Duration::from_secs(3600);
const MAX_SOAKS: usize = 16;
/// Our client has reached the server already, so it is up.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Deputies {
    options: Options,
    max_size: u64,
    waker: Arc<Waker>,
    streamers: BTreeMap<ConnectionId, (SyncSender<Burst>, StopOnDrop)>,
    finished: Sender<(ConnectionId, Answer)>,
    answers: Receiver<(ConnectionId, Answer)>,
    soaks: BTreeMap<u64, Soak>,
}

struct Soak {
    /// `None` once they are done.
    probes: Option<Probes>,
    asked_at: Instant,
    /// The last round and its samples, in case they did not arrive.
    answered: Option<(u64, Vec<Sample>)>,
}

impl Deputies {
    pub fn new(options: &Options, max_size: u64, waker: Arc<Waker>) -> Self {
        let (finished, answers) = mpsc::channel();
        let (streamers, soaks) = Default::default();
        Self { options: options.clone(), max_size, waker, streamers, finished, answers, soaks }
    }

    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        Error::check_size("it", size, self.max_size)
    }

    /// The answer to a burst that has ended.
    pub fn poll(&mut self, now: Instant) -> Option<(ConnectionId, Answer)> {
        self.soaks.retain(|_, soak| match (&soak.probes, now - soak.asked_at) {
            (_, unasked) if unasked < LEASE => true,
            (Some(probes), unasked) if unasked < MEMORY => {
                probes.pause();
                true
            }
            _ => false,
        });
        self.answers.try_recv().ok()
    }

    pub fn dismiss(&mut self, client: ConnectionId) {
        self.streamers.remove(&client);
    }

    pub fn burst(&mut self, client: ConnectionId, burst: Burst) -> Result<(), Error> {
        self.check_size(burst.size)?;
        if !self.streamers.contains_key(&client) {
            let ((bursts, queued), stop) = (mpsc::sync_channel(1), StopOnDrop::default());
            let (mut options, stopper) = (self.options.clone(), stop.0.clone());
            options.reconnect_timeout = options.reconnect_timeout.min(DIAL_TIMEOUT);
            let (finished, waker) = (self.finished.clone(), self.waker.clone());
            let work = move || {
                let mut open = None;
                for burst in queued {
                    let answer = stream(&mut open, burst, &options, &stopper);
                    let answer = answer.unwrap_or_else(|error| Answer::Failed(error.to_string()));
                    let _ = finished.send((client, answer));
                    let _ = waker.wake();
                }
            };
            thread::Builder::new().name("streams".into()).spawn(work).map_err(Error::no_thread)?;
            self.streamers.insert(client, (bursts, stop));
        }
        let queued = self.streamers[&client].0.try_send(burst);
        queued.map_err(|_| Error::Invalid("it runs one burst at a time".into()))
    }

    pub fn soak(&mut self, order: Order, now: Instant) -> Result<Vec<Sample>, Error> {
        self.check_size(order.traffic.size)?;
        if self.soaks.len() >= MAX_SOAKS && !self.soaks.contains_key(&order.id) {
            self.soaks.retain(|_, soak| now - soak.asked_at < LEASE);
        }
        let running = self.soaks.values().filter(|soak| soak.probes.is_some()).count();
        let soak = match self.soaks.entry(order.id) {
            Entry::Occupied(soak) => soak.into_mut(),
            Entry::Vacant(_) if running >= MAX_SOAKS => {
                return Err(Error::Invalid(format!("it runs {MAX_SOAKS} soaks already; stop one")));
            }
            Entry::Vacant(place) => {
                let probes = Some(Probes::start(&order, &self.options)?);
                place.insert(Soak { probes, asked_at: now, answered: None })
            }
        };
        soak.asked_at = now;
        if let Some(probes) = &soak.probes
            && soak.answered.as_ref().is_none_or(|(round, _)| *round != order.round)
        {
            let samples = probes.take(order.is_ending);
            if samples.iter().all(|sample| sample.is_done) {
                soak.probes = None;
            }
            soak.answered = Some((order.round, samples));
        }
        Ok(soak.answered.clone().unwrap_or_default().1)
    }
}

/// The connections stay open for the next burst on the same route.
fn stream(
    open: &mut Option<(Route, Streams)>,
    burst: Burst,
    options: &Options,
    stopper: &Stopper,
) -> Result<Answer, Error> {
    let mut streams = match open.take() {
        Some((route, streams)) if route == burst.route => streams,
        _ => Streams::connect(&burst.route, options, stopper)?,
    };
    let moved = streams.burst(burst.size, burst.duration)?;
    *open = Some((burst.route, streams));
    Ok(Answer::Moved(moved))
}
