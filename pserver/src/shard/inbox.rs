//! A connection's requests on their way in, and the checks before memory is given to a body.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Range;

use outrigger_transport::{Buf, BufMut, ConnectionId};

use super::copies::Search;
use super::holding::OwnerConnection;
use super::pulls::OpenPull;
use super::surveys::SurveyWait;
use super::{Shard, ShardAction, protocol_violation, pushes};
use crate::memory::Reservation;
use crate::storage::ReshardFailure;
use crate::store::ShardIdentity;
use crate::wire::{
    Failure, MAX_BLOB, MAX_FILE_CHUNK, MAX_ROWS, MAX_STATE_BYTES, PartHeader, Request, Survey,
    Worker,
};
use crate::{Content, FailureKind, Job, Severity, Shape};

/// What a shard knows of one connection, and that connection's requests that are not served yet.
///
/// A request moves from `announced` through `arriving` to `complete`.
#[derive(Default)]
pub struct Inbox {
    /// The ranks that a Claim or a Hello has given to this connection. The range is never empty.
    pub ranks: Option<Range<u32>>,
    pub host: Option<IpAddr>,
    /// Identifies the peer's process.
    pub incarnation: u64,
    role: PeerRole,
    /// A request whose head has come, with the length of the body that still waits in the connection.
    announced: Option<(Request, u64)>,
    /// A request whose body is being received, with the memory that is reserved for the body.
    arriving: Option<(Request, Vec<Reservation>)>,
    /// A request that has arrived with its body, and waits until it can be served.
    pub complete: Option<(Request, Vec<Buf>)>,
    /// The pulls that are being answered, oldest first. They hold up no later request.
    pub pulls: Vec<OpenPull>,
    /// The shard's checkpoints when it last finished a pull on this connection.
    pub reported_checkpoints: BTreeSet<u64>,
    /// Where this trainer has told a vacant shard to look for its second copy.
    pub search: Option<Search>,
    pub owner: OwnerConnection,
    /// The search for the waiting Describe or Survey.
    pub survey: Option<SurveyWait>,
    /// Why the waiting Reshard has failed.
    pub reshard_failure: Option<ReshardFailure>,
}

/// What the peer of a connection is, judged by its latest request.
#[derive(Clone, Copy, Default, PartialEq)]
enum PeerRole {
    #[default]
    Trainer,
    /// The peer has no rank, and asked for the status.
    StatusObserver,
    /// The peer has no rank, and asked for an echo.
    EchoObserver,
    /// The peer is a shard whose second copy this shard holds.
    CopyOwner,
}

impl Inbox {
    pub fn new(incarnation: u64) -> Self {
        Self { incarnation, ..Self::default() }
    }

    pub fn receive_head(&mut self, head: &[u8], body_len: u64) -> Result<(), Failure> {
        let request =
            Request::from_head(head).ok_or_else(|| protocol_violation("an unknown request"))?;
        self.role = match (&self.ranks, &request) {
            (None, Request::Status(_)) => PeerRole::StatusObserver,
            (None, Request::Echo(_)) => PeerRole::EchoObserver,
            (None, Request::Copy(_)) => PeerRole::CopyOwner,
            _ => PeerRole::Trainer,
        };
        self.announced = Some((request, body_len));
        Ok(())
    }

    pub fn receive_body(&mut self, buffers: Vec<BufMut>) -> Result<(), Failure> {
        let (request, _reservations) =
            self.arriving.take().ok_or_else(|| protocol_violation("a body without a head"))?;
        self.survey = None;
        self.complete = Some((request, buffers.into_iter().map(BufMut::freeze).collect()));
        Ok(())
    }

    /// Whether the peer is not a trainer, and so is no reason for the shard to keep running.
    pub fn is_observer(&self) -> bool {
        self.role != PeerRole::Trainer
    }

    /// Whether the peer only waits for worker 0 to move the job, and so is no reason to keep running.
    pub fn awaits_rank(&self) -> bool {
        matches!(self.complete, Some((Request::Survey(Survey { awaits_rank: true, .. }), _)))
    }

    pub fn is_copy_owner(&self) -> bool {
        self.role == PeerRole::CopyOwner
    }

    pub fn is_watching_status(&self) -> bool {
        self.role == PeerRole::StatusObserver
    }

    /// The worker of a Claim or a Hello that waits to be served.
    pub fn awaited_worker(&self) -> Option<Worker> {
        self.complete.as_ref().and_then(|(request, _)| joining_worker(request))
    }

    /// Whether the waiting request is of a kind that only a checkpoint's write holds up.
    pub fn awaits_write(&self) -> bool {
        matches!(
            self.complete,
            Some((Request::List(_) | Request::Hello(_) | Request::Reshard(_), _))
        )
    }
}

/// The worker whose ranks this request would take, if it is a Claim or a Hello.
pub fn joining_worker(request: &Request) -> Option<Worker> {
    match request {
        Request::Claim(claim) => Some(claim.worker.unwrap_or_default()),
        Request::Hello(hello) => Some(hello.worker.unwrap_or_default()),
        _ => None,
    }
}

