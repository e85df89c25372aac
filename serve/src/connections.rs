//! Bounds the number of connections, and how long each may do nothing.
//!
//! A connection is *pending* until it asks for scores with the right token, and *admitted* from then
//! on. The two kinds have separate limits. So peers without a token cannot push callers out, and a
//! server that is full of callers still answers health checks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::options::Limits;
use crate::refusal::Refusal;

/// The most pending connections, unless more may be admitted. A new one closes the oldest.
const MAX_PENDING: usize = 1024;
/// After a connection has found the queue full, its next request waits until this time has passed.
/// Otherwise the callers that try again at once would take the cores from the scoring threads.
const PAUSE_AFTER_FULL_QUEUE: Duration = Duration::from_millis(100);

/// All the open connections.
pub struct Connections {
    table: Mutex<Table>,
    max_admitted: usize,
    idle_timeout: Duration,
    open: Gauge,
}

#[derive(Default)]
struct Table {
    /// The signal that closes each pending connection, by its id. The oldest has the lowest id.
    pending: BTreeMap<u64, Arc<Notify>>,
    admitted: usize,
    next_id: u64,
}

/// One open connection's place among the [`Connections`], which it gives up when dropped.
pub struct Connection {
    all: Arc<Connections>,
    id: u64,
    evicted: Arc<Notify>,
    state: Mutex<State>,
}

struct State {
    is_admitted: bool,
    /// When the last answer was ready, or `None` while a request is being worked on.
    idle_since: Option<Instant>,
    paused_until: Option<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Connections {
    /// `open` is kept at the number of connections.
    pub fn new(limits: &Limits, open: Gauge) -> Arc<Self> {
        let (max_admitted, idle_timeout) = (limits.max_connections.get(), limits.idle_timeout);
        Arc::new(Self { table: Mutex::default(), max_admitted, idle_timeout, open })
    }

    /// Adds a pending connection.
    pub fn add(self: &Arc<Self>) -> Connection {
        let mut table = lock(&self.table);
        if table.pending.len() >= MAX_PENDING.max(self.max_admitted)
            && let Some((_, oldest)) = table.pending.pop_first()
        {
            oldest.notify_one();
        }
        let (id, evicted) = (table.next_id, Arc::new(Notify::new()));
        table.next_id += 1;
        table.pending.insert(id, evicted.clone());
        self.open.inc();
        let idle_since = Some(Instant::now());
        let state = Mutex::new(State { is_admitted: false, idle_since, paused_until: None });
        Connection { all: self.clone(), id, evicted, state }
    }
}

impl Connection {
    /// Admits the connection if it is still pending, and if there is room.
    pub fn admit(&self) -> Result<(), Refusal> {
        let mut state = lock(&self.state);
        if !state.is_admitted {
            let (mut table, limit) = (lock(&self.all.table), self.all.max_admitted);
            if table.admitted == limit {
                return Err(Refusal::busy(format_args!("it has {limit} connections")));
            }
            table.pending.remove(&self.id);
            table.admitted += 1;
            state.is_admitted = true;
        }
        Ok(())
    }

    /// Delays the connection's next request, since this one has found the queue full.
    pub fn pause(&self) {
        lock(&self.state).paused_until = Some(Instant::now() + PAUSE_AFTER_FULL_QUEUE);
    }

    /// Waits for the end of a [pause](Self::pause), if there is one.
    pub async fn resumed(&self) {
        let paused_until = lock(&self.state).paused_until.take();
        if let Some(end) = paused_until {
            sleep_until(end).await;
        }
    }

    /// Awaits `work`, during which the connection does not count as idle.
    pub async fn busy_with<T>(&self, work: impl Future<Output = T>) -> T {
        lock(&self.state).idle_since = None;
        let result = work.await;
        lock(&self.state).idle_since = Some(Instant::now());
        result
    }

    /// Waits until the connection has been idle for too long, or has to make room for a newer one.
    pub async fn expired(&self) {
        loop {
            let (now, idle_since) = (Instant::now(), lock(&self.state).idle_since);
            let deadline = idle_since.unwrap_or(now) + self.all.idle_timeout;
            if deadline <= now {
                return;
            }
            tokio::select! {
                () = self.evicted.notified() => return,
                () = sleep_until(deadline) => {}
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let is_admitted = lock(&self.state).is_admitted;
        let mut table = lock(&self.all.table);
        table.pending.remove(&self.id);
        table.admitted -= usize::from(is_admitted);
        self.all.open.dec();
    }
}
