//! Moves rows between a caller's order, in which keys may repeat, and the order of [`Keys`].
//!
//! The order of `Keys` depends on the number of shards, so no sum here follows that order.

use outrigger_pserver::{Buf, BufMut, Error, Keys, Pool};

/// Turns a row for each distinct key into a row for each of the caller's keys.
pub fn spread(rows: Buf, keys: &Keys, pool: &Pool) -> Result<BufMut, Error> {
    if is_in_callers_order(keys) {
        return writable(rows, pool);
    }
    let rows = rows.as_slice::<f32>();
    let width = rows.len() / keys.len();
    let mut spread = pool.take(size_of::<f32>() * width * keys.slots().len())?;
    for (row, &slot) in spread.as_mut_slice::<f32>().chunks_exact_mut(width).zip(keys.slots()) {
        row.copy_from_slice(&rows[slot as usize * width..][..width]);
    }
    Ok(spread)
}

/// Makes a buffer writable, by copying it if it is shared.
pub fn writable(values: Buf, pool: &Pool) -> Result<BufMut, Error> {
    values.try_into_mut().or_else(|shared| {
        let mut copy = pool.take(shared.len())?;
        copy.copy_from_slice(&shared);
        Ok(copy)
    })
}

/// Turns a row for each of the caller's keys into a sum for each distinct key. Rows are added in the
/// caller's order.
pub fn sum<'a>(
    rows: impl Iterator<Item = &'a [f32]>,
    width: usize,
    keys: &Keys,
    pool: &Pool,
) -> Result<Buf, Error> {
    let mut buffer = pool.take(size_of::<f32>() * width * keys.len())?;
    let sums = buffer.as_mut_slice::<f32>();
    let mut has_first_row = vec![false; keys.len()];
    for (row, &slot) in rows.zip(keys.slots()) {
        let sum = &mut sums[slot as usize * width..][..width];
        if has_first_row[slot as usize] {
            for (sum, value) in sum.iter_mut().zip(row) {
                *sum += value;
            }
        } else {
            sum.copy_from_slice(row);
            has_first_row[slot as usize] = true;
        }
    }
    Ok(buffer.freeze())
}

/// Whether no key repeats, and routing has not reordered the keys.
pub fn is_in_callers_order(keys: &Keys) -> bool {
    keys.slots().iter().copied().eq(0..keys.len() as u32)
}
