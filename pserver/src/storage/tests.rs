//! One folder with parity. The simulator and `tests/job` cover second copies.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use super::*;
use crate::checkpoint::names::FileName;
use crate::checkpoint::tests::{contents, step, store};
use crate::fixtures::{MemoryFiles, save};
use crate::placement::mix;
use crate::store::{ChunkConfig, Store};

/// A shard with no holder, which keeps its newest three checkpoints.
struct LoneShard {
    store: Store,
    files: MemoryFiles,
    folder: CheckpointFolder,
    /// The contents of each checkpoint that has been written.
    saved: BTreeMap<u64, Vec<Vec<u8>>>,
}

impl LoneShard {
    /// The shard has this many rows, and has saved them once.
    fn new(rows: u64, chunk_rows: usize) -> Self {
        let store = store(ChunkConfig { chunk_len: 18 * chunk_rows, ..ChunkConfig::TINY }, 1, None);
        let files = MemoryFiles::default();
        let mut shard = Self { store, folder: files.folder(), files, saved: BTreeMap::new() };
        shard.perform(DiskTask::UseHolder(None));
        shard.step_and_save(0..rows);
        shard
    }

    fn perform(&mut self, task: DiskTask) -> DiskDone {
        self.folder.perform(task, &self.store.allocator).unwrap()
    }

    fn step_and_save(&mut self, keys: impl IntoIterator<Item = u64>) {
        step(&mut self.store, keys);
        self.perform(DiskTask::Retire(Vec::from_iter(self.store.version().checked_sub(3))));
        self.saved.insert(self.store.version(), contents(&self.store));
        save(&mut self.store, &mut self.folder, |_| {});
    }

    fn names(&self, extension: &str) -> Vec<String> {
        self.files.lock().keys().filter(|name| name.ends_with(extension)).cloned().collect()
    }

    fn bytes(&self) -> usize {
        self.files.lock().values().map(Vec::len).sum()
    }

    fn damage(&self, name: &str) {
        self.files.lock().get_mut(name).unwrap()[30] ^= 1;
    }

    fn scrub_twice(&mut self) {
        for _ in 0..2 {
            while self.folder.scrub_chunk().unwrap() != self.folder.config.pause_between_scrubs {}
        }
    }

    /// Loses each file of `files` in turn, and returns the oldest version that a restart then loads.
    fn oldest_version_after_any_loss(&self, files: &BTreeMap<String, Vec<u8>>) -> u64 {
        let mut oldest = u64::MAX;
        for (name, is_deleted) in files.keys().flat_map(|name| [(name, false), (name, true)]) {
            let (copy, mut files) = (MemoryFiles::default(), files.clone());
            *files.get_mut(name).unwrap().last_mut().unwrap() ^= 1;
            files.retain(|other, _| other != name || !is_deleted);
            *copy.lock() = files;
            let loaded =
                copy.load(&self.store.allocator).unwrap_or_else(|| panic!("{name} is fatal"));
            assert!(contents(&loaded) == self.saved[&loaded.version()], "without {name}");
            oldest = oldest.min(loaded.version());
        }
        oldest
    }
}

#[test]
fn the_loss_of_any_file_costs_at_most_the_newest_checkpoint() {
    let mut shard = LoneShard::new(200, 4);
    for version in 1..40 {
        let oldest = shard.oldest_version_after_any_loss(&shard.files.lock());
        assert_eq!(oldest, (version - 1).max(1));
        shard.step_and_save((0..1 + mix(version) % 9).map(|index| mix(version << 8 | index) % 220));
    }
}

#[test]
fn the_last_checkpoint_survives_the_loss_of_any_file() {
    let mut shard = LoneShard::new(200, 4);
    shard.step_and_save(0..3);
    step(&mut shard.store, 3..6);
    shard.store.progress.is_last = true;
    shard.saved.insert(3, contents(&shard.store));
    save(&mut shard.store, &mut shard.folder, |_| {});
    assert_eq!(shard.oldest_version_after_any_loss(&shard.files.lock()), 3);
}

