//! Picks vector instructions at run time, and copies rows with them.

/// Runs `work` with this host's widest SIMD instructions. Only code inlined into `work` uses them.
#[inline(always)]
pub fn with_widest_simd<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Copies a row. Short rows of the usual widths are copied inline, because calling `memcpy` would
/// take longer than the copy.
#[inline(always)]
pub fn copy_row(target: &mut [f32], source: &[f32]) {
    match source.len() {
        1 => target[0] = source[0],
        8 => target[..8].copy_from_slice(source),
        16 => target[..16].copy_from_slice(source),
        _ => target.copy_from_slice(source),
    }
}
