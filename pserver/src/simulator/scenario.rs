//! The job and the surroundings that a seed chooses, before any fault.

use std::time::Duration;

use outrigger_transport::Address;

use super::rng::SeededRng;
use super::workload::Workload;
use crate::Period;
use crate::placement::Layout;
use crate::storage::StorageConfig;
use crate::store::ChunkConfig;

/// The fixed parameters of one simulated run: the job, its shards, and the speed of disk and network.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub workload: Workload,
    pub layout: Layout,
    pub period: Period,
    pub replay_memory: u64,
    /// Whether the trainers start most pulls a step ahead.
    pub looks_ahead: bool,
    /// Whether the trainers request extra checkpoints at random steps.
    pub requests_checkpoints: bool,
    /// Whether the first worker agrees to no such checkpoint, so that none may be written.
    pub has_refusing_worker: bool,
    pub longest_disk_task: Duration,
    pub chunk_config: ChunkConfig,
    pub storage_config: StorageConfig,
    /// Whether the shards keep second copies, if there are two or more.
    pub keeps_second_copies: bool,
    pub always_writes_parity: bool,
    /// Whether each pserver can read the disks of all machines.
    pub shares_storage: bool,
    /// The longest time that an upload takes, if the job has an object store.
    pub longest_upload: Option<Duration>,
    /// The most bytes that a connection holds in one direction.
    pub window: usize,
    /// The longest time that bytes take to arrive, unless a fault delays them.
    pub longest_delay: Duration,
}

impl Scenario {
    pub fn random(rng: &mut SeededRng) -> Self {
        let millis = Duration::from_millis;
        Self {
            workload: Workload {
                trainers: rng.pick(&[1, 2, 2, 2, 3, 3, 3, 4]).unwrap(),
                steps: rng.within(7..=12) as u64,
            },
            layout: Layout {
                dense: rng.pick(&[1, 2, 2, 2, 3]).unwrap(),
                sparse: rng.one_in(6).into(),
            },
            period: if rng.one_in(2) {
                Period::Exactly(rng.pick(&[1, 2, 2, 3, 3, 5]).unwrap())
            } else {
                Period::AtLeast(rng.pick(&[1, 1, 2, 3]).unwrap())
            },
            replay_memory: match rng.within(0..=3) {
                0 => 0,
                1 => rng.within(10_000..=30_000) as u64,
                _ => u64::MAX,
            },
            looks_ahead: !rng.one_in(3),
            requests_checkpoints: rng.one_in(3),
            longest_disk_task: millis(rng.pick(&[1, 20, 200]).unwrap()),
            chunk_config: ChunkConfig {
                dense_len: rng.pick(&[2, 2, 3, 1000, 1000, 1000]).unwrap(),
                inline_bytes: rng.pick(&[0, 0, 200, usize::MAX]).unwrap(),
                pull_slice_len: rng.pick(&[150, 500, 10_000, 10_000]).unwrap(),
                undo_from_bytes: rng.pick(&[0, 0, 0, 200, usize::MAX]).unwrap(),
                undo_percent: rng.pick(&[25, 100, 1000, 1000]).unwrap(),
                ..ChunkConfig::TINY
            },
            storage_config: StorageConfig {
                chunk_bytes: rng.pick(&[40, 400, 1 << 20, 1 << 20]).unwrap(),
                scrub_pause: millis(1),
                pause_between_scrubs: millis(rng.pick(&[100, 1000, 1_000_000, 1_000_000]).unwrap()),
            },
            keeps_second_copies: !rng.one_in(3),
            always_writes_parity: rng.one_in(6),
            longest_upload: rng.one_in(4).then(|| millis(rng.pick(&[1, 20, 500]).unwrap())),
            window: rng.pick(&[150, 1000, 1 << 16, 1 << 16]).unwrap(),
            longest_delay: millis(rng.pick(&[1, 1, 10]).unwrap()),
            has_refusing_worker: rng.one_in(4),
            shares_storage: rng.one_in(4),
        }
    }

    /// One shard, with a fast disk and network, for the run that gives the expected result.
    pub fn reference(workload: Workload) -> Self {
        let short = Duration::from_micros(100);
        Self {
            workload,
            layout: Layout { dense: 1, sparse: 0 },
            period: Period::Exactly(100),
            replay_memory: 0,
            looks_ahead: false,
            requests_checkpoints: false,
            has_refusing_worker: false,
            longest_disk_task: short,
            chunk_config: ChunkConfig::default(),
            storage_config: StorageConfig::default(),
            keeps_second_copies: false,
            always_writes_parity: false,
            shares_storage: false,
            longest_upload: None,
            window: 1 << 16,
            longest_delay: short,
        }
    }

    /// The shard that holds the second copy of this one, if any. All shards are on one host.
    pub fn holder_of(self, shard: usize) -> Option<usize> {
        let shards = self.layout.shards();
        (self.keeps_second_copies && shards > 1).then_some((shard + 1) % shards)
    }

    pub fn address(shard: usize) -> Address {
        Address::new("127.0.0.1", 7000 + shard as u16)
    }
}