#[test]
fn parity_takes_less_space_than_checkpoints_that_share_no_file() {
    const ROWS: u64 = 20_000;
    let mut shard = LoneShard::new(ROWS, 150);
    let first = shard.names(".rows").remove(0);
    let one_checkpoint = shard.files.lock()[&first].len();
    for version in 2..200 {
        shard.step_and_save((0..ROWS / 100).map(|index| mix(version << 32 | index) % ROWS));
    }
    assert!(10 * shard.bytes() < 23 * one_checkpoint, "{} for {one_checkpoint}", shard.bytes());
}

#[test]
fn checkpoints_that_share_no_file_get_no_parity() {
    let mut shard = LoneShard::new(20, 4);
    (0..4).for_each(|_| shard.step_and_save(0..20));
    assert!(shard.names(".parity").is_empty() && shard.names(".rows").len() == 3);
}

#[test]
fn the_scrub_repairs_a_row_file_and_replaces_a_parity_file() {
    let mut shard = LoneShard::new(200, 4);
    (0..5).for_each(|key| shard.step_and_save([key]));
    let name = shard.names(".rows").remove(1);
    let intact = shard.files.lock().clone();
    shard.damage(&name);
    shard.scrub_twice();
    assert!(*shard.files.lock() == intact);
    assert_eq!((shard.folder.report().repaired_files, shard.folder.report().damaged_files), (1, 0));

    let parity = shard.names(".parity").pop().unwrap();
    shard.damage(&parity);
    shard.scrub_twice();
    shard.folder.cover_named_files().unwrap();
    let mut files = shard.files.lock().clone();
    files.remove(&parity);
    assert_eq!(shard.oldest_version_after_any_loss(&files), 5);
}

#[test]
fn a_checkpoint_that_would_build_on_a_lost_file_is_abandoned() {
    let mut shard = LoneShard::new(200, 4);
    shard.step_and_save([0]);
    shard.damage(&shard.names(".rows").pop().unwrap());
    shard.step_and_save([1]);
    assert_eq!(shard.folder.catalog.versions(), [1, 2].into());
    let DiskDone::Loaded { store, .. } = shard.perform(DiskTask::Load(u64::MAX)) else { panic!() };
    assert!(contents(&store) == shard.saved[&1]);
}

#[test]
fn with_every_checkpoint_lost_the_rows_in_memory_are_kept_and_rewritten() {
    let mut shard = LoneShard::new(200, 4);
    (0..3).for_each(|key| shard.step_and_save([key]));
    shard.damage(&shard.names(".rows")[0]);
    shard.names(".parity").iter().for_each(|name| shard.damage(name));
    shard.scrub_twice();
    shard.step_and_save([0]);
    assert!(
        shard.folder.catalog.versions().contains(&5) && shard.folder.report().must_rewrite_rows
    );
    shard.store.sets_mut().for_each(|(_, set)| set.forget_files());
    shard.step_and_save([1]);
    assert!(!shard.folder.report().must_rewrite_rows);
    assert!(contents(&shard.files.load(&shard.store.allocator).unwrap()) == shard.saved[&6]);
}

/// If `frozen/parity-1` does not exist and `FREEZE` is set, this first writes it.
#[test]
fn parity_of_format_1_rebuilds_its_members() {
    let mut shard = LoneShard::new(20, 2);
    (0..3).for_each(|key| shard.step_and_save([key]));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("frozen/parity-1");
    if env::var_os("FREEZE").is_some() && fs::create_dir(&path).is_ok() {
        shard
            .files
            .lock()
            .iter()
            .for_each(|(name, bytes)| fs::write(path.join(name), bytes).unwrap());
    }
    let read = |file: fs::DirEntry| {
        (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())
    };
    let frozen = fs::read_dir(path).unwrap().flatten().map(read).collect();
    assert_eq!(shard.oldest_version_after_any_loss(&frozen), 3);
}

#[test]
fn only_the_names_that_a_shard_gives_are_file_names() {
    for name in ["000000000400.checkpoint", "000000000400-7.rows", "000000000400-4294967295.parity"]
    {
        assert_eq!(FileName::parse(name).unwrap().to_string(), name);
    }
    for name in [
        "400.checkpoint",
        "000000000400-0.checkpoint",
        "000000000400.rows",
        "../000000000400-7.rows",
        "lock",
    ] {
        assert_eq!(FileName::parse(name), None);
    }
}
