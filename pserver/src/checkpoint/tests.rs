use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs};

use super::blocks::BlockWriter;
use super::format::ReadError;
use super::names;
use crate::fixtures::{MemoryFiles, files_of, initial_store, save};
use crate::memory::{CgroupMemory, MemoryBudget, MemoryGauge};
use crate::placement::{Layout, mix};
use crate::storage::{CheckpointFolder, DiskDone, DiskTask};
use crate::store::{
    Allocator, ChunkConfig, KEY_LEN, PendingStep, PushedTable, PushedWrite, RankPush,
    ShardIdentity, Store, UpdateNumber, Values, key_of,
};
use crate::{
    Checkpoint, Content, Error, Init, Initializer, Job, Optimizer, Shape, StepKind, Table,
    WarmStart,
};

const DENSE_LEN: usize = 3;
const WIDTH: usize = 8;

pub fn store(chunk_config: ChunkConfig, admit_after: u32, evict_after: Option<u64>) -> Store {
    let optimizer = Optimizer::Adagrad { rate: 0.5, epsilon: 1e-6, initial_accumulator: 0.1 };
    store_with(optimizer, chunk_config, admit_after, evict_after)
}

fn store_with(
    optimizer: Optimizer,
    chunk_config: ChunkConfig,
    admit_after: u32,
    evict_after: Option<u64>,
) -> Store {
    let table =
        |name: &str, shape| Table::new(name, shape, Init::Uniform { bound: 1.0 }, optimizer);
    let sparse = table("e", Shape::Sparse { width: WIDTH as u32, rows: None });
    let tables = vec![
        table("w", Shape::Dense { len: DENSE_LEN as u64 }),
        Table { admit_after, evict_after, ..sparse },
    ];
    let position = Layout { dense: 1, sparse: 0 }.position(0);
    let identity = ShardIdentity {
        job: Job::new(1, tables),
        position,
        storage_id: 1,
        run: 2,
        generation: Default::default(),
    };
    Store::new(Arc::new(identity), &Allocator::new(chunk_config, None)).unwrap()
}

/// Applies an update with a gradient of 1 to the dense table and to the rows of `keys`.
pub fn step(store: &mut Store, keys: impl IntoIterator<Item = u64>) {
    let (pool, keys) = (store.allocator.pool.clone(), Vec::from_iter(BTreeSet::from_iter(keys)));
    let part = |keys: &[u64], len| PushedTable {
        rows: None,
        keys: pool.copy(keys).unwrap(),
        values: pool.copy(&vec![1.0f32; len]).unwrap(),
    };
    let parts = [(1, part(&keys, WIDTH * keys.len()))].into();
    let dense_parts = [(0, store.dense(0).unwrap().cut(&part(&[], DENSE_LEN).values))].into();
    let state = pool.copy(&[store.version()]).unwrap();
    apply(store, RankPush { parts, dense_parts, samples: 1, state, ..RankPush::default() });
}

/// Empties the sparse table, and gives it an initializer of this seed.
fn reset(store: &mut Store, seed: u64) {
    let initializer = Some(Initializer { init: Init::Normal { std: 2.0 }, seed });
    let writes = vec![(1, PushedWrite::Reset { clear: true, initializer })];
    apply(store, RankPush { writes, ..RankPush::default() });
}

fn apply(store: &mut Store, push: RankPush) {
    let mut step =
        PendingStep::begin(store, StepKind::Update, vec![push], Default::default(), None);
    while step.work(store, &mut Vec::new(), &Default::default()).unwrap()
        != crate::store::StepStage::Done
    {}
}

/// Every bit of a store: the ranks' states, the sparse table's initializer, the dense planes, and
/// each set's rows in their order.
pub fn contents(store: &Store) -> Vec<Vec<u8>> {
    let mut all: Vec<_> = store.states.values().map(|state| state.to_vec()).collect();
    all.push(format!("{:?}", store.initializer(1)).into());
    for table in &store.tables {
        match &table.values {
            Values::Dense(dense) => {
                all.extend(dense.clone().into_chunks().map(|chunk| chunk.to_vec()))
            }
            Values::Sparse(sparse) => all.extend(sparse.sets().map(|set| {
                (0..set.len()).flat_map(|row| bytemuck::cast_slice(set.get(row))).copied().collect()
            })),
        }
    }
    all
}

pub fn load(
    folder: &mut CheckpointFolder,
    version: u64,
    allocator: &Allocator,
) -> (Store, Vec<u64>) {
    match folder.perform(DiskTask::Load(version), allocator).unwrap() {
        DiskDone::Loaded { store, checkpoints } => (store, Vec::from_iter(checkpoints)),
        _ => unreachable!(),
    }
}

