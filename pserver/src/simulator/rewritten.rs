//! The simulated job's rewritten table, which gets writes, resets and a changing rate.
//!
//! Its values are small whole numbers, so this module works them out from the rules alone.

use std::collections::BTreeMap;

use outrigger_transport::Pool;

use super::workload::{Workload, mix};
use crate::{Content, Gradient, Init, Initializer, Keys, Optimizer, Shape, Table, Write};

/// The table's index in the job.
pub const TABLE: usize = 5;
pub const KEY_COUNT: u64 = 16;
const FIRST_INITIAL_VALUE: f32 = 7.0;

/// One of a rank's writes to the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlannedWrite {
    /// Sets the rows of the keys that leave this remainder when divided by 3.
    Rows {
        remainder: u64,
        value: f32,
        updates: Option<u64>,
    },
    Clear,
    InitialValue(f32),
}

/// What the table must hold at some version.
pub struct Expected {
    pub rows: BTreeMap<u64, f32>,
    pub initial_value: f32,
    pub updates: u64,
}

pub fn table() -> Table {
    let shape = Shape::Sparse { width: 1, rows: None };
    Table::new(
        "rewritten",
        shape,
        Init::Constant(FIRST_INITIAL_VALUE),
        Optimizer::Sgd { rate: 1.0 },
    )
}

/// The rate that the ranks with samples give in a step. In every third step it is the job's.
pub fn rate(step: u64) -> f32 {
    (1 + step % 3) as f32
}

/// The keys for which a rank with samples pushes a gradient.
pub fn gradient_keys(rank: u32, step: u64) -> impl Iterator<Item = u64> {
    (0..KEY_COUNT).filter(move |&key| mix(mix(key, step), rank.into()) >> 63 == 0)
}

/// A rank's writes in a step. They overlap, so that their order shows in the result.
pub fn planned_writes(
    workload: Workload,
    rank: u32,
    step: u64,
) -> impl Iterator<Item = PlannedWrite> {
    (0..3u64).filter_map(move |index| {
        let value = (1000 * (step + 1) + 100 * u64::from(rank) + 10 * index) as f32;
        let word = mix(mix(mix(workload.steps, step), rank.into()), index);
        match word >> 60 {
            0 => Some(PlannedWrite::Clear),
            1 => Some(PlannedWrite::InitialValue(-value)),
            choice @ 2..7 => {
                let updates = (choice == 2).then_some(value as u64);
                Some(PlannedWrite::Rows { remainder: choice % 3, value, updates })
            }
            _ => None,
        }
    })
}

fn keys_with(remainder: u64) -> impl Iterator<Item = u64> {
    (remainder..KEY_COUNT).step_by(3)
}

impl PlannedWrite {
    pub fn to_write(self, route: impl Fn(&[u64]) -> Keys, pool: &Pool) -> Write {
        match self {
            Self::Rows { remainder, value, updates } => {
                let keys = route(&Vec::from_iter(keys_with(remainder)));
                let values = pool.copy(&vec![value; keys.len()]).unwrap();
                let values = Gradient::Rows(TABLE, keys, values);
                Write::Values { values, content: Content::Weights, updates }
            }
            Self::Clear => Write::Reset { table: TABLE, clear: true, initializer: None },
            Self::InitialValue(value) => {
                let initializer = Some(Initializer { init: Init::Constant(value), seed: 1 });
                Write::Reset { table: TABLE, clear: false, initializer }
            }
        }
    }
}

impl Expected {
    pub fn at(workload: Workload, version: u64) -> Self {
        let mut table =
            Self { rows: BTreeMap::new(), initial_value: FIRST_INITIAL_VALUE, updates: 0 };
        for step in 0..version.min(workload.steps) {
            for write in workload.planned_writes(step) {
                table.write(write);
            }
            let ranks = (0..workload.trainers).filter(|&rank| Workload::samples(rank, step) > 0);
            table.updates += u64::from(ranks.clone().count() > 0);
            for key in ranks.flat_map(|rank| gradient_keys(rank, step)) {
                *table.rows.entry(key).or_insert(table.initial_value) += rate(step);
            }
        }
        table
    }

    /// What a pull gives for each key.
    pub fn pulled(&self) -> Vec<f32> {
        (0..KEY_COUNT).map(|key| *self.rows.get(&key).unwrap_or(&self.initial_value)).collect()
    }

    fn write(&mut self, write: PlannedWrite) {
        match write {
            PlannedWrite::Rows { remainder, value, updates } => {
                self.rows.extend(keys_with(remainder).map(|key| (key, value)));
                self.updates = updates.unwrap_or(self.updates);
            }
            PlannedWrite::Clear => self.rows.clear(),
            PlannedWrite::InitialValue(value) => self.initial_value = value,
        }
    }
}
