//! Passes on the requests of the shards whose second copies this shard holds.

use std::time::{Duration, Instant};

use outrigger_transport::{Buf, ConnectionId};

use super::{Dispatch, DispatchResult, Shard, ShardAction};
use crate::generation::Generation;
use crate::storage::{CopyOwner, HeldDone, HeldTask};
use crate::wire::{CopyReply, CopyRequest, MAX_HELD_COPIES, Reply, Scope, copy_reply};

/// How long an owner has to dial again, and so to show that it is alive.
const OWNER_PROBE_TIME: Duration = Duration::from_secs(2);

/// What a shard knows of a connection from another shard.
#[derive(Default)]
pub struct OwnerConnection {
    /// The shard whose checkpoints the peer has.
    owned_shard: Option<CopyOwner>,
    /// Whether the held copies have yet to serve the peer's last request.
    pub is_being_served: bool,
    /// Until when the peer's request waits for the present owner to dial again.
    probe_end: Option<Instant>,
}

impl Shard {
    /// Passes an owner's request on. The connection's next request waits until this one is served.
    pub(super) fn hold(
        &mut self,
        id: ConnectionId,
        request: &CopyRequest,
        body: &[Buf],
    ) -> DispatchResult {
        let owner = (Generation(request.generation), request.shard);
        if request.storage_id.is_some() {
            if self.copies.held_shards.len() < MAX_HELD_COPIES {
                self.copies.held_shards.insert(owner);
            }
            self.owner_connection(id).owned_shard = Some(owner);
        } else if request.read_of_folder().is_none() {
            match self.has_live_owner(id, owner) {
                None => return Ok(Dispatch::Deferred),
                Some(true) => {
                    let kind = Some(copy_reply::Kind::HasLiveOwner(true));
                    return self.reply(id, Reply::Copy(CopyReply { kind }), Vec::new());
                }
                Some(false) => {}
            }
        }
        self.owner_connection(id).is_being_served = true;
        let (request, body) = (request.clone(), body.first().cloned().unwrap_or_default());
        self.actions.push_back(ShardAction::Hold(HeldTask::Request {
            connection: id,
            request,
            body,
        }));
        Ok(Dispatch::Done)
    }

    fn owner_connection(&mut self, id: ConnectionId) -> &mut OwnerConnection {
        &mut self.inboxes.get_mut(&id).expect("the request came on an open connection").owner
    }

    /// Whether another process than the peer of `asker` runs as this shard, or `None` until that is
    /// known. Otherwise a trainer with a wrong list of pservers could make a twin of a running shard.
    ///
    /// A dead host's connection stays open for a while. So this closes the owner's connection, and
    /// sees whether the owner dials again.
    fn has_live_owner(&mut self, asker: ConnectionId, shard: CopyOwner) -> Option<bool> {
        let process = self.inboxes[&asker].incarnation;
        let owners = self.connections_where(|it| {
            it.owner.owned_shard == Some(shard) && it.incarnation != process
        });
        let (now, has_dialled_again) = (self.now, owners.iter().any(|&owner| owner > asker));
        if !has_dialled_again && !owners.is_empty() {
            owners.into_iter().for_each(|owner| self.close(owner));
            self.owner_connection(asker).probe_end = Some(now + OWNER_PROBE_TIME);
        }
        let probe_end = &mut self.owner_connection(asker).probe_end;
        probe_end.take_if(|end| has_dialled_again || now >= *end);
        probe_end.is_none().then_some(has_dialled_again)
    }

    /// Serves the requests that wait for an owner to dial again, if it has or if its time is up.
    pub(super) fn check_owner_probes(&mut self) {
        for id in self.connections_where(|inbox| inbox.owner.probe_end.is_some()) {
            self.serve(id);
        }
    }

    pub fn handle_held(&mut self, done: HeldDone, now: Instant) {
        self.now = now;
        match done {
            HeldDone::Found(shards) => self.copies.held_shards = shards.into_iter().collect(),
            HeldDone::Surveyed(findings) => {
                self.handle_surveyed(Scope::Folders, findings);
                self.serve_all();
            }
            HeldDone::Close(id) if self.inboxes.contains_key(&id) => self.close(id),
            HeldDone::Close(_) => {}
            HeldDone::Served(id, reply) => {
                let Some(inbox) = self.inboxes.get_mut(&id) else { return };
                inbox.owner.is_being_served = false;
                self.actions.extend(reply.map(|reply| ShardAction::Send(id, reply)));
                self.serve(id);
            }
        }
    }
}