fn row_file_sizes(files: &MemoryFiles) -> Vec<usize> {
    let files = files.lock();
    files.iter().filter(|(name, _)| name.ends_with(".rows")).map(|(_, bytes)| bytes.len()).collect()
}

#[test]
fn every_kept_version_loads_as_it_was_through_churn_compaction_and_restarts() {
    for seed in 0..40u64 {
        let mut words = (seed << 32..).map(mix);
        let mut random_below = move |bound: u64| words.next().unwrap() % bound;
        // The rows outgrow their checkpoint's own file, and shrink back into it.
        let inline_bytes = [0, 8000][random_below(2) as usize];
        let chunk_config = ChunkConfig {
            chunk_len: 20 + random_below(200) as usize,
            inline_bytes,
            threaded_load_bytes: if seed % 4 == 0 { 0 } else { usize::MAX },
            ..ChunkConfig::TINY
        };
        let mut store = store(
            chunk_config,
            1 + random_below(2) as u32,
            [None, Some(9), Some(60)][random_below(3) as usize],
        );
        let (files, mut kept) = (MemoryFiles::default(), BTreeMap::new());
        let (mut folder, allocator) = (files.folder(), store.allocator.clone());
        for _ in 0..40 {
            let (keys, batch) = (1 + random_below(900), [1, 3, 100][random_below(3) as usize]);
            step(&mut store, (0..batch).map(|_| random_below(keys)));
            kept.insert(store.version(), contents(&store));
            let obsolete: Vec<_> = kept.keys().rev().skip(3).copied().collect();
            kept.retain(|version, _| !obsolete.contains(version));
            folder.perform(DiskTask::Retire(obsolete), &allocator).unwrap();
            save(&mut store, &mut folder, |store| {
                if random_below(60) == 0 {
                    reset(store, random_below(9));
                }
                if random_below(4) == 0 {
                    step(store, (0..batch).map(|_| random_below(keys)));
                }
            });
            for (&version, expected) in &kept {
                let (loaded, _) = load(&mut files.folder(), version, &allocator);
                assert!(
                    loaded.version() == version && contents(&loaded) == *expected,
                    "seed {seed}"
                );
            }
            if random_below(5) == 0 {
                folder = files.folder();
                store = load(&mut folder, u64::MAX, &allocator).0;
            }
        }
    }
}

/// Reverts `store` while its row files are out of reach, so that falling back to a load fails.
fn revert(store: Store, version: u64, files: &MemoryFiles, folder: &mut CheckpointFolder) -> Store {
    let hidden: Vec<_> = files.lock().extract_if(.., |name, _| name.ends_with(".rows")).collect();
    let allocator = store.allocator.clone();
    let done = folder.perform(DiskTask::Revert { version, store }, &allocator);
    files.lock().extend(hidden);
    let DiskDone::Loaded { store, .. } = done.unwrap() else { unreachable!() };
    store
}

#[test]
fn an_undo_gives_the_checkpoint_back_through_eviction_admission_and_clears() {
    const KEYS: u64 = 900;
    let (mut undos, mut loads) = (0, 0);
    for seed in 0..60u64 {
        let mut words = (seed << 32..).map(mix);
        let mut random_below = move |bound: u64| words.next().unwrap() % bound;
        let chunk_config = ChunkConfig {
            chunk_len: 20 + random_below(200) as usize,
            inline_bytes: [0, 0, 8000][random_below(3) as usize],
            ..ChunkConfig::TINY
        };
        let evict_after = [None, Some(2), Some(9), Some(60)][random_below(4) as usize];
        let mut store = store(chunk_config, 1 + random_below(2) as u32, evict_after);
        let (files, allocator) = (MemoryFiles::default(), store.allocator.clone());
        let mut folder = files.folder();
        let mut churn = |store: &mut Store, most_steps: u64| {
            for _ in 0..random_below(most_steps + 1) {
                if random_below(60) == 0 {
                    reset(store, random_below(9));
                }
                let (keys, batch) = (1 + random_below(KEYS), [1, 3, 100][random_below(3) as usize]);
                step(store, (0..batch).map(|_| random_below(keys)));
            }
        };
        for round in 0..20 {
            step(&mut store, [round]);
            churn(&mut store, 5);
            let (version, expected) = (store.version(), contents(&store));
            let mut slices = 0..2;
            save(&mut store, &mut folder, |store| churn(store, slices.next().unwrap_or(0)));
            // The checkpoint builds on the row files that an earlier undo returned to.
            let (loaded, _) = load(&mut files.folder(), version, &allocator);
            assert!(contents(&loaded) == expected, "seed {seed}");
            for _ in 0..round % 3 {
                churn(&mut store, 6);
                if store.can_undo_to(version) {
                    (store, undos) = (revert(store, version, &files, &mut folder), undos + 1);
                } else {
                    (store, loads) = (load(&mut folder, version, &allocator).0, loads + 1);
                }
                assert!(store.progress == loaded.progress, "seed {seed}");
                assert!(contents(&store) == expected, "seed {seed}");
                for (set, loaded_set) in store.sets().zip(loaded.sets()) {
                    assert!((0..KEYS).all(|key| set.find(key) == loaded_set.find(key)), "{seed}");
                }
            }
        }
    }
    assert!(undos > 800 && loads > 30, "{undos} undos and {loads} loads");
}

