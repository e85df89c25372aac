//! Moves rows between a caller's order, in which keys may repeat, and the order of [`Keys`].
//!
//! The latter depends on the number of shards, so no sum here follows it, and Python never sees it.

use outrigger_pserver::{Buf, BufMut, Error, Keys, Pool};

/// A row for each of the caller's keys, from one for each distinct key.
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

pub fn writable(values: Buf, pool: &Pool) -> Result<BufMut, Error> {
    values.try_into_mut().or_else(|shared| {
        let mut copy = pool.take(shared.len())?;
        copy.copy_from_slice(&shared);
        Ok(copy)
    })
}

/// Each distinct key's sum, from a row for each of the caller's keys, added in the caller's order.
pub fn sum<'a>(
    rows: impl Iterator<Item = &'a [f32]>,
    width: usize,
    keys: &Keys,
    pool: &Pool,
) -> Result<Buf, Error> {
    let mut buffer = pool.take(size_of::<f32>() * width * keys.len())?;
    let (sums, mut is_begun) = (buffer.as_mut_slice::<f32>(), vec![false; keys.len()]);
    for (row, &slot) in rows.zip(keys.slots()) {
        let sum = &mut sums[slot as usize * width..][..width];
        if std::mem::replace(&mut is_begun[slot as usize], true) {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        } else {
            sum.copy_from_slice(row);
        }
    }
    Ok(buffer.freeze())
}

pub fn is_in_callers_order(keys: &Keys) -> bool {
    keys.slots().iter().copied().eq(0..keys.len() as u32)
}

/// The distinct keys in order of appearance, and for each of the caller's keys its place there.
/// `padding` is left out, and has the place after the last.
pub fn number(keys: &Keys, padding: Option<u64>) -> (Vec<u64>, Vec<i64>) {
    const UNSEEN: i64 = -1;
    let mut places = vec![UNSEEN; keys.len()];
    if let Some(slot) = padding.and_then(|it| keys.distinct().iter().position(|&key| key == it)) {
        places[slot] = keys.len() as i64 - 1;
    }
    let mut distinct = Vec::with_capacity(keys.len());
    let place_of = |&slot: &u32| {
        let place = &mut places[slot as usize];
        if *place == UNSEEN {
            *place = distinct.len() as i64;
            distinct.push(keys.distinct()[slot as usize]);
        }
        *place
    };
    let places = keys.slots().iter().map(place_of).collect();
    (distinct, places)
}
