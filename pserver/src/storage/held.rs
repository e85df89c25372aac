//! The holder's side of second copies: it stores other shards' files, scrubs them and gives them back.
//!
//! Each copy is a subfolder of the holder's own folder. This work never waits for another process, so
//! two shards that hold each other's copies cannot wait for one another.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_disk::{Files, Listing};
use outrigger_transport::{Buf, ConnectionId, Message, Pool};
use prost::Message as _;

use super::StorageConfig;
use super::catalog::Catalog;
use super::incoming::{IncomingFile, read_chunk};
use super::scrub::Scrub;
use crate::Error;
use crate::checkpoint::names::{self, FileName};
use crate::wire::{
    CopyListing, CopyReply, CopyRequest, MAX_FILE_CHUNK, MAX_HELD_COPIES, Manifest, Reply,
    copy_listing, copy_reply, copy_request, one_line,
};

/// An owner's request, which the holder's shard passes on.
pub struct HeldTask {
    pub connection: ConnectionId,
    pub request: CopyRequest,
    pub body: Buf,
}

/// What the holder's shard must do for its held copies.
pub enum HeldDone {
    /// The connection's request has been served, and may have a reply.
    Served(ConnectionId, Option<Message>),
    /// Close this connection. An owner that is still there dials again, and compares its files anew.
    Close(ConnectionId),
    /// The folder has copies of the shards with these indices.
    Found(Vec<u32>),
}

/// The second copies that one shard holds for others.
pub struct HeldCopies {
    /// The holder's own folder.
    folder: Arc<dyn Files>,
    /// The copies whose owners have connected to this process, by the owners' indices.
    copies: BTreeMap<u32, HeldCopy>,
    config: StorageConfig,
    pool: Pool,
    /// When to look next for copies that no owner needs any more.
    next_sweep: Instant,
}

struct HeldCopy {
    catalog: Catalog,
    /// The oldest connection that may use the copy. An older one is a dead owner's, or has not heard
    /// of a loss.
    first_valid_connection: ConnectionId,
    incoming: Option<IncomingFile>,
    scrub: Scrub,
    next_scrub: Instant,
}

/// How often a holder looks for copies that no owner needs any more.
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

impl HeldCopies {
    pub fn new(folder: Arc<dyn Files>, config: StorageConfig, now: Instant) -> Self {
        Self { folder, copies: BTreeMap::new(), config, pool: Pool::new(), next_sweep: now }
    }

    /// Serves one request. An error is a failure of the holder's own disk.
    pub fn serve(&mut self, task: HeldTask, now: Instant) -> Result<HeldDone, Error> {
        let HeldTask { connection, request, body } = task;
        let is_full = self.copies.len() >= MAX_HELD_COPIES;
        let copy = match self.copies.entry(request.shard) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return Ok(HeldDone::Close(connection)),
            Entry::Vacant(entry) => {
                let files = self.folder.subfolder(&names::copy_folder(request.shard));
                entry.insert(HeldCopy::open(files, now + self.config.pause_between_scrubs)?)
            }
        };
        if connection < copy.first_valid_connection {
            return Ok(HeldDone::Close(connection));
        }
        copy.first_valid_connection = connection;
        let is_other_run = copy
            .catalog
            .storage_id()
            .zip(request.storage_id)
            .is_some_and(|(held, given)| held != given);
        let reply = match request.kind {
            _ if is_other_run => {
                let folder = one_line(&copy.catalog.path().display().to_string());
                Some((copy_reply::Kind::HasOtherRun(folder), None))
            }
            Some(copy_request::Kind::List(_)) => {
                let listing = copy.list(request.storage_id.is_none())?.encode_to_vec();
                Some((copy_reply::Kind::Listed(true), Some(self.pool.copy(&listing)?)))
            }
            Some(copy_request::Kind::Write(write)) if request.storage_id.is_some() => copy
                .write(&write, &body)?
                .map(|is_stored| (copy_reply::Kind::Stored(is_stored), None)),
            Some(copy_request::Kind::Read(read)) => {
                let (file_bytes, chunk) = copy.read(&read, &self.pool).unzip();
                Some((copy_reply::Kind::Read(copy_reply::Read { file_bytes }), chunk))
            }
            _ => return Ok(HeldDone::Close(connection)),
        };
        let to_message = |(kind, body): (_, Option<Buf>)| {
            Reply::Copy(CopyReply { kind: Some(kind) }).with_body(Vec::from_iter(body))
        };
        Ok(HeldDone::Served(connection, reply.map(to_message)))
    }

    /// When `upkeep` is next due.
    pub fn wake_at(&self) -> Instant {
        self.copies.values().map(|copy| copy.next_scrub).fold(self.next_sweep, Instant::min)
    }

    /// Sweeps or scrubs a little, if that is due. A damaged file is no longer listed, so its owner
    /// sends it again. Until then the file stays, since it may be all that is left.
    pub fn upkeep(&mut self, now: Instant) -> Result<Option<HeldDone>, Error> {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            return self.sweep().map(Some);
        }
        let Some(copy) = self.copies.values_mut().find(|copy| now >= copy.next_scrub) else {
            return Ok(None);
        };
        let (pause, damage) = copy.scrub.advance(&mut copy.catalog, self.config)?;
        copy.next_scrub = now + pause;
        let Some(damage) = damage else { return Ok(None) };
        warn_of_damage(&damage);
        let connection = copy.first_valid_connection;
        copy.first_valid_connection = ConnectionId(connection.0 + 1);
        Ok(Some(HeldDone::Close(connection)))
    }

    /// Deletes each copy that its owner has not asked for, once the job has moved past it. That
    /// happens when a new list of pservers gives the owner another holder.
    fn sweep(&mut self) -> Result<HeldDone, Error> {
        let own = list(&*self.folder)?;
        let versions = |listing: &Listing| {
            Vec::from_iter(listing.files.keys().filter_map(|name| names::version_of(name)))
        };
        let mut found = Vec::new();
        for shard in own.folders.iter().filter_map(|folder| names::copied_shard(folder)) {
            let catalog = Catalog::empty(self.folder.subfolder(&names::copy_folder(shard)));
            let held = list(&*catalog.files)?;
            // Two of the holder's own checkpoints are not enough, since the job may go back by one.
            let is_outdated = versions(&held).last().is_some_and(|&newest| {
                let own_versions = versions(&own);
                own_versions.len() > 2 && own_versions.iter().all(|&version| version > newest)
            });
            if self.copies.contains_key(&shard) || !is_outdated {
                found.push(shard);
                continue;
            }
            let ours = held.files.keys().filter(|name| FileName::parse(name).is_some());
            ours.map(String::as_str)
                .chain([names::INCOMING])
                .try_for_each(|it| catalog.remove_other(it))?;
            // This fails if someone has put files of their own there, and those stay.
            let _ = self.folder.remove(&names::copy_folder(shard));
        }
        Ok(HeldDone::Found(found))
    }
}