#[test]
fn the_checkpoint_before_the_last_can_be_reached_until_the_next_step() {
    let (mut store, files) = (store(ChunkConfig::TINY, 1, None), MemoryFiles::default());
    let mut folder = files.folder();
    step(&mut store, 0..20);
    save(&mut store, &mut folder, |_| {});
    let expected = contents(&store);
    step(&mut store, 15..30);
    save(&mut store, &mut folder, |_| {});
    let mut store = revert(store, 1, &files, &mut folder);
    assert!(contents(&store) == expected);

    // The next checkpoint builds on version 1, and not on the one that was undone.
    step(&mut store, 0..2);
    step(&mut store, 2..3);
    save(&mut store, &mut folder, |_| {});
    assert!(contents(&files.load(&store.allocator).unwrap()) == contents(&store));
    step(&mut store, 0..1);
    assert_eq!([1, 3].map(|version| store.can_undo_to(version)), [false, true]);
}

#[test]
fn a_revert_to_a_damaged_checkpoint_loads_the_one_before() {
    let (mut store, files) = (store(ChunkConfig::TINY, 1, None), MemoryFiles::default());
    let (mut folder, allocator) = (files.folder(), store.allocator.clone());
    for keys in [0..20, 20..21] {
        step(&mut store, keys);
        save(&mut store, &mut folder, |_| {});
    }
    step(&mut store, 0..5);
    *files.lock().get_mut(&names::checkpoint(2)).unwrap().last_mut().unwrap() ^= 1;
    let done = folder.perform(DiskTask::Revert { version: 2, store }, &allocator).unwrap();
    let DiskDone::Loaded { store, checkpoints } = done else { unreachable!() };
    assert_eq!((store.version(), checkpoints), (1, [1].into()));
    assert_eq!(store.sparse(1).unwrap().len(), 20);
}

#[test]
fn an_undo_log_is_kept_only_for_many_rows_of_which_few_change() {
    // A row has 72 bytes, and its entry in the log has 76.
    let chunk_config = ChunkConfig { undo_from_bytes: 7200, undo_percent: 25, ..ChunkConfig::TINY };
    let (mut store, mut folder) = (store(chunk_config, 1, None), MemoryFiles::default().folder());
    let mut has_log_after_period = |keys| {
        let base = store.version();
        step(&mut store, keys);
        let had_log = store.can_undo_to(base);
        save(&mut store, &mut folder, |_| {});
        had_log
    };
    let periods = [0..99, 99..100, 0..23, 0..24, 0..1, 0..1].map(&mut has_log_after_period);
    assert_eq!(periods, [false, false, true, false, false, true]);
}

#[test]
fn a_lack_of_memory_drops_the_undo_log_and_the_step_goes_on() {
    struct Gauge(Arc<AtomicU64>);
    impl MemoryGauge for Gauge {
        fn resident(&self) -> u64 {
            self.0.load(Ordering::Relaxed) << 20
        }
        fn total(&self) -> Option<u64> {
            None
        }
        fn available(&self) -> Option<u64> {
            None
        }
        fn cgroups(&self) -> Vec<CgroupMemory> {
            Vec::new()
        }
    }
    // The limit is far off, near, and reached.
    for (resident_mib, keeps_log) in [(100, true), (160, false), (200, false)] {
        let (mut saved, resident) = (store(ChunkConfig::TINY, 1, None), Arc::default());
        step(&mut saved, 0..20);
        let budget = MemoryBudget::with_gauge(Gauge(Arc::clone(&resident)), Some(200 << 20), 0);
        let allocator = Allocator::new(ChunkConfig::TINY, Some(Arc::new(budget)));
        let mut store = files_of(&mut saved).load(&allocator).unwrap();
        resident.store(resident_mib, Ordering::Relaxed);
        step(&mut store, 0..5);
        step(&mut saved, 0..5);
        assert_eq!(store.can_undo_to(1), keeps_log);
        assert!(contents(&store) == contents(&saved));
    }
}