impl Shard {
    /// Gives buffers to the body of the connection's announced request, if its turn has come.
    pub(super) fn land_if_due(&mut self, id: ConnectionId) -> Result<(), Failure> {
        let Some(inbox) = self.inboxes.get_mut(&id) else { return Ok(()) };
        if inbox.complete.is_some() {
            return Ok(());
        }
        // A rank that is ahead costs no memory: its push stays in the connection.
        let store = self.state.serving_store();
        let is_due = |(request, _): &mut (Request, u64)| match request {
            Request::Push(push) => store.is_some_and(|store| push.step <= store.version()),
            _ => true,
        };
        let Some((request, body_len)) = inbox.announced.take_if(is_due) else { return Ok(()) };

        let has_rank = inbox.ranks.is_some();
        let identity = self.state.identity().filter(|_| has_rank).map(|identity| &**identity);
        let lengths = buffer_lengths(&request, body_len, identity, self.config.memory_limit)?;
        if lengths.iter().try_fold(0u64, |sum, &len| sum.checked_add(len)) != Some(body_len) {
            return Err(protocol_violation("a body of the wrong length"));
        }
        let (mut buffers, mut reservations) = (Vec::with_capacity(lengths.len()), Vec::new());
        for len in lengths {
            match self.allocator.allocate_for_message(len as usize, &mut reservations) {
                Ok(buffer) => buffers.push(buffer),
                Err(error) if has_rank => {
                    self.fail(&error);
                    return Ok(());
                }
                // A peer with no rank must not end the job, for example with a large echo.
                Err(error) => return Err(Failure::of(&error)),
            }
        }
        inbox.arriving = Some((request, reservations));
        if has_rank {
            self.metrics.received_bytes += body_len;
        }
        self.actions.push_back(ShardAction::Land(id, buffers));
        Ok(())
    }
}

/// The length of each buffer that a request's body is received into. A push has keys and values
/// for each part, and then the state or a chunk. A pull has keys for each part.
///
/// `identity` is `None` if the connection has no rank.
fn buffer_lengths(
    request: &Request,
    body_len: u64,
    identity: Option<&ShardIdentity>,
    memory_limit: u64,
) -> Result<Vec<u64>, Failure> {
    match request {
        Request::Check(_) | Request::Claim(_) | Request::Echo(_) => {
            Ok(vec![blob_length(body_len)?])
        }
        // A plan holds a job, and a few addresses for each shard.
        Request::Reshard(_) => Ok(vec![body_len.min(2 * MAX_BLOB)]),
        Request::Copy(_) => Ok(vec![body_len.min(MAX_FILE_CHUNK as u64)]),
        Request::Pull(pull) => {
            let lengths = all_part_lengths(pull.parts.iter().copied(), identity, memory_limit)?;
            Ok(lengths.into_iter().map(|[keys, _]| keys).collect())
        }
        Request::Push(push) => {
            let mut lengths =
                all_part_lengths(pushes::parts_in_body(push), identity, memory_limit)?
                    .into_flattened();
            let state_len = push.close.map_or(0, |close| close.state_len);
            if state_len > MAX_STATE_BYTES.min(memory_limit) {
                let cause = format!(
                    "a trainer's state of {state_len} bytes exceeds the memory that the shard may use; keep less state"
                );
                return Err(Failure::new(Severity::Usage, cause).with_kind(FailureKind::Memory));
            }
            lengths.push(if push.chunk_of.is_some() { blob_length(body_len)? } else { state_len });
            Ok(lengths)
        }
        _ => Ok(Vec::new()),
    }
}

fn blob_length(len: u64) -> Result<u64, Failure> {
    if len > MAX_BLOB {
        return Err(protocol_violation("a job, chunk or echo of over 64 MiB"));
    }
    Ok(len)
}

/// The bytes of each part's keys and values. Together they must fit in `memory_limit`.
fn all_part_lengths(
    parts: impl Iterator<Item = PartHeader>,
    identity: Option<&ShardIdentity>,
    memory_limit: u64,
) -> Result<Vec<[u64; 2]>, Failure> {
    let identity = identity.ok_or_else(|| protocol_violation("it has no rank"))?;
    let lengths = parts.map(|part| part_lengths(&part, identity));
    let lengths = lengths.collect::<Result<Vec<_>, _>>()?;
    // A message has at most a gradient for each table, and fewer writes than that.
    if lengths.len() > 2 * Job::MAX_TABLES {
        return Err(protocol_violation("too many parts"));
    }
    let bytes = lengths.as_flattened().iter().fold(0u64, |sum, &len| sum.saturating_add(len));
    if bytes > memory_limit {
        let cause = format!(
            "a step's {bytes} bytes exceed the memory that it may use; use a smaller batch, or more pservers"
        );
        return Err(Failure::new(Severity::Usage, cause).with_kind(FailureKind::Memory));
    }
    Ok(lengths)
}

/// The bytes of one part's keys, and the bytes of its values.
fn part_lengths(part: &PartHeader, identity: &ShardIdentity) -> Result<[u64; 2], Failure> {
    let no_matching_table = || protocol_violation("a part that fits no table");
    let table = identity.job.tables.get(part.table as usize).ok_or_else(no_matching_table)?;
    let content = Content::from_wire(part.content).ok_or_else(no_matching_table)?;
    let width = content.width(table).ok_or_else(no_matching_table)? as u64;
    match (table.shape, part.rows) {
        (Shape::Dense { len }, 0) => Ok([0, 4 * identity.position.dense_range(len).len() as u64]),
        (Shape::Sparse { .. }, rows @ ..=MAX_ROWS) => Ok([8 * rows, 4 * width * rows]),
        _ => Err(no_matching_table()),
    }
}
