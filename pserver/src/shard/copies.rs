//! A shard's own second copy: where it is, and when the shard looks for it or fetches from it.
//!
//! A pserver has no list of its job's shards, so each trainer says where the copy is. The disk gives
//! a holder that cannot be reached only a moment, and then stalls. The shard repeats the task, with
//! the newest address, until its timeout.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use outrigger_transport::{Address, ConnectionId};

use super::state::ShardState;
use super::{Dispatch, DispatchResult, Shard, ShardAction, protocol_violation};
use crate::generation::Generation;
use crate::settings::{NO_SECOND_COPY, PSERVERS, RECONNECT_TIMEOUT};
use crate::storage::{CopyOwner, DiskTask, FoundCopy, Holder, StorageReport};
use crate::store::ShardIdentity;
use crate::wire::{Claim, CopyPlace, Failure};
use crate::{Error, FailureKind, Severity};

const HOLDER: &str = "the holder of its second copy";

/// What a shard knows of its second copy, and of the copies that it holds.
#[derive(Default)]
pub struct CopyState {
    /// The holder that the disk uses, or `None` for parity, with the worker that said so. The lowest
    /// worker decides, since trainers may know a pserver by different names.
    choice: Option<(u32, Option<Holder>)>,
    pub fetch: FetchState,
    /// The shard's holder under an earlier list of pservers, until the shard has fetched from it.
    pub former_holder: Option<Holder>,
    /// The holders that the disk has been told to ask.
    locating: Vec<Holder>,
    /// Why the folder of a vacant shard cannot be loaded, if the folder is not just empty.
    pub damage: Option<Error>,
    /// Whether a restore has begun since the folder was last read.
    may_be_partly_restored: bool,
    pub stall: Option<Stall>,
    /// The shards whose copies this shard holds.
    pub held_shards: BTreeSet<CopyOwner>,
    pub report: StorageReport,
}

/// Whether a loaded shard has fetched the checkpoints that only its holder has. The folder may be
/// out of date or partly restored, so the shard lists no checkpoints before that.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum FetchState {
    #[default]
    Due,
    Running,
    Done,
}

/// A time in which the holder could not be reached.
pub struct Stall {
    since: Instant,
    pub cause: String,
}

/// A connection's search for the second copy of a vacant shard.
pub struct Search {
    holder: Holder,
    /// `None` until the holder has answered.
    found: Option<FoundCopy>,
}

/// What a shard has of a job.
pub enum KnownJob {
    /// The holder of the shard's second copy, or the object store, has yet to answer.
    NotYet,
    None,
    /// With a `source`, the shard has yet to fetch the job from there.
    Some {
        identity: Arc<ShardIdentity>,
        version: u64,
        source: Option<Source>,
    },
}

/// Where a vacant shard has found its checkpoints.
pub enum Source {
    Holder(Holder),
    Store,
}

impl CopyState {
    pub fn holder(&self) -> Option<&Holder> {
        self.choice.as_ref()?.1.as_ref()
    }

    /// Forgets the holder and the damage of a folder that the disk leaves.
    pub fn leave_generation(&mut self) {
        (self.choice, self.former_holder, self.damage) = (None, None, None);
        (self.fetch, self.may_be_partly_restored) = (FetchState::Due, false);
    }
}

impl Shard {
    /// The holder at `address`, unless this shard keeps no second copy.
    pub(super) fn holder_at(
        &self,
        id: ConnectionId,
        address: &str,
        owner: u32,
    ) -> Result<Option<Holder>, Failure> {
        if !self.config.keeps_second_copy {
            return Ok(None);
        }
        Ok(Some(Holder { address: self.address_from(id, address)?, owner }))
    }

    /// Where this shard finds another one that the trainer on this connection knows by `address`.
    pub(super) fn address_from(&self, id: ConnectionId, address: &str) -> Result<Address, Failure> {
        let mut address: Address =
            address.parse().map_err(|_| protocol_violation("an impossible address"))?;
        // A loopback address means the trainer's own host, which may not be this one.
        let is_loopback = address.host() == "localhost"
            || address.host().parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let trainer_host = self.inboxes.get(&id).and_then(|inbox| inbox.host);
        if let Some(host) = trainer_host.map(|host| host.to_canonical())
            && is_loopback
            && !host.is_loopback()
        {
            address = Address::new(host.to_string(), address.port());
        }
        Ok(address)
    }

