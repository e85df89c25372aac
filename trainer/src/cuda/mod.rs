//! Runs a [`Graph`] on NVIDIA GPUs, forward and backward. CUDA is loaded only when it is asked for.
//!
//! The bits depend on the shapes, the kind and number of GPUs and the libraries' versions, and
//! never on timing or on the order of a sparse table's rows. Images are stored channels-first.

mod api;
mod device;
mod layers;
mod loss;
mod network;
mod peers;
mod platform;
mod replica;
#[cfg(test)]
mod tests;

pub use self::api::watch_gpus;
use self::api::{Context, require_nvrtc_and_cublas};
pub(crate) use self::network::Network;
use crate::error::{Error, Result};
#[cfg(doc)]
use crate::model::Graph;
use crate::option_names::GPU_ID;
use crate::options::Gpus;

/// Returns the number of GPUs that this process sees.
pub fn count_gpus() -> Result<u32> {
    Context::count()
}

/// Checks for the GPUs and the libraries that every model needs, before time is spent on reading
/// data.
pub(crate) fn check(gpus: &Gpus) -> Result<()> {
    if gpus.ids.is_empty() {
        return Err(Error::NoCuda { problem: format!("no GPU is named; give {GPU_ID}") });
    }
    for &id in &gpus.ids {
        Context::find(id)?;
    }
    require_nvrtc_and_cublas()
}