#[test]
fn one_row_in_a_hundred_changed_writes_under_three_and_old_files_go() {
    const ROWS: u64 = 20_000;
    let mut store = store(ChunkConfig { chunk_len: 18 * 150, ..ChunkConfig::TINY }, 1, None);
    let (files, allocator) = (MemoryFiles::default(), store.allocator.clone());
    let mut folder = files.folder();
    step(&mut store, 0..ROWS);
    save(&mut store, &mut folder, |_| {});
    let full = row_file_sizes(&files)[0];
    for version in 2..200u64 {
        step(&mut store, (0..ROWS / 100).map(|index| mix(version << 32 | index) % ROWS));
        folder
            .perform(DiskTask::Retire(Vec::from_iter(version.checked_sub(3))), &allocator)
            .unwrap();
        save(&mut store, &mut folder, |_| {});
        let sizes = row_file_sizes(&files);
        assert!(100 * sizes[sizes.len() - 1] < 3 * full, "{sizes:?}");
        assert!(sizes.len() <= 130 && sizes.iter().sum::<usize>() < 3 * full, "{sizes:?}");
    }
    assert!(row_file_sizes(&files).iter().sum::<usize>() < 2 * full);
    assert!(contents(&files.load(&allocator).unwrap()) == contents(&store));
}

#[test]
fn every_flipped_bit_and_every_cut_of_every_file_is_damage() {
    for chunk_config in [ChunkConfig::default(), ChunkConfig::TINY] {
        let (mut store, files) = (store(chunk_config, 2, Some(5)), MemoryFiles::default());
        let mut folder = files.folder();
        for keys in [0..4, 1..4, 4..5] {
            step(&mut store, keys);
            folder.perform(DiskTask::Retire(vec![store.version() - 1]), &store.allocator).unwrap();
            save(&mut store, &mut folder, |_| {});
        }
        let intact = files.lock().clone();
        assert_eq!(intact.len(), if chunk_config.inline_bytes > 0 { 1 } else { 3 });
        for (name, bytes) in &intact {
            let is_reported_damaged = |bytes: &[u8]| {
                files.lock().insert(name.clone(), bytes.to_vec());
                let loaded = files.folder().perform(DiskTask::Open, &store.allocator);
                matches!(loaded, Err(Error::NoIntactCheckpoint { cause, .. }) if cause.contains(name))
            };
            assert!(is_reported_damaged(&[&bytes[..], &[0]].concat()));
            for bit in 0..8 * bytes.len() {
                let mut flipped = bytes.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert!(
                    is_reported_damaged(&flipped) && is_reported_damaged(&bytes[..bit / 8]),
                    "bit {bit} of {name}"
                );
            }
            assert!(!is_reported_damaged(bytes), "restoring {name} did not mend it");
        }
    }
}

#[test]
fn a_damaged_row_file_costs_the_checkpoints_that_need_it_and_no_others() {
    let (mut store, files) = (store(ChunkConfig::TINY, 1, None), MemoryFiles::default());
    let mut folder = files.folder();
    for keys in [0..20, 20..21, 21..22] {
        step(&mut store, keys);
        save(&mut store, &mut folder, |_| {});
    }
    files.lock().remove("000000000002-1.rows").unwrap();
    let (loaded, listed) = load(&mut folder, 2, &store.allocator);
    assert_eq!((loaded.version(), listed), (1, vec![1]));
    assert!([2, 3].iter().all(|&version| files.lock().contains_key(&names::set_aside(version))));
}

#[test]
fn a_threaded_load_gives_every_row_and_names_a_file_that_is_damaged_anywhere() {
    // The first row file is large enough to be read ahead.
    const ROWS: u64 = 70_000;
    let chunk_config = ChunkConfig {
        inline_bytes: 0,
        threaded_load_bytes: 0,
        chunk_len: 2000,
        ..ChunkConfig::default()
    };
    let (mut store, files) = (store(chunk_config, 1, None), MemoryFiles::default());
    let mut folder = files.folder();
    for stride in [1, 97, 301] {
        step(&mut store, (0..ROWS).step_by(stride));
        save(&mut store, &mut folder, |_| {});
    }
    let load = || super::load::load(&files, 3, &store.allocator);
    let (loaded, row_files) = load().unwrap();
    assert!(contents(&loaded) == contents(&store));
    let rows = loaded.sets().next().unwrap();
    assert!((0..ROWS).all(|key| rows.find(key).is_some_and(|row| key_of(rows.get(row)) == key)));
    assert_eq!(row_files.len(), 3);
    for file in &row_files {
        let name = names::row_file(file);
        for offset in [0, file.bytes as usize / 2, file.bytes as usize - 1] {
            let flip = || files.lock().get_mut(&name).unwrap()[offset] ^= 1;
            flip();
            let error = load().err().unwrap();
            assert!(
                error.name == name && matches!(error.error, ReadError::Damaged(_)),
                "{error:?}"
            );
            flip();
        }
    }
}