    /// What the shard has of a job: in memory, or else in the second copy that a trainer names, or
    /// else in the object store. The trainer takes the shard for the one with this `index` in `generation`.
    /// A shard whose folder is damaged, and that finds no copy, ends the job.
    pub(super) fn known_job(
        &mut self,
        id: ConnectionId,
        generation: Generation,
        index: u32,
        place: Option<&CopyPlace>,
    ) -> Result<KnownJob, Failure> {
        if let Some(store) = self.state.store() {
            let (identity, version) = (store.identity.clone(), store.version());
            return Ok(KnownJob::Some { identity, version, source: None });
        }
        if self.begin_opening_generation(generation) {
            return Ok(KnownJob::NotYet);
        }
        let holder = match place {
            Some(CopyPlace { shard, holder, former_holder }) => {
                let address = if former_holder.is_empty() { holder } else { former_holder };
                self.holder_at(id, address, *shard)?
            }
            None => None,
        };
        if let Some(holder) = holder {
            let search = &mut self.inboxes.get_mut(&id).expect("the connection is open").search;
            search.take_if(|search| search.holder != holder);
            match &search.get_or_insert(Search { holder: holder.clone(), found: None }).found {
                Some(FoundCopy::Checkpoints { identity, newest_version }) => {
                    let (identity, version) = (identity.clone(), *newest_version);
                    return Ok(KnownJob::Some {
                        identity,
                        version,
                        source: Some(Source::Holder(holder)),
                    });
                }
                Some(FoundCopy::InUse) => {
                    let cause = format!(
                        "it has nothing in {:?}, and shard {} is running in another pserver; check {PSERVERS}, or stop that pserver",
                        self.config.folder, holder.owner
                    );
                    return Err(Failure::new(Severity::Fatal, cause));
                }
                // The holder has lost its copy during the restore, so load the files that came before that.
                Some(FoundCopy::Nothing) if mem::take(&mut self.copies.may_be_partly_restored) => {
                    self.copies.choice = None;
                    self.begin_opening(DiskTask::OpenGeneration(generation));
                    return Ok(KnownJob::NotYet);
                }
                Some(FoundCopy::Nothing) => {}
                None => {
                    if !self.copies.locating.contains(&holder) {
                        self.copies.locating.push(holder.clone());
                        self.actions.push_back(ShardAction::Disk(DiskTask::Locate(holder)));
                    }
                    return Ok(KnownJob::NotYet);
                }
            }
        }
        match self.locate_in_store(index) {
            KnownJob::None => {}
            found => return Ok(found),
        }
        let Some(damage) = self.copies.damage.take() else { return Ok(KnownJob::None) };
        self.fail(&damage);
        Ok(KnownJob::NotYet)
    }

    pub(super) fn handle_located(&mut self, holder: &Holder, found: Result<FoundCopy, String>) {
        self.copies.locating.retain(|other| other != holder);
        let found = match found {
            Ok(found) => found,
            Err(cause) => return self.note_stall(HOLDER, cause, false),
        };
        self.copies.stall = None;
        for search in self.inboxes.values_mut().filter_map(|inbox| inbox.search.as_mut()) {
            if search.holder == *holder {
                search.found = Some(found.clone());
            }
        }
    }

    /// Starts to fill a vacant shard's folder from the copy that it has found.
    pub(super) fn restore(
        &mut self,
        source: Source,
        identity: Arc<ShardIdentity>,
    ) -> DispatchResult {
        self.uploads.is_fetching = matches!(source, Source::Store);
        self.copies.may_be_partly_restored = true;
        self.begin_opening(match source {
            Source::Holder(holder) => DiskTask::Restore(holder, identity),
            Source::Store => DiskTask::RestoreFromStore(identity),
        });
        Ok(Dispatch::Deferred)
    }

