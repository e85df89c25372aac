//! A connection's requests on their way in, and the checks before memory is given to one.

use std::net::IpAddr;

use outrigger_transport::{Buf, BufMut, ConnectionId};

use super::{Activity, Shard, ShardAction, violation};
use crate::memory::Reservation;
use crate::store::ShardIdentity;
use crate::wire::{Content, Failure, MAX_BLOB, MAX_ROWS, PartHeader, Request};
use crate::{Job, Severity, Shape};

#[derive(Default)]
pub struct Inbox {
    /// Set by a claim or a hello.
    pub rank: Option<u32>,
    pub host: Option<IpAddr>,
    /// Its last request was for the status.
    pub is_watching: bool,
    /// Its last request was for an echo.
    is_probing: bool,
    /// Its body waits in the connection.
    announced: Option<(Request, u64)>,
    arriving: Option<(Request, Vec<Reservation>)>,
    /// Complete, and waiting for its turn.
    pub whole: Option<(Request, Vec<Buf>)>,
}

impl Inbox {
    pub fn announce(&mut self, head: &[u8], body_len: u64) -> Result<(), Failure> {
        let ask = Request::from_head(head).ok_or_else(|| violation("an unknown request"))?;
        self.is_watching = self.rank.is_none() && matches!(ask, Request::Status(_));
        self.is_probing = self.rank.is_none() && matches!(ask, Request::Echo(_));
        self.announced = Some((ask, body_len));
        Ok(())
    }

    /// Whether it is no trainer, and so no reason for the shard to stay.
    pub fn is_onlooker(&self) -> bool {
        self.is_watching || self.is_probing
    }

    pub fn complete(&mut self, buffers: Vec<BufMut>) -> Result<(), Failure> {
        let (ask, _) = self.arriving.take().ok_or_else(|| violation("a body without a head"))?;
        self.whole = Some((ask, buffers.into_iter().map(BufMut::freeze).collect()));
        Ok(())
    }
}

impl Shard {
    pub(super) fn land_if_due(&mut self, id: ConnectionId) -> Result<(), Failure> {
        let version = self
            .store
            .as_ref()
            .filter(|_| matches!(self.activity, Activity::Serving))
            .map(|store| store.version());
        let Some(inbox) = self.inboxes.get_mut(&id).filter(|inbox| inbox.whole.is_none()) else {
            return Ok(());
        };
        // A rank that is ahead costs no memory: its push stays in the connection.
        let is_due = |(ask, _): &mut (Request, u64)| !matches!(ask, Request::Push(push) if Some(push.step) > version);
        let Some((ask, body_len)) = inbox.announced.take_if(is_due) else { return Ok(()) };

        let identity = self.identity.as_deref().filter(|_| inbox.rank.is_some());
        let lengths = buffer_lengths(&ask, body_len, identity, self.limits.memory)?;
        if lengths.iter().try_fold(0u64, |sum, &len| sum.checked_add(len)) != Some(body_len) {
            return Err(violation("a body of the wrong length"));
        }
        let mut reservations = Vec::new();
        let buffers = lengths
            .iter()
            .map(|&len| self.allocator.allocate_for_message(len as usize, &mut reservations));
        let buffers = match buffers.collect() {
            Ok(buffers) => buffers,
            // An onlooker's echo must not end the job.
            Err(error) if inbox.rank.is_none() => {
                return Err(Failure::new(error.severity(), error.to_string()));
            }
            Err(error) => {
                self.fail(&error);
                return Ok(());
            }
        };
        inbox.arriving = Some((ask, reservations));
        self.metrics.received_bytes += if inbox.rank.is_some() { body_len } else { 0 };
        self.actions.push_back(ShardAction::Land(id, buffers));
        Ok(())
    }
}

/// A push lands as keys and values for each part, then the state; a pull as keys for each part.
fn buffer_lengths(
    ask: &Request,
    body_len: u64,
    identity: Option<&ShardIdentity>,
    memory: u64,
) -> Result<Vec<u64>, Failure> {
    let blob = |len| {
        if len <= MAX_BLOB {
            Ok(len)
        } else {
            Err(violation("a job, state or echo of over 64 MiB"))
        }
    };
    let sizes = |parts: &[PartHeader]| {
        let identity = identity.ok_or_else(|| violation("it has no rank"))?;
        let sizes = parts.iter().take(Job::MAX_TABLES).map(|part| part_lengths(part, identity));
        let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
        match sizes.as_flattened().iter().fold(0u64, |sum, &len| sum.saturating_add(len)) {
            _ if sizes.len() < parts.len() => Err(violation("too many parts")),
            bytes if bytes > memory => {
                let cause = format!(
                    "a step's {bytes} bytes exceed the memory that it may use; use a smaller batch, or more pservers"
                );
                Err(Failure::new(Severity::Usage, cause))
            }
            _ => Ok(sizes),
        }
    };
    match ask {
        Request::Check(_) | Request::Claim(_) | Request::Echo(_) => Ok(vec![blob(body_len)?]),
        Request::Pull(pull) if pull.parts.iter().any(|part| part.content != 0) => {
            Err(violation("a pull of more than weights"))
        }
        Request::Pull(pull) => Ok(sizes(&pull.parts)?.into_iter().map(|[keys, _]| keys).collect()),
        Request::Push(push) => {
            let mut lengths = sizes(&push.parts)?.into_flattened();
            lengths.push(blob(push.close.map_or(0, |close| close.state_len))?);
            Ok(lengths)
        }
        _ => Ok(Vec::new()),
    }
}

/// The bytes of a part's keys and of its values.
fn part_lengths(part: &PartHeader, identity: &ShardIdentity) -> Result<[u64; 2], Failure> {
    let misfit = || violation("a part that fits no table");
    let table = identity.job.tables.get(part.table as usize).ok_or_else(misfit)?;
    let content = Content::try_from(part.content).ok();
    let width = content.and_then(|content| content.width(table)).ok_or_else(misfit)? as u64;
    match (table.shape, part.rows) {
        (Shape::Dense { len }, 0) => Ok([0, 4 * identity.position.dense_range(len).len() as u64]),
        (Shape::Sparse { .. }, rows @ ..=MAX_ROWS) => Ok([8 * rows, 4 * width * rows]),
        _ => Err(misfit()),
    }
}
