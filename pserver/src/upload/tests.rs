//! The layout's rules, on a store in memory. `tests/faults/object_store.rs` has whole jobs.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use outrigger_disk::{Files, RetryPolicy, StoredFile};

use super::ShardStore;
use super::prefix::JobPrefix;
use super::record;
use super::writer::{ShardWriter, Upload, UploadError};
use crate::Job;
use crate::checkpoint::names::FileName;
use crate::fixtures::{FileBytes, MemoryFiles, MemoryStore};
use crate::generation::Generation;
use crate::store::ShardIdentity;
use crate::wire::{ShardPosition, StoreLease, StoreMarker, StoreOwner};

fn writer(objects: &MemoryFiles) -> ShardWriter {
    let prefix = Arc::new(MemoryStore::new(objects));
    let store = ShardStore::new(prefix, RetryPolicy::new(Duration::ZERO));
    ShardWriter::new(Arc::new(store), "host:/folder".into())
}

/// The upload of `version` by one of two shards of run 7. It has a row file of each of `rows`.
fn upload(index: u32, version: u64, rows: &[u64]) -> Upload {
    let position = ShardPosition { index, dense_shards: 2, sparse_shards: 0 };
    let identity = ShardIdentity {
        job: Job::new(1, Vec::new()),
        position,
        storage_id: 1,
        run: 7,
        generation: Generation::FIRST,
    };
    let names = rows.iter().map(|&version| FileName::Rows { version, number: 0 });
    let file = || Arc::new(FileBytes(record::encode(&position))) as Arc<dyn StoredFile>;
    let files = names.chain([FileName::Checkpoint(version)]).map(|name| (name, file())).collect();
    Upload { identity: Arc::new(identity), version, is_last: false, files }
}

/// The names of the objects in a folder, without leading zeros.
fn names(objects: &MemoryFiles, folder: &str) -> String {
    let names = objects.subfolder(folder).list().unwrap().files;
    Vec::from_iter(names.keys().map(|name| name.trim_start_matches('0'))).join(" ")
}

#[track_caller]
fn assert_refused(outcome: Result<(), UploadError>, words: &str) {
    let Err(UploadError::Store(error)) = outcome else { panic!("{outcome:?}") };
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
        "{error}"
    );
}

#[test]
fn only_new_files_travel_and_only_complete_versions_displace_older_ones() {
    let objects = MemoryFiles::default();
    let mut writers = [writer(&objects), writer(&objects)];
    let mut store = |shard: u32, version, rows: &[u64]| {
        let writer = &mut writers[shard as usize];
        let before = writer.stored_files;
        writer.upload(&upload(shard, version, rows)).unwrap();
        writer.prune().unwrap();
        writer.stored_files - before
    };
    assert_eq!([store(1, 1, &[]), store(1, 2, &[])], [0, 0]);
    assert_eq!([store(0, 1, &[1]), store(0, 2, &[1, 2]), store(0, 2, &[9])], [1, 1, 0]);
    assert_eq!([store(0, 3, &[2, 3]), store(0, 4, &[2, 4])], [1, 1]);
    assert_eq!(names(&objects, "uploaded"), "1-0 1-1 2-0 2-1 3-0 4-0");

    store(1, 4, &[]);
    store(0, 5, &[4, 5]);
    assert_eq!(names(&objects, "uploaded"), "2-0 2-1 4-0 4-1 5-0");
    let expected =
        "1-0.rows 2-0.rows 2.checkpoint 4-0.rows 4.checkpoint 5-0.rows 5.checkpoint lease";
    assert_eq!(names(&objects, "shard-0"), expected);
}

#[test]
fn a_damaged_file_never_reaches_the_store() {
    let (objects, name) = (MemoryFiles::default(), FileName::Rows { version: 1, number: 0 });
    let (mut upload, mut bytes) = (upload(0, 1, &[1]), record::encode(&7u64));
    bytes[9] ^= 1;
    upload.files.insert(name, Arc::new(FileBytes(bytes)));
    assert!(
        matches!(writer(&objects).upload(&upload), Err(UploadError::Damaged(it)) if it == name)
    );
    assert_eq!([names(&objects, "shard-0"), names(&objects, "uploaded")], ["lease", ""]);
}

