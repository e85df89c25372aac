//! The thread that runs the probes of one host's links.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options, Poller, Pool};

use super::probe::Probe;
use super::recorder::SampleRecorder;
use crate::hash::hash;
use crate::parallel::lock;
use crate::protocol::{LinkSample, MAX_HOSTS, SoakRequest};
use crate::server_link::ServerLink;
use crate::stopper::StopOnDrop;
use crate::{Error, Stopper};

/// A server whose samples have not been requested for this long pauses its probes, until the next
/// request.
pub const LEASE: Duration = Duration::from_secs(30);

/// A handle to the thread that runs one host's probes. Dropping the handle ends the thread.
pub struct ProbeThread {
    /// One recorder for each link, in the order of the request's peers.
    recorders: Vec<Arc<Mutex<SampleRecorder>>>,
    controls: Arc<ProbeControls>,
    _stop: StopOnDrop,
}

/// The flags with which the handle tells the thread to pause or to end.
#[derive(Default)]
struct ProbeControls {
    is_ending: AtomicBool,
    is_paused: AtomicBool,
}

impl ProbeThread {
    pub fn start(request: &SoakRequest, options: &Options) -> Result<Self, Error> {
        if request.peers.len() >= MAX_HOSTS {
            return Err(Error::Invalid(format!("a soak takes at most {MAX_HOSTS} hosts")));
        }
        let (stop, pool) = (StopOnDrop::default(), Pool::new());
        let started = Instant::now();
        let poller = stop.0.poller(options)?;
        let (mut probes, mut recorders) = (Vec::new(), Vec::new());
        for (index, (host, port)) in request.peers.iter().enumerate() {
            let mut options = options.clone();
            options.reconnect_timeout = request.reconnect_timeout;
            options.incarnation =
                hash([options.incarnation, request.id, request.round, index as u64]);
            let server =
                ServerLink::new(&Address::new(host, *port), &options, &poller, index, pool.clone());
            let recorder = Arc::new(Mutex::new(SampleRecorder::new(started, request.seconds)));
            probes.push(Some(Probe::new(server, recorder.clone(), request.traffic, &options)));
            recorders.push(recorder);
        }
        let controls = Arc::<ProbeControls>::default();
        let (shared, stopper) = (controls.clone(), stop.0.clone());
        let work = move || {
            if let Err(error) = run(probes, poller, &shared, &stopper) {
                tracing::error!("a soak has stopped: {error}");
            }
        };
        thread::Builder::new().name("soak".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(Self { recorders, controls, _stop: stop })
    }

    /// Makes the probes stop sending until the next [`take_samples`](Self::take_samples).
    pub fn pause(&self) {
        self.controls.is_paused.store(true, Ordering::Relaxed);
    }

    /// Returns what each link did since the last call. `is_ending` tells the probes to finish.
    pub fn take_samples(&self, is_ending: bool) -> Vec<LinkSample> {
        self.controls.is_ending.fetch_or(is_ending, Ordering::Relaxed);
        self.controls.is_paused.store(false, Ordering::Relaxed);
        self.recorders.iter().map(|recorder| lock(recorder).take()).collect()
    }
}

fn run(
    mut probes: Vec<Option<Probe>>,
    mut poller: Poller,
    controls: &ProbeControls,
    stopper: &Stopper,
) -> Result<(), Error> {
    while !stopper.is_stopped() {
        let is_ending = controls.is_ending.load(Ordering::Relaxed);
        let is_paused = controls.is_paused.load(Ordering::Relaxed);
        let mut wake_at: Option<Instant> = None;
        for slot in &mut probes {
            let Some(probe) = slot else { continue };
            match probe.poll(Instant::now(), is_ending, is_paused) {
                Some(time) => wake_at = Some(wake_at.map_or(time, |earliest| earliest.min(time))),
                // Close a finished probe's connection at once. If a heartbeat arrived first and
                // stayed unread, the server would see a reset.
                None => *slot = None,
            }
        }
        if wake_at.is_none() {
            break;
        }
        poller.wait(wake_at, &mut |token: mio::Token, readiness| {
            if let Some(probe) = &mut probes[token.0] {
                probe.server.link.notify(readiness);
            }
        })?;
    }
    Ok(())
}
