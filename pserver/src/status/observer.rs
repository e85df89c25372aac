//! Asks many shards for their status at once, from one thread, without taking a rank.

use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{self as transport, Address, Event, Link, Options, Poller, Pool};

use super::{ShardStatus, Stage};
use crate::Error;
use crate::wire::{Reply, Request, one_line};

/// The most bytes in a status, which is more than the largest job needs.
const MAX_STATUS_BYTES: u64 = 16 << 20;
/// If a round of requests takes this long, its early replies are stale, and all shards are asked again.
const STALE_AFTER: Duration = Duration::from_millis(250);
const NOT_A_STATUS: &str = "its answer is no status; run one release everywhere";

/// Reads the status of a job's shards over the network. An observer changes nothing, and keeps no
/// shard from exiting.
pub struct Observer {
    shards: Vec<ObservedShard>,
    poller: Poller,
    pool: Pool,
    timeout: Duration,
}

/// Why a shard has given no status.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Silence {
    /// What is known of the cause.
    pub reason: String,
    /// The shard has refused the observer, for a wrong token, job or release, and is not asked again.
    pub is_refusal: bool,
}

impl Silence {
    /// The silence of a shard that may yet answer. This is public only for tests in other crates.
    #[doc(hidden)]
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_refusal: false }
    }
}

/// An observer's link to one shard, and the latest that it has heard from that shard.
struct ObservedShard {
    /// `None` once the shard has ended, or has refused the observer.
    link: Option<Link>,
    /// Since when a status has been awaited, over any number of connections.
    awaited_since: Option<Instant>,
    /// Whether a request is pending on the present connection.
    is_request_pending: bool,
    latest: Result<ShardStatus, Silence>,
}

impl Observer {
    /// Starts to dial. A shard that takes longer than `timeout` to answer counts as silent.
    pub fn new(shards: &[Address], options: &Options, timeout: Duration) -> Result<Self, Error> {
        let (poller, now) = (Poller::new()?, Instant::now());
        let watch = |(index, address): (usize, &Address)| ObservedShard {
            link: Some(Link::new(
                address.to_string(),
                address.clone(),
                options,
                &poller,
                Token(index),
                now,
            )),
            awaited_since: None,
            is_request_pending: false,
            latest: Err(Silence::new("not asked yet")),
        };
        let shards = shards.iter().enumerate().map(watch).collect();
        Ok(Self { shards, poller, pool: Pool::new(), timeout })
    }

    /// Each shard's status, or why it gave none. The call does not wait for a shard that has already
    /// been silent for the timeout. A shard that has finished or aborted is not asked again.
    pub fn look(&mut self) -> Result<Vec<Result<ShardStatus, Silence>>, Error> {
        let start = Instant::now();
        self.ask_all(start)?;
        if start.elapsed() >= STALE_AFTER {
            self.ask_all(Instant::now())?;
        }
        let now = Instant::now();
        Ok(self.shards.iter().map(|shard| shard.outcome(now)).collect())
    }

    /// Waits until `until`. Meanwhile it redials, and hangs up on shards that end.
    pub fn pause(&mut self, until: Instant) -> Result<(), Error> {
        self.drive(|_| Some(until))
    }

    /// Asks every shard that is still linked, and waits until each has answered or timed out.
    fn ask_all(&mut self, now: Instant) -> Result<(), Error> {
        for shard in self.shards.iter_mut().filter(|shard| shard.link.is_some()) {
            shard.awaited_since.get_or_insert(now);
        }
        let timeout = self.timeout;
        self.drive(|shards| {
            shards.iter().filter_map(|shard| shard.awaited_since?.checked_add(timeout)).max()
        })
    }

    /// Drives the links until `deadline` gives `None`, or a time that has passed.
    fn drive(
        &mut self,
        deadline: impl Fn(&[ObservedShard]) -> Option<Instant>,
    ) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            self.shards.iter_mut().try_for_each(|shard| shard.serve(&self.pool, now))?;
            let Some(until) = deadline(&self.shards).filter(|&until| now < until) else {
                return Ok(());
            };
            let timers = self.shards.iter().filter_map(|shard| shard.link.as_ref()?.wake_at());
            let until = timers.fold(until, Instant::min);
            self.poller.wait(Some(until), &mut |token: Token, readiness| {
                if let Some(link) =
                    self.shards.get_mut(token.0).and_then(|shard| shard.link.as_mut())
                {
                    link.notify(readiness);
                }
            })?;
        }
    }
}

impl ObservedShard {
    /// Sends a request if a status is awaited, and handles the link's events.
    fn serve(&mut self, pool: &Pool, now: Instant) -> Result<(), Error> {
        while let Some(link) = &mut self.link {
            if self.awaited_since.is_some() && !self.is_request_pending {
                let request = Request::Status(Default::default()).with_body(Vec::new());
                self.is_request_pending = link.send(request).is_ok();
            }
            match link.poll(now) {
                Ok(Some(event)) => self.handle(event, pool, now)?,
                Ok(None) => break,
                Err(transport::Error::Unreachable { .. }) => {}
                Err(transport::Error::Refused { reason, .. }) => self.refuse(&reason),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event, pool: &Pool, now: Instant) -> Result<(), Error> {
        let Some(link) = &mut self.link else { return Ok(()) };
        match event {
            Event::Lost { .. } => {
                self.is_request_pending = false;
                self.awaited_since.get_or_insert(now);
            }
            Event::Head { head, body_len } => match Reply::from_head(&head) {
                Some(Reply::Status(_)) if body_len <= MAX_STATUS_BYTES => {
                    link.land(vec![pool.take(body_len as usize)?]);
                }
                Some(Reply::Aborted(failure)) => {
                    let stage = Stage::Aborted(one_line(&failure.cause));
                    self.latest = Ok(ShardStatus { stage, ..ShardStatus::default() });
                    self.hang_up();
                }
                Some(Reply::Refused(failure)) => self.refuse(&failure.cause),
                _ => self.refuse(NOT_A_STATUS),
            },
            Event::Body(body) => {
                match ShardStatus::decode(body.first().map_or(&[], |bytes| bytes)) {
                    Some(status) => {
                        (self.awaited_since, self.is_request_pending) = (None, false);
                        if matches!(status.stage, Stage::Finished | Stage::Aborted(_)) {
                            self.hang_up();
                        }
                        self.latest = Ok(status);
                    }
                    None => self.refuse(NOT_A_STATUS),
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Records that the shard has refused the observer, and drops the link.
    fn refuse(&mut self, reason: &str) {
        self.latest = Err(Silence { reason: one_line(reason), is_refusal: true });
        self.hang_up();
    }

    fn hang_up(&mut self) {
        (self.link, self.awaited_since) = (None, None);
    }

    /// The shard's latest status, or why the awaited one has not come.
    fn outcome(&self, now: Instant) -> Result<ShardStatus, Silence> {
        let (Some(link), Some(since)) = (&self.link, self.awaited_since) else {
            return self.latest.clone();
        };
        Err(Silence::new(match link.outage().and_then(|outage| outage.last_cause()) {
            Some(cause) => one_line(cause),
            None => format!(
                "silent for {:.1?}, as when its process is stopped or its host cut off",
                now - since
            ),
        }))
    }
}
