//! The simulated job, and the two checks of its weights.
//!
//! Two tables are ledgers: rank `r` adds exactly 1 to entry `(r, s)` at step `s`, and a small
//! number to a cell that all share. This module computes their expected values. Three more tables get
//! gradients that depend on every weight pulled so far, and must match an undisturbed run's bits. The
//! evicting table tests admission and eviction, and counts the gradients that each row has had. The
//! [`rewritten`] table tests writes and resets.

use std::collections::BTreeMap;

use outrigger_transport::Pool;

use super::rewritten::{self, Expected, PlannedWrite};
use crate::store::{KEY_LEN, Store, Values, key_of};
use crate::{
    Content, Decay, Gradient, Hyperparameters, Init, Job, Keys, Optimizer, Period, Pulled, Rows,
    Schedule, Shape, Step, StepKind, Table, TableState, Want,
};

const DENSE_LEN: usize = 7;
const WIDTH: usize = 2;
const KEYS: [u64; 6] = [0, 1, 1 << 32, (1 << 53) + 1, 1 << 63, u64::MAX];
/// The steps in a pass. In the last of them, no rank has a batch.
const PASS_STEPS: u64 = 5;
/// The number of keys in the evicting table.
const EVICTING_TABLE_KEYS: u64 = 24;
const EVICTING_TABLE: usize = 4;
const ROW_WISE_TABLE: usize = 6;
const ADMIT_AFTER: u32 = 2;
const EVICT_AFTER: u64 = 2;

/// The size of a simulated job. Its tables, keys and gradients all follow from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub trainers: u32,
    /// The number of steps, not counting the last, empty one.
    pub steps: u64,
}

/// The keys that a rank pulls in a step: those of the sparse ledger, of its batch, of the evicting
/// table and of the rewritten table.
pub type PulledKeys = [Keys; 4];

/// A read besides a step's pull. It is checked, and does not affect the result.
#[derive(Clone, Copy)]
pub enum ExtraRead {
    /// A scan of the rewritten table's whole rows.
    WholeRows,
    /// A scan of the evicting table's counters.
    Counters,
    /// The rewritten table's count of updates and its initializer.
    TableState,
}

/// What the rules say about one key of the evicting table.
#[derive(Default)]
struct EvictingKey {
    occurrences: u32,
    /// The updates that have passed without the key.
    idle: u64,
    value: f32,
}

/// The result of a finished job: each rank's digest of all that it pulled, and every stored value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobResult {
    pub digests: Vec<u64>,
    /// By table and key: the bits of a dense table's weights, or all bits of a live row or counter.
    pub bits: BTreeMap<(usize, u64), Vec<u32>>,
}