#[test]
fn a_damaged_marker_deletes_nothing_and_a_lost_object_is_stored_again() {
    let objects = MemoryFiles::default();
    let mut writer = writer(&objects);
    writer.upload(&upload(0, 1, &[1])).unwrap();
    objects.lock().get_mut("uploaded/000000000001-0").unwrap()[12] ^= 1;
    writer.upload(&upload(0, 2, &[2])).unwrap();
    writer.prune().unwrap();
    objects.lock().remove("shard-0/000000000002-0.rows").unwrap();
    writer.upload(&upload(0, 2, &[2])).unwrap();
    assert_eq!(names(&objects, "shard-0"), "1-0.rows 1.checkpoint 2-0.rows 2.checkpoint lease");
}

#[test]
fn another_run_is_refused_and_so_is_a_writer_whose_lease_was_taken() {
    let objects = MemoryFiles::default();
    let mut first = writer(&objects);
    first.upload(&upload(0, 1, &[])).unwrap();

    let mut other_run = upload(1, 1, &[]);
    Arc::get_mut(&mut other_run.identity).unwrap().run = 8;
    assert_refused(writer(&objects).upload(&other_run), "it belongs to another job");

    let taken = StoreLease { location: "elsewhere".into(), ..Default::default() };
    objects.lock().insert("shard-0/lease".into(), record::encode(&taken));
    assert_refused(
        first.upload(&upload(0, 2, &[2])),
        "another job is using it, from \"elsewhere\"",
    );
    assert_eq!(
        [names(&objects, "shard-0"), names(&objects, "shard-1")],
        ["1.checkpoint lease", ""]
    );
}

#[test]
fn a_shard_that_holds_its_lease_does_not_take_itself_for_another_job() {
    let objects = MemoryFiles::default();
    let prefix = Arc::new(MemoryStore::new(&objects));
    let store = Arc::new(ShardStore::new(prefix, RetryPolicy::new(Duration::ZERO)));
    let mut writer = ShardWriter::new(store.clone(), "host:/folder".into());
    writer.upload(&upload(1, 1, &[])).unwrap();
    objects.lock().remove("shard-1/000000000001.checkpoint").unwrap();
    assert!(store.locate(Generation::FIRST, 1).unwrap().is_none());
}

/// If `frozen/store-1` does not exist and `FREEZE` is set, this first writes it.
#[test]
fn the_records_of_format_1_are_read() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("frozen/store-1");
    let (objects, names) =
        (MemoryFiles::default(), ["run", "shard-0/lease", "uploaded/000000000002-0"]);
    if env::var_os("FREEZE").is_some() && fs::create_dir(&path).is_ok() {
        let mut writer = writer(&objects);
        writer.upload(&upload(0, 2, &[1])).unwrap();
        writer.release_lease().unwrap();
        for name in names {
            fs::create_dir_all(path.join(name).parent().unwrap()).unwrap();
            fs::write(path.join(name), &objects.lock()[name]).unwrap();
        }
    }
    objects.lock().extend(names.map(|name| (name.into(), fs::read(path.join(name)).unwrap())));
    let root = MemoryStore::new(&objects);
    let owner = record::read::<StoreOwner>(&root, "run").unwrap().unwrap();
    assert_eq!(owner.message.unwrap().run, 7);
    let lease = record::read::<StoreLease>(&root, "shard-0/lease").unwrap().unwrap();
    let StoreLease { location, is_released, .. } = lease.message.unwrap();
    assert_eq!((location.as_str(), is_released), ("host:/folder", true));
    let StoreMarker { files } =
        JobPrefix::new(Arc::new(root), Generation::FIRST).read_marker(2, 0).unwrap().unwrap();
    assert_eq!(files, ["000000000001-0.rows", "000000000002.checkpoint"]);
}
