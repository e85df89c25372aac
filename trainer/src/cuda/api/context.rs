//! A GPU, through its primary context.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult};

use super::library::CallError;
use super::watchdog::CURRENT_GPU;
use crate::error::{Error, Result};
use crate::option_names::{GPU_ID, TRAINER_COUNT};

/// A handle on one GPU's primary context. The context is retained for the life of the process,
/// since pooled memory stays pinned through it.
#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    /// The GPU's CUDA device number.
    pub id: u32,
    device: CUdevice,
    pub(super) raw: CUcontext,
}

// SAFETY: a context is never released, and any number of threads may have it current.
unsafe impl Send for Context {}
// SAFETY: the handle is immutable, and the driver's functions may be called from any thread.
unsafe impl Sync for Context {}

impl Context {
    /// Returns the number of GPUs that this process sees.
    pub fn count() -> Result<u32> {
        let mut count = 0;
        // SAFETY: the only pointer is to a local.
        unsafe {
            call!(driver::cuInit(0)).and_then(|()| call!(driver::cuDeviceGetCount(&mut count)))
        }
        .map_err(CallError::into_setup_error)?;
        Ok(count.max(0) as u32)
    }

    /// Checks that the GPU `id` exists, without allocating memory on it.
    pub fn find(id: u32) -> Result<CUdevice> {
        let (count, mut device) = (Self::count()?, 0);
        if id >= count {
            let problem = format!(
                "there is no GPU {id} among the {count} that it sees, which count from 0; \
                 check {GPU_ID}, {TRAINER_COUNT} and CUDA_VISIBLE_DEVICES"
            );
            return Err(Error::NoCuda { problem });
        }
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver::cuDeviceGet(&mut device, id as i32)) }
            .map_err(CallError::into_setup_error)?;
        Ok(device)
    }

    pub fn open(id: u32) -> Result<Self> {
        let (device, mut raw) = (Self::find(id)?, ptr::null_mut());
        CURRENT_GPU.set(Some(id));
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver::cuDevicePrimaryCtxRetain(&mut raw, device)) }
            .map_err(|call_error| call_error.into_gpu_error(id))?;
        Ok(Self { id, device, raw })
    }

    /// Makes this context current on the calling thread, and then runs `calls`.
    pub(super) fn run<T>(self, calls: impl FnOnce() -> Result<T, CallError>) -> Result<T> {
        CURRENT_GPU.set(Some(self.id));
        // SAFETY: the context is never released.
        let entered = unsafe { call!(driver::cuCtxSetCurrent(self.raw)) };
        entered.and_then(|()| calls()).map_err(|call_error| call_error.into_gpu_error(self.id))
    }

    /// For `drop`: waits for all queued work, and then calls `free`. A failure only leaks the
    /// resource.
    pub(super) fn release(self, free: impl FnOnce() -> Result<(), CallError>) {
        // SAFETY: the function takes no arguments.
        let wait = || unsafe { call!(driver::cuCtxSynchronize()) };
        if let Err(error) = self.run(|| wait().and_then(|()| free())) {
            tracing::debug!("not freed: {error}");
        }
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the array is longer than the length given, so it also ends in a zero.
        self.run(|| unsafe {
            call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The compute capability: 90 for 9.0.
    pub fn architecture(self) -> Result<i32> {
        Ok(10 * self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn multiprocessors(self) -> Result<i32> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the only pointer is to a local.
        self.run(|| unsafe {
            call!(driver::cuDeviceGetAttribute(&mut value, attribute, self.device))
        })?;
        Ok(value)
    }

    /// Says whether copies from another GPU may bypass the host, where the hardware allows it.
    pub fn set_peer_access(self, peer: Self, is_enabled: bool) -> Result<()> {
        const IGNORED_STATUSES: [u32; 3] = [
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32,
            CUresult::CUDA_ERROR_PEER_ACCESS_NOT_ENABLED as u32,
            CUresult::CUDA_ERROR_TOO_MANY_PEERS as u32,
        ];
        let mut can_access = 0;
        // SAFETY: the pointer is to a local, and the peer's context is never released.
        self.run(|| unsafe {
            call!(driver::cuDeviceCanAccessPeer(&mut can_access, self.device, peer.device))?;
            let outcome = match (can_access, is_enabled) {
                (0, _) => Ok(()),
                (_, true) => call!(driver::cuCtxEnablePeerAccess(peer.raw, 0)),
                (_, false) => call!(driver::cuCtxDisablePeerAccess(peer.raw)),
            };
            match outcome {
                Err(CallError { status: Some(status), .. })
                    if IGNORED_STATUSES.contains(&status) =>
                {
                    Ok(())
                }
                outcome => outcome,
            }
        })
    }
}