#[test]
fn rows_of_every_short_length_load_as_they_were() {
    for width in 1..=34 {
        let shape = Shape::Sparse { width, rows: None };
        let table =
            Table::new("e", shape, Init::Uniform { bound: 1.0 }, Optimizer::Sgd { rate: 1.0 });
        let position = Layout { dense: 1, sparse: 0 }.position(0);
        let identity = ShardIdentity {
            job: Job::new(1, vec![table]),
            position,
            storage_id: 1,
            run: 2,
            generation: Default::default(),
        };
        let mut store = Store::new(Arc::new(identity), &Allocator::default()).unwrap();
        let values: Vec<_> = (0..width).map(|index| index as f32 + 0.5).collect();
        let Values::Sparse(sparse) = &mut store.tables[0].values else { unreachable!() };
        sparse.write(&[7], &values, Content::Weights, UpdateNumber::after(0)).unwrap();
        let loaded = files_of(&mut store).load(&store.allocator).unwrap();
        let row = loaded.sets().next().unwrap().get(0);
        assert_eq!((key_of(row), &row[KEY_LEN..]), (7, &values[..]));
    }
}

#[test]
fn a_later_format_is_refused_by_every_reader_and_not_taken_for_damage() {
    let mut blocks = BlockWriter::new(Vec::new());
    blocks.write(b"OTRGCKPT\x03\0\0\0\0\0\0\0").unwrap();
    // An intact checkpoint comes before the newer one, and no reader may fall back to it.
    let (files, folder) = (files_of(&mut initial_store()), tempfile::tempdir().unwrap());
    files.lock().insert(names::checkpoint(1), blocks.finish().unwrap().0);
    for (name, bytes) in files.lock().iter() {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    for refusal in [
        files.folder().perform(DiskTask::Open, &Allocator::default()).err(),
        Checkpoint::newest_in(&[folder.path()]).err(),
        WarmStart::open(&[folder.path()]).err(),
    ] {
        let refusal = refusal.unwrap().to_string();
        assert!(refusal.contains("1.checkpoint\" has checkpoint format 3"), "{refusal}");
    }
}

/// Checks that a folder of `frozen/`, which never changes, loads as what some steps make of `store`.
/// If the folder does not exist and `FREEZE` is set, first writes it in the current format.
fn assert_frozen_files_load(format: u32, mut store: Store) {
    let files = MemoryFiles::default();
    let mut folder = files.folder();
    for keys in [0..30, 0..24, 2..26, 4..6, 20..40] {
        step(&mut store, keys);
        folder.perform(DiskTask::Retire(vec![store.version() - 1]), &store.allocator).unwrap();
        save(&mut store, &mut folder, |_| {});
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("frozen/{format}"));
    if env::var_os("FREEZE").is_some() && fs::create_dir(&path).is_ok() {
        for (name, bytes) in files.lock().iter() {
            fs::write(path.join(name), bytes).unwrap();
        }
    }
    let frozen = MemoryFiles::default();
    for file in fs::read_dir(path).unwrap().flatten() {
        let name = file.file_name().into_string().unwrap();
        frozen.lock().insert(name, fs::read(file.path()).unwrap());
    }
    assert!(row_file_sizes(&frozen).len() > 1);
    assert!(contents(&frozen.load(&store.allocator).unwrap()) == contents(&store));
}

#[test]
fn row_files_of_format_1_load_as_the_result_of_these_steps() {
    let chunk_config = ChunkConfig { chunk_len: 60, ..ChunkConfig::TINY };
    assert_frozen_files_load(1, store(chunk_config, 2, Some(3)));
}

#[test]
fn format_2_loads_with_row_wise_accumulators_and_a_replaced_initializer() {
    let chunk_config = ChunkConfig { chunk_len: 40, ..ChunkConfig::TINY };
    let optimizer =
        Optimizer::RowWiseAdagrad { rate: 0.5, epsilon: 1e-6, initial_accumulator: 0.1 };
    let mut store = store_with(optimizer, chunk_config, 2, Some(3));
    reset(&mut store, 7);
    assert_frozen_files_load(2, store);
}
