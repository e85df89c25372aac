//! The thread that runs the probes of one host's links.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options, Poller, Pool};

use super::notebook::Notebook;
use super::probe::Probe;
use crate::hash::hash;
use crate::line::Line;
use crate::protocol::{MAX_HOSTS, Order, Sample};
use crate::stopper::StopOnDrop;
use crate::threads::lock;
use crate::{Error, Stopper};

/// A server that has not been asked for this long sends nothing more, until it is asked again.
pub const LEASE: Duration = Duration::from_secs(30);

/// Dropping it ends the thread.
pub struct Probes {
    notebooks: Vec<Arc<Mutex<Notebook>>>,
    switches: Arc<Switches>,
    _stop: StopOnDrop,
}

#[derive(Default)]
struct Switches {
    is_ending: AtomicBool,
    is_paused: AtomicBool,
}

impl Probes {
    pub fn start(order: &Order, options: &Options) -> Result<Self, Error> {
        if order.peers.len() >= MAX_HOSTS {
            return Err(Error::Invalid(format!("a soak takes at most {MAX_HOSTS} hosts")));
        }
        let (stop, pool, clock) =
            (StopOnDrop::default(), Pool::new(), (Instant::now(), order.seconds));
        let poller = stop.0.poller(options)?;
        let (mut probes, mut notebooks) = (Vec::new(), Vec::new());
        for (index, (host, port)) in order.peers.iter().enumerate() {
            let mut options = options.clone();
            options.reconnect_timeout = order.reconnect_timeout;
            options.incarnation = hash([options.incarnation, order.id, order.round, index as u64]);
            let line =
                Line::new(&Address::new(host, *port), &options, &poller, index, pool.clone());
            let notebook = Arc::new(Mutex::new(Notebook::new(clock)));
            probes.push(Some(Probe::new(line, notebook.clone(), order.traffic, &options)));
            notebooks.push(notebook);
        }
        let switches = Arc::<Switches>::default();
        let (shared, stopper) = (switches.clone(), stop.0.clone());
        let work = move || {
            if let Err(error) = run(probes, poller, &shared, &stopper) {
                tracing::error!("a soak has stopped: {error}");
            }
        };
        thread::Builder::new().name("soak".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(Self { notebooks, switches, _stop: stop })
    }

    /// Sends nothing more until the next `take`.
    pub fn pause(&self) {
        self.switches.is_paused.store(true, Ordering::Relaxed);
    }

    /// What each link did since the last call.
    pub fn take(&self, is_ending: bool) -> Vec<Sample> {
        self.switches.is_ending.fetch_or(is_ending, Ordering::Relaxed);
        self.switches.is_paused.store(false, Ordering::Relaxed);
        self.notebooks.iter().map(|notebook| lock(notebook).take()).collect()
    }
}

fn run(
    mut probes: Vec<Option<Probe>>,
    mut poller: Poller,
    switches: &Switches,
    stopper: &Stopper,
) -> Result<(), Error> {
    while !stopper.is_stopped() {
        let is_ending = switches.is_ending.load(Ordering::Relaxed);
        let is_paused = switches.is_paused.load(Ordering::Relaxed);
        // One that is done hangs up at once: with a heartbeat unread, its server would see a reset.
        let turn = |probe: &mut Option<Probe>| {
            let wake_at = probe.as_mut()?.turn(Instant::now(), is_ending, is_paused);
            probe.take_if(|_| wake_at.is_none());
            wake_at
        };
        let wake_at = probes.iter_mut().filter_map(turn).min();
        if wake_at.is_none() {
            break;
        }
        poller.wait(wake_at, &mut |token: mio::Token, readiness| {
            probes[token.0].iter_mut().for_each(|probe| probe.line.link.notify(readiness));
        })?;
    }
    Ok(())
}
