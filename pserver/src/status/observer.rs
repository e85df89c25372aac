//! Asks many shards for their status at once, from one thread. It takes no rank.

use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{self as transport, Address, Event, Link, Options, Poller, Pool};

use super::{ShardStatus, Stage};
use crate::Error;
use crate::wire::{Reply, Request, one_line};

/// Above what the most ranks and tables take.
const MAX_STATUS: u64 = 16 << 20;
/// Answers that came this long before the last one are asked for again.
const STALE: Duration = Duration::from_millis(250);
const GARBLED: &str = "its answer is no status; run one release everywhere";

/// Connections to a job's shards, through which it only looks. It keeps no shard from exiting.
pub struct Observer {
    shards: Vec<Watched>,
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
    /// It has turned us away, for a wrong token, job or release, and is not asked again.
    pub is_refusal: bool,
}

impl Silence {
    /// A shard that may yet answer. For the tests of `outrigger status`, and no part of the API.
    #[doc(hidden)]
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_refusal: false }
    }
}

struct Watched {
    /// `None` once the shard has ended or refused us.
    link: Option<Link>,
    /// Since when an answer is due, over any number of connections.
    wanted_since: Option<Instant>,
    is_asked: bool,
    latest: Result<ShardStatus, Silence>,
}

impl Observer {
    /// Starts to dial. A shard that takes longer than `timeout` to answer counts as silent.
    pub fn new(shards: &[Address], options: &Options, timeout: Duration) -> Result<Self, Error> {
        let (poller, now) = (Poller::new()?, Instant::now());
        let watch = |(index, address): (usize, &Address)| Watched {
            link: Some(Link::new(
                address.to_string(),
                address.clone(),
                options,
                &poller,
                Token(index),
                now,
            )),
            wanted_since: None,
            is_asked: false,
            latest: Err(Silence::new("not asked yet")),
        };
        let shards = shards.iter().enumerate().map(watch).collect();
        Ok(Self { shards, poller, pool: Pool::new(), timeout })
    }

    /// Each shard's status, or why it gave none. It waits only for those that have not been silent
    /// for too long already. A shard that has finished or aborted is not asked again.
    pub fn look(&mut self) -> Result<Vec<Result<ShardStatus, Silence>>, Error> {
        let start = Instant::now();
        self.ask_all(start)?;
        if start.elapsed() >= STALE {
            self.ask_all(Instant::now())?;
        }
        let now = Instant::now();
        Ok(self.shards.iter().map(|shard| shard.outcome(now)).collect())
    }

    /// Waits until `until`. Meanwhile it redials, and hangs up on shards that end.
    pub fn pause(&mut self, until: Instant) -> Result<(), Error> {
        self.drive(|_| Some(until))
    }

    fn ask_all(&mut self, now: Instant) -> Result<(), Error> {
        for shard in self.shards.iter_mut().filter(|shard| shard.link.is_some()) {
            shard.wanted_since.get_or_insert(now);
        }
        let timeout = self.timeout;
        self.drive(|shards| {
            shards.iter().filter_map(|shard| shard.wanted_since?.checked_add(timeout)).max()
        })
    }

    fn drive(&mut self, deadline: impl Fn(&[Watched]) -> Option<Instant>) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            self.shards.iter_mut().try_for_each(|shard| shard.serve(&self.pool, now))?;
            let Some(until) = deadline(&self.shards).filter(|&until| now < until) else {
                return Ok(());
            };
            let timers = self.shards.iter().filter_map(|shard| shard.link.as_ref()?.wake_at());
            let until = timers.fold(until, Instant::min);
            self.poller.wait(Some(until), &mut |token: Token, readiness| {
                if let Some(link) = self.shards.get_mut(token.0).and_then(|it| it.link.as_mut()) {
                    link.notify(readiness);
                }
            })?;
        }
    }
}

impl Watched {
    fn serve(&mut self, pool: &Pool, now: Instant) -> Result<(), Error> {
        while let Some(link) = &mut self.link {
            if self.wanted_since.is_some() && !self.is_asked {
                let ask = Request::Status(Default::default()).with_body(Vec::new());
                self.is_asked = link.send(ask).is_ok();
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
                self.is_asked = false;
                self.wanted_since.get_or_insert(now);
            }
            Event::Head { head, body_len } => match Reply::from_head(&head) {
                Some(Reply::Status(_)) if body_len <= MAX_STATUS => {
                    link.land(vec![pool.take(body_len as usize)?]);
                }
                Some(Reply::Aborted(failure)) => {
                    let stage = Stage::Aborted(failure.into_parts().1);
                    self.latest = Ok(ShardStatus { stage, ..ShardStatus::default() });
                    self.hang_up();
                }
                Some(Reply::Refused(failure)) => self.refuse(&failure.cause),
                _ => self.refuse(GARBLED),
            },
            Event::Body(body) => {
                match ShardStatus::decode(body.first().map_or(&[], |bytes| bytes)) {
                    Some(status) => {
                        (self.wanted_since, self.is_asked) = (None, false);
                        if matches!(status.stage, Stage::Finished | Stage::Aborted(_)) {
                            self.hang_up();
                        }
                        self.latest = Ok(status);
                    }
                    None => self.refuse(GARBLED),
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn refuse(&mut self, reason: &str) {
        self.latest = Err(Silence { reason: one_line(reason), is_refusal: true });
        self.hang_up();
    }

    fn hang_up(&mut self) {
        (self.link, self.wanted_since) = (None, None);
    }

    fn outcome(&self, now: Instant) -> Result<ShardStatus, Silence> {
        let (Some(link), Some(since)) = (&self.link, self.wanted_since) else {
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
