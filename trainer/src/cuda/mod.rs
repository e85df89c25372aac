//! Runs a [`Graph`] on NVIDIA GPUs, forward and backward. CUDA is loaded only when it is asked for.
//!
//! The bits depend on the shapes, the kind and number of GPUs and the libraries' versions, and never
//! on timing or on the order of a sparse table's rows. An image lies channel by channel.

mod api;
mod device;
mod layers;
mod loss;
mod network;
mod replica;
#[cfg(test)]
mod tests;

use self::api::{Context, require_nvrtc_and_cublas};
pub(crate) use self::network::Network;
use crate::error::{Error, Result};
#[cfg(doc)]
use crate::model::Graph;
use crate::options::Gpus;

/// Refuses a host that lacks what any model needs, before time goes into reading data.
pub(crate) fn check(gpus: &Gpus) -> Result<()> {
    if gpus.ids.is_empty() {
        return Err(Error::NoCuda { problem: "no GPU is named; give --gpu_id".to_owned() });
    }
    gpus.ids.iter().try_for_each(|&id| Context::find(id).map(drop))?;
    require_nvrtc_and_cublas()
}