impl HeldCopy {
    fn open(files: Arc<dyn Files>, next_scrub: Instant) -> Result<Self, Error> {
        let (listing, mut catalog) = (list(&*files)?, Catalog::empty(files));
        if !listing.files.is_empty() {
            // A killed process may have left a name that is not durable yet.
            catalog.sync()?;
        }
        catalog.reread(&listing)?;
        catalog.damaged().for_each(|(_, damage)| warn_of_damage(damage));
        let (first_valid_connection, scrub) = (ConnectionId(0), Scrub::default());
        Ok(Self { catalog, first_valid_connection, incoming: None, scrub, next_scrub })
    }

    fn list(&mut self, wants_identity: bool) -> Result<CopyListing, Error> {
        let on_disk = list(&*self.catalog.files)?;
        if self.catalog.intact_files().any(|name| !on_disk.files.contains_key(&name.to_string())) {
            self.catalog.reread(&on_disk)?;
            self.catalog.damaged().for_each(|(_, damage)| warn_of_damage(damage));
        }
        // An owner may die before it names its own version 0. That version holds no training, so
        // a damaged copy of it must not keep the shard from beginning anew.
        let first = FileName::Checkpoint(0);
        if wants_identity
            && self.catalog.versions().into_iter().eq([0])
            && !self.catalog.check(first, &first.to_string())?
        {
            self.catalog.remove(first)?;
        }
        let is_intact = |&(version, _): &_| self.catalog.is_intact(FileName::Checkpoint(version));
        let checkpoints = self.catalog.entries().rev().filter(is_intact).map(|(version, entry)| {
            copy_listing::Checkpoint { version, row_files: entry.row_files.clone() }
        });
        let identity =
            self.catalog.identity().filter(|_| wants_identity).map(|identity| Manifest {
                job: Some(identity.job.to_wire()),
                position: Some(identity.position),
                storage_id: identity.storage_id,
                run: identity.run,
                ..Manifest::default()
            });
        Ok(CopyListing {
            checkpoints: checkpoints.collect(),
            files: self.catalog.intact_files().map(|name| name.to_string()).collect(),
            partial_file: self
                .incoming
                .as_ref()
                .map_or(String::new(), |file| file.name.to_string()),
            partial_bytes: self.incoming.as_ref().map_or(0, IncomingFile::offset),
            identity,
        })
    }

    /// Takes a chunk. After a file's last chunk, says whether the file is stored.
    fn write(&mut self, write: &copy_request::Write, chunk: &[u8]) -> Result<Option<bool>, Error> {
        let is_last = write.offset.saturating_add(chunk.len() as u64) >= write.file_bytes;
        let mut file = match (FileName::parse(&write.name), self.incoming.take()) {
            (Some(name), _) if write.offset == 0 => {
                IncomingFile::begin(&self.catalog, name, write.file_bytes)?
            }
            (Some(name), Some(file))
                if (name, write.offset, write.file_bytes)
                    == (file.name, file.offset(), file.bytes) =>
            {
                file
            }
            _ => return Ok(is_last.then_some(false)),
        };
        file.write(&self.catalog, chunk)?;
        if !is_last {
            self.incoming = Some(file);
            return Ok(None);
        }
        let name = file.name;
        let is_stored = file.finish(&mut self.catalog, None)?;
        if let FileName::Checkpoint(version) = name
            && is_stored
            && !write.kept_versions.is_empty()
        {
            let mut obsolete = Vec::from_iter(self.catalog.versions());
            obsolete.retain(|earlier| *earlier < version && !write.kept_versions.contains(earlier));
            self.catalog.retire(&obsolete, &[])?;
        }
        Ok(Some(is_stored))
    }

    /// The size of a file, and a chunk of it. `None` if the file cannot be read.
    fn read(&self, read: &copy_request::Read, pool: &Pool) -> Option<(u64, Buf)> {
        let file = self.catalog.files.open(&FileName::parse(&read.name)?.to_string()).ok()?;
        let limit = (read.limit as usize).min(MAX_FILE_CHUNK);
        Some((file.size(), read_chunk(&*file, read.offset, limit, pool).ok()?))
    }
}

fn warn_of_damage(damage: &str) {
    tracing::warn!("{damage}; its owner will send it again");
}

/// A folder that does not exist is empty.
fn list(files: &dyn Files) -> Result<Listing, Error> {
    match files.list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Listing::default()),
        listed => listed.map_err(Error::disk("list", files.path())),
    }
}
