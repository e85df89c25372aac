//! A shard's share of a sparse table: each key's weights, and its optimizer state beside them.

use outrigger_transport::{Buf, Pool};

use super::index::{Hash, Index};
use super::init::Initializer;
use super::rows::{KEY_LEN, Rows, key_of, prefetch};
use super::rule::Rule;
use crate::{Error, Optimizer, Severity, vectors};

/// Keys are looked up this many at a time.
const BATCH: usize = 256;
/// A row is asked for this many keys before its turn, so that cache misses overlap.
const AHEAD: usize = 32;

/// A key's hash, and a row that has it. That is nearly always the key's own.
type Guess = (Hash, Option<u32>);

pub struct Sparse {
    width: usize,
    rows: Rows,
    index: Index,
    initializer: Initializer,
    first_state: Vec<f32>,
}

impl Sparse {
    pub fn new(width: usize, initializer: Initializer, optimizer: &Optimizer, pool: &Pool) -> Self {
        let first_state = optimizer.first_state().to_vec();
        let rows = Rows::new(width * (1 + first_state.len()), pool);
        Self { width, rows, index: Index::new(), initializer, first_state }
    }

    pub fn len(&self) -> usize {
        self.rows.len() as usize
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn index_bytes(&self) -> usize {
        self.index.bytes()
    }

    /// Of a row with its key and its state.
    pub fn row_bytes(&self) -> usize {
        4 * self.rows.row_len()
    }

    /// A row's key, and its weights followed by each plane of its state.
    #[inline]
    pub fn row(&self, row: u32) -> (u64, &[f32]) {
        let values = self.rows.get(row);
        (key_of(values), &values[KEY_LEN..])
    }

    #[inline(always)]
    pub fn prefetch_row(&self, row: u32) {
        prefetch(self.rows.get(row));
    }

    /// Runs of whole rows, which keep their present values.
    pub fn share(&mut self) -> Result<Vec<Buf>, Error> {
        self.rows.share()
    }

    /// Copies out each key's weights, and makes no rows. A key with none gives its first values, or
    /// zeros if `stored_only`.
    pub fn gather(&self, keys: &[u64], stored_only: bool, weights: &mut [f32]) {
        let (width, mut guesses, mut rows) = (self.width, Vec::new(), Vec::new());
        for (keys, weights) in keys.chunks(BATCH).zip(weights.chunks_mut(BATCH * width)) {
            self.guess(keys, &mut guesses);
            rows.clear();
            rows.extend(
                guesses.iter().map(|(_, row)| row.map_or(&[][..], |row| self.rows.get(row))),
            );
            let prefetch_weights =
                |row: &&[f32]| prefetch(row.get(..KEY_LEN + width).unwrap_or_default());
            rows.iter().take(AHEAD).for_each(prefetch_weights);
            for (turn, weights) in weights.chunks_exact_mut(width).enumerate() {
                rows.get(turn + AHEAD).into_iter().for_each(prefetch_weights);
                let (key, mut row) = (keys[turn], rows[turn]);
                if !row.is_empty() && key_of(row) != key {
                    row = self.find(key, guesses[turn].0).map_or(&[], |row| self.rows.get(row));
                }
                match row.get(KEY_LEN..KEY_LEN + width) {
                    Some(found) => copy(weights, found),
                    None if stored_only => weights.fill(0.0),
                    None => self.initializer.fill(key, 0, weights),
                }
            }
        }
    }

    pub fn update(&mut self, keys: &[u64], sums: &[f32], rule: &Rule) -> Result<(), Error> {
        self.rows.reclaim();
        let mut guesses = Vec::new();
        for (keys, sums) in keys.chunks(BATCH).zip(sums.chunks(BATCH * self.width)) {
            self.guess(keys, &mut guesses);
            vectors::widest(
                #[inline(always)]
                || self.update_batch(keys, &guesses, sums, rule),
            )?;
        }
        Ok(())
    }

    #[inline(always)]
    fn update_batch(
        &mut self,
        keys: &[u64],
        guesses: &[Guess],
        sums: &[f32],
        rule: &Rule,
    ) -> Result<(), Error> {
        let width = self.width;
        guesses
            .iter()
            .take(AHEAD)
            .filter_map(|guess| guess.1)
            .for_each(|row| self.prefetch_row(row));
        for (turn, sums) in sums.chunks_exact(width).enumerate() {
            if let Some(&(_, Some(row))) = guesses.get(turn + AHEAD) {
                self.prefetch_row(row);
            }
            let (key, (hash, guess)) = (keys[turn], guesses[turn]);
            let mut values = match guess {
                Some(row) => self.rows.get_mut(row)?,
                None => &mut [],
            };
            if values.is_empty() || key_of(values) != key {
                values = self.find_or_make(key, hash)?;
            }
            let (weights, state) = values[KEY_LEN..].split_at_mut(width);
            rule.apply(weights, state.split_at_mut(width.min(state.len())).into(), sums);
        }
        Ok(())
    }

    /// Adds rows from a checkpoint. `fill` writes them, some at a time. Nothing finds them before
    /// `build_index`.
    pub fn restore<E: From<Error>>(
        &mut self,
        count: usize,
        mut fill: impl FnMut(&mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let end = self.len() + count;
        while self.len() < end {
            fill(append(&mut self.rows, end)?)?;
        }
        Ok(())
    }

    /// Says whether every key is there only once.
    pub fn build_index(&mut self) -> Result<bool, Error> {
        self.index.reserve(self.len())?;
        let mut ahead = (0..self.rows.len()).skip(AHEAD);
        for row in 0..self.rows.len() {
            if let Some(later) = ahead.next() {
                self.index.prefetch(self.index.hash(self.row(later).0));
            }
            let key = self.row(row).0;
            let hash = self.index.hash(key);
            if self.find(key, hash).is_some() {
                return Ok(false);
            }
            self.index.insert(hash, row)?;
        }
        Ok(true)
    }

    fn guess(&self, keys: &[u64], guesses: &mut Vec<Guess>) {
        guesses.clear();
        guesses.resize(keys.len(), (self.index.hash(0), None));
        let (mut unsettled, mut count) = ([0; BATCH + 1], 0);
        for ((hash, _), &key) in guesses.iter_mut().zip(keys) {
            *hash = self.index.hash(key);
            self.index.prefetch(*hash);
        }
        for (turn, (hash, row)) in (0u16..).zip(&mut *guesses) {
            let goes_on;
            (*row, goes_on) = self.index.glance(*hash);
            unsettled[count] = turn;
            count += usize::from(goes_on);
        }
        for &turn in &unsettled[..count] {
            let (hash, row) = &mut guesses[usize::from(turn)];
            *row = self.index.find(*hash, |_| true);
        }
    }

    fn find(&self, key: u64, hash: Hash) -> Option<u32> {
        self.index.find(hash, |row| key_of(self.rows.get(row)) == key)
    }

    fn find_or_make(&mut self, key: u64, hash: Hash) -> Result<&mut [f32], Error> {
        if let Some(row) = self.find(key, hash) {
            return self.rows.get_mut(row);
        }
        let row = self.rows.len();
        let values = append(&mut self.rows, row as usize + 1)?;
        self.index.insert(hash, row)?;
        values[..KEY_LEN].copy_from_slice(&bytemuck::cast::<_, [f32; KEY_LEN]>(key));
        let (weights, state) = values[KEY_LEN..].split_at_mut(self.width);
        self.initializer.fill(key, 0, weights);
        for (plane, &value) in state.chunks_exact_mut(self.width).zip(&self.first_state) {
            plane.fill(value);
        }
        Ok(values)
    }
}

/// Adds some of the rows that are missing up to `end`.
fn append(rows: &mut Rows, end: usize) -> Result<&mut [f32], Error> {
    if end > u32::MAX as usize {
        return Err(Error::Aborted {
            cause: "a shard holds fewer than 2^32 rows of one table; start afresh on more shards"
                .into(),
            severity: Severity::Fatal,
        });
    }
    rows.append(end - rows.len() as usize)
}

/// For the shortest rows, a call would take longer than the copy.
#[inline(always)]
fn copy(target: &mut [f32], source: &[f32]) {
    match (target, source) {
        ([target], [source]) => *target = *source,
        (target, source) if source.len() == 8 => target[..8].copy_from_slice(&source[..8]),
        (target, source) => target.copy_from_slice(source),
    }
}
