//! Adds up, key by key, the gradients that several ranks pushed for one sparse table.

use hashbrown::HashMap;
use prefetch_index::prefetch_index;

use super::Allocator;
use super::kernel;
use super::sparse::RowGradients;
use crate::Error;

/// A row's sum is prefetched this many rows before it is added to.
const PREFETCH_DISTANCE: usize = 16;
/// The most bytes that an entry takes besides its values.
const SUM_BYTES: usize = 56;

/// The sums of one table's gradients. It is kept between steps to reuse its memory.
#[derive(Default)]
pub struct RowSums {
    /// Each key's index in `keys`, which is also the index of its row in `values`.
    indices: HashMap<u64, usize>,
    keys: Vec<u64>,
    /// Each key's hint. It is shorter than `keys` if some gradients came without hints.
    hints: Vec<u32>,
    values: Vec<f32>,
    /// Scratch space for `add`: the index of each key that is being added.
    added: Vec<usize>,
    /// The greatest length of `values` that has been charged to the memory budget.
    charged_values: usize,
}

impl RowSums {
    pub fn clear(&mut self) {
        self.indices.clear();
        self.keys.clear();
        self.hints.clear();
        self.values.clear();
    }

    pub fn gradients(&self) -> RowGradients<'_> {
        let hints = (self.hints.len() == self.keys.len()).then_some(&self.hints[..]);
        RowGradients { keys: &self.keys, hints, values: &self.values }
    }

    /// Adds the rows at `positions` of `gradients` to their keys' sums.
    pub fn add(
        &mut self,
        gradients: RowGradients<'_>,
        positions: &[u32],
        width: usize,
        allocator: &Allocator,
    ) -> Result<(), Error> {
        let needed_values = self.values.len() + width * positions.len();
        if needed_values > self.charged_values {
            allocator.charge_scratch((4 * width + SUM_BYTES) * positions.len())?;
            self.charged_values = needed_values;
        }
        // Look up all keys before adding any row, so that the lookups' cache misses overlap.
        self.added.clear();
        for position in positions.iter().map(|&position| position as usize) {
            let key = gradients.keys[position];
            let index = *self.indices.entry(key).or_insert(self.keys.len());
            if index == self.keys.len() {
                self.keys.push(key);
                self.hints.extend(gradients.hints.map(|hints| hints[position]));
            }
            self.added.push(index);
        }
        for (turn, (&position, &index)) in positions.iter().zip(&self.added).enumerate() {
            let later = self.added.get(turn + PREFETCH_DISTANCE);
            prefetch_index(&self.values, later.map_or(0, |index| index * width));
            let row = &gradients.values[position as usize * width..][..width];
            match self.values.get_mut(index * width..) {
                // This is the key's first row, and its place is the end of `values`.
                Some([]) | None => self.values.extend_from_slice(row),
                Some(sums) => kernel::add(sums, row),
            }
        }
        Ok(())
    }
}
