//! A shard's part in its job's object store: which checkpoints it uploads, what waits for them, and
//! when it looks for its checkpoints there.
//!
//! The pushes say whether a checkpoint is uploaded, so all shards upload the same versions. Only the
//! job's last version is waited for: the shard does not list it, or exit, before the store has it.

use std::time::{Duration, Instant};

use super::copies::{FetchState, KnownJob, Source};
use super::{Shard, ShardAction};
use crate::generation::Generation;
use crate::storage::{DiskTask, FoundCopy};
use crate::upload::UploadEvent;
use crate::wire::status;
use crate::{FailureKind, Severity};

/// An upload that has taken this long is logged, and again after each such time.
const LAG_NOTICE_PERIOD: Duration = Duration::from_secs(30);

/// What a shard knows of its object store. Without a store it stays at its default.
#[derive(Default)]
pub struct UploadState {
    /// The job's prefix in the store.
    pub url: Option<String>,
    /// The generation of the shard's tables, if it has any. Uploads of another no longer count.
    generation: Option<Generation>,
    /// The version that is to be uploaded once its checkpoint has been written.
    planned: Option<u64>,
    running: Option<RunningUpload>,
    /// The newest version that this process has found or put in the store.
    stored: Option<u64>,
    failed_attempts: u64,
    search: StoreSearch,
    /// Whether the disk is fetching checkpoints from the store.
    pub is_fetching: bool,
}

/// The newest upload that the shard has asked for, until it ends.
struct RunningUpload {
    version: u64,
    /// Since when the shard has had an upload running, without any of them ending.
    since: Instant,
    next_notice: Instant,
    /// Why the latest attempt failed.
    cause: Option<String>,
}

/// How far a vacant shard has come in looking for its checkpoints in the store.
#[derive(Default)]
enum StoreSearch {
    #[default]
    NotBegun,
    Running,
    /// What the store has of the shard with this index.
    Done(u32, FoundCopy),
}

impl Shard {
    /// Has the shard keep its checkpoints under `url` too. Its disk must know of that store.
    pub fn use_object_store(&mut self, url: String) {
        self.uploads.url = Some(url);
    }

    pub(super) fn has_object_store(&self) -> bool {
        self.uploads.url.is_some()
    }

    /// Forgets the uploads of a generation that the shard leaves.
    pub(super) fn forget_uploads(&mut self) {
        let UploadState { url, failed_attempts, .. } = std::mem::take(&mut self.uploads);
        self.uploads = UploadState { url, failed_attempts, ..UploadState::default() };
    }

    /// Forgets what the store had of a vacant shard.
    pub(super) fn forget_store_search(&mut self) {
        self.uploads.search = StoreSearch::NotBegun;
    }

    /// Notes that the step that now begins leads to a checkpoint of `version` that all shards upload.
    pub(super) fn plan_upload(&mut self, version: u64) {
        self.uploads.planned = self.has_object_store().then_some(version);
    }

    /// Begins the planned upload, and that of the job's last version, if their checkpoints are there.
    pub(super) fn begin_due_uploads(&mut self) {
        let planned = self.uploads.planned.take_if(|version| self.checkpoints.contains(version));
        if let Some(version) = self.unstored_last_version().or(planned) {
            self.begin_upload(version);
        }
    }

    /// Forgets a plan that a load has overtaken. A shard that has only just got its tables uploads
    /// their `version`, since an earlier process may have died while it did.
    pub(super) fn plan_upload_after_load(&mut self, version: u64, is_rollback: bool) {
        self.uploads.generation = self.generations.open;
        self.uploads.planned = (self.has_object_store() && !is_rollback).then_some(version);
        (self.uploads.search, self.uploads.is_fetching) = (StoreSearch::NotBegun, false);
        self.begin_due_uploads();
    }

    fn begin_upload(&mut self, version: u64) {
        let earlier = self.uploads.running.take();
        if earlier.as_ref().is_none_or(|earlier| earlier.version != version) {
            self.actions.push_back(ShardAction::Disk(DiskTask::Upload { version, suspect: None }));
        }
        let new = RunningUpload {
            version,
            since: self.now,
            next_notice: self.now + LAG_NOTICE_PERIOD,
            cause: None,
        };
        self.uploads.running = Some(RunningUpload { version, ..earlier.unwrap_or(new) });
    }

    /// Whether the shard would rather not be given another checkpoint to upload now.
    pub(super) fn is_uploading(&self) -> bool {
        self.uploads.planned.is_some() || self.uploads.running.is_some()
    }

    /// The job's last version, while it is on the shard's disk and not in its store.
    pub fn unstored_last_version(&self) -> Option<u64> {
        let is_unstored = self.has_object_store() && self.uploads.stored != self.last_version;
        self.last_version.filter(|_| is_unstored && self.is_finished())
    }

