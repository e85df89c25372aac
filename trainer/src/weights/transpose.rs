//! Transposes matrices between our `[out, in]` and Paddle's `[in, out]`.

/// A matrix is transposed in bands of about this many values, so that it is never in memory twice.
const BAND_LEN: usize = 1 << 22;
/// Rows are read this many side by side, so that their lines stay in the L1 cache.
const TILE: usize = 32;

/// How many rows of this length make a band.
pub fn band_rows(columns: usize) -> usize {
    (BAND_LEN / columns).max(1)
}

/// Writes each of the band's `columns` as a row of `target`. The rows of `target` start `stride`
/// values apart.
pub fn transpose(band: &[f32], columns: usize, target: &mut [f32], stride: usize) {
    for (first_row, rows) in (0..).step_by(TILE).zip(band.chunks(TILE * columns)) {
        for column in 0..columns {
            let targets = &mut target[column * stride + first_row..];
            for (target, row) in targets.iter_mut().zip(rows.chunks_exact(columns)) {
                *target = row[column];
            }
        }
    }
}