    /// Takes the word of a trainer of this job on where the second copy belongs.
    pub(super) fn choose_holder(
        &mut self,
        id: ConnectionId,
        worker: u32,
        place: Option<&CopyPlace>,
        own_index: u32,
    ) -> Result<(), Failure> {
        let holder = match place {
            Some(place) => self.holder_at(id, &place.holder, own_index)?,
            None => None,
        };
        let earlier = &self.copies.choice;
        if earlier.as_ref().is_some_and(|(lower, _)| *lower < worker) {
            return Ok(());
        }
        if earlier.as_ref().is_none_or(|(_, earlier)| *earlier != holder) {
            self.actions.push_back(ShardAction::Disk(DiskTask::UseHolder(holder.clone())));
        }
        self.copies.choice = Some((worker, holder));
        Ok(())
    }

    /// Has the disk protect checkpoints by parity, until a trainer names a holder again.
    pub(super) fn forget_holder(&mut self) {
        if self.copies.choice.take().is_some() {
            self.actions.push_back(ShardAction::Disk(DiskTask::UseHolder(None)));
        }
    }

    /// Says whether a loaded shard has every checkpoint that its holder has, and otherwise starts to
    /// fetch them.
    pub(super) fn has_fetched(&mut self) -> bool {
        if self.copies.fetch == FetchState::Due {
            self.copies.fetch = match self.copies.former_holder.as_ref().or(self.copies.holder()) {
                Some(holder) => {
                    self.actions.push_back(ShardAction::Disk(DiskTask::Fetch(holder.clone())));
                    FetchState::Running
                }
                None => FetchState::Done,
            };
        }
        self.copies.fetch == FetchState::Done
    }

    /// Starts to fetch from the next further source that a Claim asks for: first the former holder,
    /// and then the object store. Takes that source out of the Claim. Returns `false` if none is left.
    pub(super) fn fetch_elsewhere(
        &mut self,
        id: ConnectionId,
        claim: &mut Claim,
    ) -> Result<bool, Failure> {
        if let Some(place) = claim.copy.as_mut().filter(|place| !place.former_holder.is_empty()) {
            let address = mem::take(&mut place.former_holder);
            if let Some(holder) = self.holder_at(id, &address, place.shard)? {
                (self.copies.former_holder, self.copies.fetch) = (Some(holder), FetchState::Due);
                return Ok(!self.has_fetched());
            }
        }
        claim.fetch_elsewhere = false;
        if self.has_object_store() {
            self.fetch_from_store();
        }
        Ok(self.has_object_store())
    }

    /// Takes the news that a task other than Locate has stalled. A write goes on at once, and any
    /// other task begins anew if its request is still waiting.
    pub(super) fn handle_stalled(&mut self, cause: String, has_progressed: bool) {
        let peer = match self.generations.requester {
            Some(_) => "a pserver that it needs for the move",
            None => HOLDER,
        };
        if self.write.is_some() {
            self.actions.push_back(ShardAction::Disk(DiskTask::Commit));
        } else if matches!(self.state, ShardState::Opening) {
            self.become_vacant();
        } else {
            self.copies.fetch = FetchState::Due;
        }
        self.note_stall(peer, cause, has_progressed);
    }

    /// Records that `peer` cannot be reached, and ends the job if that has lasted for the timeout.
    fn note_stall(&mut self, peer: &str, cause: String, has_progressed: bool) {
        let earlier = self.copies.stall.take().filter(|_| !has_progressed);
        let since = earlier.map_or(self.now, |stall| stall.since);
        if !self.is_overdue(since.max(self.deadlines.running_since)) {
            self.copies.stall = Some(Stall { since, cause });
        } else if self.may_exit() {
            self.end(None);
        } else {
            let cause = format!(
                "{peer} has been out of reach for {:?} ({cause}); start that pserver and let the \
                 pservers reach each other, or raise {RECONNECT_TIMEOUT}, or give them {NO_SECOND_COPY} if their storage is redundant",
                self.config.timeout
            );
            self.abort(
                self.own_failure(Severity::Transient, &cause).with_kind(FailureKind::Timeout),
            );
        }
    }
}
