//! Lets GPUs copy directly between each other, where such copies prove to be right.
//!
//! On some hosts, mostly those with an IOMMU and PCIe cards, the driver offers direct copies and
//! reports success, but delivers zeros or garbage.

use super::api::{AsyncCopy, Buffer};
use super::device::Device;
use crate::error::{Error, Result};
use crate::option_names::GPU_ID;

/// The number of values in a test copy, which spans several of the driver's pages.
const TEST_LEN: usize = 1 << 20;

/// Makes sure that copies between two GPUs arrive unchanged, in both directions.
pub(super) fn connect(first: &Device, second: &Device) -> Result<()> {
    let (one, other) = (first.context, second.context);
    let are_copies_right = |seed| {
        Ok::<_, Error>(is_copied(first, second, seed)? && is_copied(second, first, seed + 1)?)
    };
    one.set_peer_access(other, true)?;
    other.set_peer_access(one, true)?;
    if are_copies_right(0)? {
        return Ok(());
    }
    one.set_peer_access(other, false)?;
    other.set_peer_access(one, false)?;
    let copies = format!("copies between GPU {} and GPU {} arrive damaged", one.id, other.id);
    if !are_copies_right(2)? {
        let problem = format!(
            "{copies}; turn off the host's IOMMU and PCIe ACS, or leave one of them out of {GPU_ID}"
        );
        return Err(Error::NoCuda { problem });
    }
    tracing::warn!(
        "direct {copies}, so they go through the host, which is slower; \
         turn off the host's IOMMU and PCIe ACS"
    );
    Ok(())
}

/// Whether a pattern survives the copy. Each `seed` gives another pattern, so that memory which an
/// earlier test has filled cannot pass for a copy.
fn is_copied(from: &Device, to: &Device, seed: u32) -> Result<bool> {
    let start = (from.context.id << 16) ^ (to.context.id << 8) ^ seed;
    let word = |index: u32| start.wrapping_add(index.wrapping_mul(0x9e37_79b9));
    let pattern = Vec::from_iter((0..TEST_LEN as u32).map(word));
    let (mut source, mut target) = (Buffer::new(from.context), Buffer::new(to.context));
    let (source, target) = (source.resize(TEST_LEN)?, target.resize(TEST_LEN)?);
    let (mut upload, mut download) = (AsyncCopy::new(from.context)?, AsyncCopy::new(to.context)?);
    upload.upload(&from.compute, bytemuck::cast_slice(&pattern), source)?;
    to.compute.copy_from(target, &from.compute, source)?;
    download.download(&to.compute, target)?;
    Ok(download.downloaded::<u32>()? == pattern)
}