    pub fn handle_upload(&mut self, event: UploadEvent, now: Instant) {
        self.now = now;
        if self.has_ended() {
            return;
        }
        match event {
            UploadEvent::Stored(generation, version) => {
                if self.uploads.generation == Some(generation) {
                    self.handle_stored(version);
                }
            }
            UploadEvent::Retrying(cause) => {
                self.uploads.failed_attempts += 1;
                let Some(running) = &mut self.uploads.running else { return };
                if running.cause.replace(cause).is_none() {
                    running.next_notice = now;
                    self.log_upload_lag();
                }
            }
            UploadEvent::Damaged { version, file } => {
                if self.uploads.running.as_ref().is_some_and(|running| running.version == version) {
                    let task = DiskTask::Upload { version, suspect: Some(file) };
                    self.actions.push_back(ShardAction::Disk(task));
                }
            }
            UploadEvent::Failed(error) => self.fail(&error),
        }
    }

    fn handle_stored(&mut self, version: u64) {
        self.uploads.stored = self.uploads.stored.max(Some(version));
        if let Some(RunningUpload { since, cause, .. }) =
            self.uploads.running.take_if(|running| running.version == version)
            && (cause.is_some() || self.now - since >= LAG_NOTICE_PERIOD)
        {
            let (url, waited) = (self.url(), self.now - since);
            tracing::info!("{url:?} has step {version} now, after {waited:.0?}");
        }
        if self.last_version == Some(version) {
            self.deadlines.note_progress(self.now);
            self.end_if_all_have_left();
            self.serve_all();
        }
    }

    /// Takes the news that a checkpoint is too damaged to be uploaded. A later one will do, unless
    /// this was the last.
    pub(super) fn handle_not_uploaded(&mut self, version: u64, cause: &str) {
        self.uploads.running.take_if(|running| running.version == version);
        let problem = format!("cannot upload step {version}: {cause}");
        if self.last_version != Some(version) {
            return tracing::warn!("{problem}; a later checkpoint will be uploaded instead");
        }
        let cause =
            format!("{problem}; start the job again, which repairs or rewrites that checkpoint");
        self.abort(self.own_failure(Severity::Transient, &cause).with_kind(FailureKind::Disk));
    }

    /// If a notice is due, logs how far the store is behind.
    pub(super) fn log_upload_lag(&mut self) {
        let Some(running) = &mut self.uploads.running else { return };
        if self.now < running.next_notice {
            return;
        }
        running.next_notice = self.now + LAG_NOTICE_PERIOD;
        let (version, waited) = (running.version, self.now - running.since);
        let cause = running.cause.as_ref().map_or(String::new(), |cause| format!(" ({cause})"));
        let step = self.state.store().map_or(version, |store| store.version());
        let lag = match self.uploads.stored {
            Some(stored) => {
                format!("is {} steps behind, at step {stored}", step.saturating_sub(stored))
            }
            None => "has had no checkpoint from this process".into(),
        };
        let url = self.url();
        tracing::warn!(
            "{url:?} {lag}: uploading step {version} has taken {waited:.0?} so far{cause}"
        );
    }

    /// Names the store for a notice, if the shard is waiting for it.
    pub(super) fn awaited_store(&self) -> Option<String> {
        let is_awaited = self.unstored_last_version().is_some()
            || matches!(self.uploads.search, StoreSearch::Running)
            || self.surveys.store
            || self.uploads.is_fetching;
        let cause = self.uploads.running.as_ref().and_then(|running| running.cause.as_ref());
        let cause = cause.map_or(String::new(), |cause| format!(" ({cause})"));
        is_awaited.then(|| format!("the object store under {:?}{cause}", self.url()))
    }

    /// Looks in the store for the checkpoints of a vacant shard with this index.
    pub(super) fn locate_in_store(&mut self, shard: u32) -> KnownJob {
        match &self.uploads.search {
            _ if !self.has_object_store() => return KnownJob::None,
            StoreSearch::Done(index, found) if *index == shard => {
                let FoundCopy::Checkpoints { identity, newest_version: version } = found.clone()
                else {
                    return KnownJob::None;
                };
                return KnownJob::Some { identity, version, source: Some(Source::Store) };
            }
            StoreSearch::Running => {}
            StoreSearch::NotBegun | StoreSearch::Done(..) => {
                self.uploads.search = StoreSearch::Running;
                self.actions.push_back(ShardAction::Disk(DiskTask::LocateInStore(shard)));
            }
        }
        KnownJob::NotYet
    }

    pub(super) fn handle_located_in_store(&mut self, shard: u32, found: FoundCopy) {
        self.uploads.search = StoreSearch::Done(shard, found);
    }

    /// Starts to fetch the store's checkpoints into a loaded shard's folder. Until they have come,
    /// the shard lists none.
    pub(super) fn fetch_from_store(&mut self) {
        let identity = self.state.expect_loaded().store.identity.clone();
        (self.copies.fetch, self.uploads.is_fetching) = (FetchState::Running, true);
        self.actions.push_back(ShardAction::Disk(DiskTask::FetchFromStore(identity)));
    }

    pub(super) fn upload_status(&self, now: Instant) -> Option<status::Uploads> {
        let UploadState { running, stored, failed_attempts, .. } = &self.uploads;
        self.has_object_store().then(|| status::Uploads {
            stored: *stored,
            running_time: running
                .as_ref()
                .map_or(0, |running| (now - running.since).as_micros() as u64),
            failed_attempts: *failed_attempts,
        })
    }

    fn url(&self) -> &str {
        self.uploads.url.as_deref().unwrap_or_default()
    }
}