impl Workload {
    pub fn job(self, period: Period) -> Job {
        let table = Table::new;
        let (zero, counting, random) =
            (Init::Constant(0.0), Optimizer::Sgd { rate: 1.0 }, Init::Uniform { bound: 1.0 });
        let adam = Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };
        let mut tables = vec![
            table("dense ledger", Shape::Dense { len: self.cells() as u64 }, zero, counting),
            table("sparse ledger", Shape::Sparse { width: 1, rows: None }, zero, counting),
            table(
                "dense",
                Shape::Dense { len: DENSE_LEN as u64 },
                random,
                Optimizer::Momentum { rate: 0.1, momentum: 0.9 },
            ),
            table("sparse", Shape::Sparse { width: WIDTH as u32, rows: None }, random, adam),
            table(
                "evicting",
                Shape::Sparse { width: 1, rows: None },
                Init::Constant(100.0),
                counting,
            ),
            rewritten::table(),
            table(
                "row-wise",
                Shape::Sparse { width: WIDTH as u32, rows: None },
                random,
                row_wise_adagrad(0),
            ),
        ];
        // A schedule that lost count over a restart would show in the bits.
        tables[2].schedule = Schedule { warmup: 3, decay: Decay::InverseSqrt { steps: 4 } };
        (tables[3].l2, tables[3].clip) = (0.01, Some(20.0));
        (tables[4].admit_after, tables[4].evict_after) = (ADMIT_AFTER, Some(EVICT_AFTER));
        Job { checkpoint_period: period, ..Job::new(self.trainers, tables) }
    }

    /// The number of cells in a ledger. The last cell is the one that all pushes share.
    fn cells(self) -> usize {
        self.trainers as usize * self.steps as usize + 1
    }

    fn cell(self, rank: u32, step: u64) -> usize {
        step as usize * self.trainers as usize + rank as usize
    }

    pub fn ends_pass(step: u64) -> bool {
        (step + 1).is_multiple_of(PASS_STEPS)
    }

    /// The kind of a step. A step that ends a pass has no samples, so it can be of any kind.
    pub fn kind(self, step: u64) -> StepKind {
        match (self.steps + step) % 4 {
            _ if step >= self.steps => StepKind::Last,
            0 | 1 if Self::ends_pass(step) => StepKind::Save,
            2 if Self::ends_pass(step) => StepKind::Load,
            _ => StepKind::Update,
        }
    }

    /// All ranks' writes in a step, in the order in which they must be applied.
    pub fn planned_writes(self, step: u64) -> impl Iterator<Item = PlannedWrite> {
        let ranks = if step < self.steps { 0..self.trainers } else { 0..0 };
        ranks.flat_map(move |rank| rewritten::planned_writes(self, rank, step))
    }

    fn rank_has_more(rank: u32, step: u64) -> bool {
        (step + u64::from(rank)).is_multiple_of(4)
    }

    pub fn has_more(self, step: u64) -> bool {
        step < self.steps && (0..self.trainers).any(|rank| Self::rank_has_more(rank, step))
    }

    /// The samples in a rank's batch. Rank 1 runs out early in each pass, and rank 3 has no data at all.
    pub fn samples(rank: u32, step: u64) -> u64 {
        let is_empty =
            Self::ends_pass(step) || rank == 3 || (rank == 1 && Self::ends_pass(step + 1));
        if is_empty { 0 } else { 1 + (u64::from(rank) + step) % 3 }
    }

    pub fn total_samples(self, step: u64) -> u64 {
        (0..self.trainers).map(|rank| Self::samples(rank, step)).sum()
    }

    /// What one push adds to the ledger, as cells and amounts.
    fn entries(self, rank: u32, step: u64) -> [(usize, f32); 2] {
        [
            (self.cell(rank, step), 1.0),
            (self.cells() - 1, (1 + (7 * u64::from(rank) + 3 * step) % 15) as f32),
        ]
    }

    /// Checks that a ledger at `version` holds exactly the steps before that version.
    pub fn check_ledger(self, found: &[f32], version: u64) {
        let mut expected = vec![0.0; self.cells()];
        for step in 0..version.min(self.steps) {
            for rank in (0..self.trainers).filter(|&rank| Self::samples(rank, step) > 0) {
                for (cell, amount) in self.entries(rank, step) {
                    expected[cell] += amount;
                }
            }
        }
        assert_eq!(found, expected, "the ledger at version {version}, by step and then rank");
    }

    /// The keys of the evicting table that a rank pushes in a step.
    fn evicting_table_keys(rank: u32, step: u64) -> impl Iterator<Item = u64> {
        let is_pushed = move |key: &u64| mix(mix(step, *key), rank.into()) >> 61 <= key % 3;
        (0..EVICTING_TABLE_KEYS).filter(is_pushed)
    }

    /// The state of each key of the evicting table, worked out from the rules alone.
    fn expected_evicting_table(self, version: u64) -> impl Iterator<Item = EvictingKey> {
        let updates =
            (0..version.min(self.steps)).filter(move |&step| self.total_samples(step) > 0);
        let state = move |key| {
            let EvictingKey { mut occurrences, mut idle, mut value } = EvictingKey::default();
            for step in updates.clone() {
                let holds_key = |&rank: &u32| {
                    Self::samples(rank, step) > 0
                        && Self::evicting_table_keys(rank, step).any(|pushed_key| pushed_key == key)
                };
                let pushes = (0..self.trainers).filter(holds_key).count();
                idle = if pushes > 0 { 0 } else { idle + 1 };
                occurrences =
                    if idle >= EVICT_AFTER { 0 } else { occurrences + u32::from(pushes > 0) };
                value = match occurrences {
                    ..ADMIT_AFTER => 0.0,
                    _ if value == 0.0 => 100.0 + pushes as f32,
                    _ => value + pushes as f32,
                };
            }
            EvictingKey { occurrences, idle, value }
        };
        (0..EVICTING_TABLE_KEYS).map(state)
    }

    /// The [`PulledKeys`], before they are routed. Some are repeated.
    pub fn keys(self, rank: u32, step: u64) -> [Vec<u64>; 4] {
        let batch = (0..4)
            .map(|index| KEYS[(step as usize + index * index + rank as usize / 2) % KEYS.len()]);
        [
            (0..self.cells() as u64).collect(),
            batch.collect(),
            (0..EVICTING_TABLE_KEYS).collect(),
            (0..rewritten::KEY_COUNT).collect(),
        ]
    }

    pub fn wants(
        [ledger, batch, evicting_table_keys, rewritten_keys]: &PulledKeys,
    ) -> [Want<'_>; 8] {
        [
            Want::Dense(0),
            Want::Rows(1, ledger),
            Want::Dense(2),
            Want::Rows(3, batch),
            Want::Rows(EVICTING_TABLE, evicting_table_keys),
            Want::Rows(rewritten::TABLE, rewritten_keys),
            Want::Rows(ROW_WISE_TABLE, batch),
            Want::DenseState(2, Content::FirstState),
        ]
    }

    /// Checks a pull, and folds it into the rank's digest.
    pub fn check_pull(self, step: u64, keys: &PulledKeys, pulled: &Pulled, digest: u64) -> u64 {
        let in_order = |table: usize, keys: &Keys, width: usize| -> Vec<f32> {
            let rows = pulled.values[table].as_slice::<f32>();
            keys.slots()
                .iter()
                .flat_map(|&slot| &rows[slot as usize * width..][..width])
                .copied()
                .collect()
        };
        self.check_ledger(pulled.values[0].as_slice(), step);
        self.check_ledger(&in_order(1, &keys[0], 1), step);
        assert_eq!(
            in_order(EVICTING_TABLE, &keys[2], 1),
            Vec::from_iter(self.expected_evicting_table(step).map(|key| key.value)),
            "the evicting table at {step}"
        );
        assert_eq!(
            in_order(rewritten::TABLE, &keys[3], 1),
            Expected::at(self, step).pulled(),
            "the rewritten table at {step}"
        );
        let before = step.checked_sub(1).filter(|&before| before < self.steps);
        assert_eq!(pulled.step_weight, before.map_or(0, |before| self.total_samples(before)));
        assert_eq!(
            pulled.has_more,
            before.is_some_and(|before| self.has_more(before)),
            "has_more at {step}"
        );
        let [dense, momentum] = [2, 7].map(|want| pulled.values[want].as_slice::<f32>());
        let [adam, row_wise] = [3, ROW_WISE_TABLE].map(|table| in_order(table, &keys[1], WIDTH));
        let weights = [dense, momentum, &adam, &row_wise].concat();
        weights.iter().fold(digest, |digest, weight| mix(digest, weight.to_bits().into()))
    }

    /// Checks a whole scan of what [`ExtraRead::scanned`] names.
    pub fn check_scan(self, step: u64, content: Content, page: &Rows) {
        let expected: Vec<(u64, Vec<u32>)> = if content == Content::Counters {
            let keys = (0..).zip(self.expected_evicting_table(step));
            keys.filter(|(_, state)| (1..ADMIT_AFTER).contains(&state.occurrences))
                .map(|(key, state)| (key, vec![(state.idle as u32) << 16 | state.occurrences, 0]))
                .collect()
        } else {
            let rows = Expected::at(self, step).rows.into_iter();
            rows.map(|(key, value)| (key, vec![0, 0, value.to_bits()])).collect()
        };
        let (keys, bits): (Vec<_>, Vec<_>) = expected.into_iter().unzip();
        assert_eq!(
            (page.total, &page.keys, bytemuck::cast_slice(&page.values)),
            (keys.len() as u64, &keys, &bits.concat()[..]),
            "a scan of {content:?} at {step}"
        );
    }

    pub fn check_table_state(self, step: u64, state: &TableState) {
        let Expected { updates, initial_value, .. } = Expected::at(self, step);
        assert_eq!(
            (state.updates, state.initializer.init),
            (updates, Init::Constant(initial_value))
        );
    }

    /// What a rank pushes in any step but the last.
    pub fn step(
        self,
        rank: u32,
        step: u64,
        digest: u64,
        batch: &Keys,
        route: impl Fn(&[u64]) -> Keys,
        pool: &Pool,
    ) -> Step {
        let samples = Self::samples(rank, step);
        // A rank with no samples gives other values, which must not count.
        let rate = if samples > 0 { rewritten::rate(step) } else { 50.0 };
        let plain = |optimizer| Hyperparameters { optimizer, l2: 0.0, clip: None };
        let row_wise = Hyperparameters {
            optimizer: row_wise_adagrad(step),
            l2: 0.125 * (step % 2) as f32,
            clip: (step % 4 == 3).then_some(30.0),
        };
        let writes = rewritten::planned_writes(self, rank, step);
        Step {
            insists_on_checkpoint: false,
            requests_checkpoint: false,
            kind: self.kind(step),
            gradients: self.gradients(rank, step, digest, batch, &route, pool),
            samples,
            writes: writes.map(|write| write.to_write(&route, pool)).collect(),
            hyperparameters: vec![
                (rewritten::TABLE, plain(Optimizer::Sgd { rate })),
                (ROW_WISE_TABLE, row_wise),
            ],
            has_more: Self::rank_has_more(rank, step),
        }
    }

    fn gradients(
        self,
        rank: u32,
        step: u64,
        digest: u64,
        batch: &Keys,
        route: impl Fn(&[u64]) -> Keys,
        pool: &Pool,
    ) -> Vec<Gradient> {
        if Self::samples(rank, step) == 0 {
            return Vec::new();
        }
        let mut ledger = vec![0.0; self.cells()];
        let entries = self.entries(rank, step);
        for (cell, amount) in entries {
            ledger[cell] = -amount * self.total_samples(step) as f32;
        }
        let cells = route(&entries.map(|(cell, _)| cell as u64));
        let ledger_rows: Vec<_> =
            cells.distinct().iter().map(|&cell| ledger[cell as usize]).collect();
        // Magnitudes differ widely, so that the order of a sum shows in its bits.
        let noise = |key: u64, index: usize| {
            let word = mix(mix(digest, key), (index as u64) << 8 | u64::from(rank));
            (word as i32) as f32 / (1u64 << (24 + (word >> 60))) as f32
        };
        let dense: Vec<_> = (0..DENSE_LEN).map(|index| noise(99, index)).collect();
        let rows: Vec<_> = batch
            .distinct()
            .iter()
            .flat_map(|&key| (0..WIDTH).map(move |index| noise(key, index)))
            .collect();
        // The rows of these keys each grow by the rate.
        let counting = |table, keys: Vec<u64>| {
            let values = vec![-(self.total_samples(step) as f32); keys.len()];
            Gradient::Rows(table, route(&keys), pool.copy(&values).unwrap())
        };
        let buffer = |values: &[f32]| pool.copy(values).unwrap();
        vec![
            Gradient::Dense(0, buffer(&ledger)),
            Gradient::Rows(1, cells, buffer(&ledger_rows)),
            Gradient::Dense(2, buffer(&dense)),
            Gradient::Rows(3, batch.clone(), buffer(&rows)),
            counting(EVICTING_TABLE, Self::evicting_table_keys(rank, step).collect()),
            counting(rewritten::TABLE, rewritten::gradient_keys(rank, step).collect()),
            Gradient::Rows(ROW_WISE_TABLE, batch.clone(), buffer(&rows)),
        ]
    }

    /// Collects the result from each rank's digest and from the shards' last checkpoints, in order.
    pub fn result(self, digests: Vec<u64>, stores: &[Store]) -> JobResult {
        let mut bits = BTreeMap::<_, Vec<u32>>::new();
        for (table, stored) in stores.iter().flat_map(|store| store.tables.iter().enumerate()) {
            match &stored.values {
                Values::Dense(dense) => {
                    bits.entry((table, 0))
                        .or_default()
                        .extend(dense.weights().iter().flat_map(|chunk| chunk.as_slice::<u32>()));
                }
                Values::Sparse(sparse) => {
                    let evict_after = stores[0].identity.job.tables[table].evict_after;
                    let sets = sparse.sets().into_iter();
                    let rows = sets.flat_map(|set| (0..set.len()).map(|row| set.get(row)));
                    for row in rows.filter(|row| !stores[0].now().has_expired(row, evict_after)) {
                        let row_bits = bytemuck::cast_slice(&row[KEY_LEN..]).to_vec();
                        assert_eq!(bits.insert((table, key_of(row)), row_bits), None);
                    }
                }
            }
        }
        self.check_ledger(bytemuck::cast_slice(&bits[&(0, 0)]), self.steps);
        let sparse_cell =
            |cell| bits.get(&(1, cell as u64)).map_or(0.0, |row| f32::from_bits(row[0]));
        self.check_ledger(&(0..self.cells()).map(sparse_cell).collect::<Vec<_>>(), self.steps);
        let expected = Init::Constant(Expected::at(self, self.steps).initial_value);
        for store in stores {
            assert_eq!(store.initializer(rewritten::TABLE).init, expected);
        }
        JobResult { digests, bits }
    }
}

impl ExtraRead {
    pub const ALL: [Self; 3] = [Self::WholeRows, Self::Counters, Self::TableState];

    /// The table and the content, if this read is a scan.
    pub fn scanned(self) -> Option<(usize, Content)> {
        match self {
            Self::WholeRows => Some((rewritten::TABLE, Content::WholeRows)),
            Self::Counters => Some((EVICTING_TABLE, Content::Counters)),
            Self::TableState => None,
        }
    }
}

/// The row-wise table's optimizer in a step. That of step 0 is the job's.
fn row_wise_adagrad(step: u64) -> Optimizer {
    let (rate, initial_accumulator) = (0.5 / (1 + step) as f32, 0.25 * step as f32);
    Optimizer::RowWiseAdagrad { rate, epsilon: 1e-6, initial_accumulator }
}

pub fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(29) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
