//! A set of row numbers, at one bit each.

use std::hint::select_unpredictable;
use std::ops::Range;

use prefetch_index::prefetch_index;

/// A set of row numbers, at one bit each. It grows as rows are inserted.
#[derive(Default)]
pub struct RowBitSet(Vec<u64>);

impl RowBitSet {
    /// Adds a row, and returns whether it was not in the set yet.
    #[inline(always)]
    pub fn insert(&mut self, row: u32) -> bool {
        let (word, bit) = locate(row);
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        let before = self.0[word];
        self.0[word] = before | bit;
        before & bit == 0
    }

    /// Adds those of `rows` that are below `end`, and returns how many were not in the set yet.
    #[inline(always)]
    pub fn insert_those_below(&mut self, end: u32, rows: &[u32]) -> usize {
        self.grow_to(end);
        let (words, mut added) = (&mut self.0[..], 0);
        for &row in rows {
            // A row at or past `end` gets an empty mask for word 0, which avoids a branch.
            let (word, bit) = select_unpredictable(row < end, locate(row), (0, 0));
            if let Some(word) = words.get_mut(word) {
                added += usize::from(!*word & bit != 0);
                *word |= bit;
            }
        }
        added
    }

    /// Adds those of `rows` that are below `end`, and puts the ones that were not in the set yet
    /// into `added`, in place of its contents.
    pub fn insert_and_list_those_below(&mut self, end: u32, rows: &[u32], added: &mut Vec<u32>) {
        self.grow_to(end);
        added.resize(rows.len(), 0);
        let (words, slots, mut count) = (&mut self.0[..], &mut added[..], 0);
        // Each turn of the loop below depends on the last, so its cache misses would not overlap.
        rows.iter().for_each(|&row| prefetch_index(&*words, locate(row).0));
        for &row in rows {
            let (word, bit) = select_unpredictable(row < end, locate(row), (0, 0));
            if let Some(word) = words.get_mut(word) {
                // Always write the row, and count it only if it is new, to avoid a branch.
                let before = *word;
                *word = before | bit;
                slots[count] = row;
                count += usize::from(!before & bit != 0);
            }
        }
        added.truncate(count);
    }

    /// Makes room for the rows below `end`.
    fn grow_to(&mut self, end: u32) {
        self.0.resize(self.0.len().max(end.div_ceil(64) as usize), 0);
    }

    /// Removes a row, and returns whether it was in the set.
    #[inline(always)]
    pub fn remove(&mut self, row: u32) -> bool {
        let (word, bit) = locate(row);
        let Some(word) = self.0.get_mut(word) else { return false };
        if *word & bit == 0 {
            return false;
        }
        *word ^= bit;
        true
    }

    pub fn insert_all(&mut self, rows: Range<u32>) {
        self.grow_to(rows.end);
        masks_of(rows).for_each(|(word, mask)| self.0[word] |= mask);
    }

    /// Adds `rows`, and calls `visit` for each that was not in the set yet, in rising order.
    #[inline(always)]
    pub fn insert_all_and_visit_new(&mut self, rows: Range<u32>, mut visit: impl FnMut(u32)) {
        self.grow_to(rows.end);
        for (word, mask) in masks_of(rows) {
            let mut new = mask & !self.0[word];
            self.0[word] |= mask;
            while new != 0 {
                visit(64 * word as u32 + new.trailing_zeros());
                new &= new - 1;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn remove_all(&mut self, rows: Range<u32>) {
        for (word, mask) in masks_of(rows) {
            if let Some(word) = self.0.get_mut(word) {
                *word &= !mask;
            }
        }
    }

    /// Removes and returns the first run of consecutive rows, cut to at most `max_len` rows. The
    /// set must have no row below `from`.
    pub fn take_run(&mut self, from: u32, max_len: u32) -> Option<Range<u32>> {
        let skipped = locate(from).0;
        let word = skipped + self.0.get(skipped..)?.iter().position(|&word| word != 0)?;
        let start = 64 * word as u32 + self.0[word].trailing_zeros();
        let mut end = start;
        while let Some(word) = self.0.get_mut(locate(end).0) {
            let count = (*word >> (end % 64)).trailing_ones().min(max_len - (end - start));
            if count == 0 {
                break;
            }
            *word ^= ones(count) << (end % 64);
            end += count;
        }
        Some(start..end)
    }
}

/// The index of a row's word, and the mask of its bit in that word.
#[inline(always)]
fn locate(row: u32) -> (usize, u64) {
    (row as usize / 64, 1 << (row % 64))
}

/// The index of each word that has some of `rows`, and the mask of those rows in that word.
fn masks_of(mut rows: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
    std::iter::from_fn(move || {
        let (row, count) = (rows.start, (rows.len() as u32).min(64 - rows.start % 64));
        rows.start += count;
        (count > 0).then(|| (locate(row).0, ones(count) << (row % 64)))
    })
}

/// A mask of the lowest `count` bits. `count` is from 1 to 64.
fn ones(count: u32) -> u64 {
    u64::MAX >> (64 - count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_come_out_in_order_and_across_words() {
        let mut bits = RowBitSet::default();
        bits.insert_all(60..300);
        assert_eq!([bits.insert(2), bits.insert(64), bits.insert(1000)], [true, false, true]);
        assert_eq!([bits.remove(128), bits.remove(128), bits.remove(9999)], [true, false, false]);
        let runs: Vec<_> = std::iter::from_fn(|| bits.take_run(0, 100)).collect();
        assert_eq!(runs, [2..3, 60..128, 129..229, 229..300, 1000..1001]);
    }
}
