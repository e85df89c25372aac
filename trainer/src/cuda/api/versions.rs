//! Refuses libraries that load but cannot work here.
//!
//! cudarc takes the first file that it finds, whatever its version, and a library for a later major
//! version of CUDA than the driver's fails only when it is used, with a status that says nothing of that.

use cudarc::{cublas, cudnn};

use super::library::{self, CallError};
use crate::error::{Error, Result};

/// The required major version of cuDNN. Earlier versions number their statuses in another way,
/// which cudarc's enum cannot hold.
const CUDNN_MAJOR: i32 = 9;

/// Checks the two libraries that every model needs.
pub fn require_nvrtc_and_cublas() -> Result<()> {
    let (mut major, mut minor) = (0, 0);
    library::nvrtc::require()?;
    // SAFETY: the pointers are to locals.
    unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }
        .map_err(CallError::into_setup_error)?;
    check_driver_supports("NVRTC (libnvrtc.so)", major, driver_cuda()?)?;

    library::cublas::require()?;
    let property = cublas::sys::libraryPropertyType::MAJOR_VERSION;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(cublas::cublasGetProperty(property, &mut major)) }
        .map_err(CallError::into_setup_error)?;
    check_driver_supports("cuBLAS (libcublas.so)", major, driver_cuda()?)
}

pub(super) fn require_cudnn() -> Result<()> {
    library::cudnn::require()?;
    let (property, mut major) = (cudnn::sys::libraryPropertyType::MAJOR_VERSION, 0);
    // SAFETY: the only pointer is to a local.
    unsafe { call!(cudnn::cudnnGetProperty(property, &mut major)) }
        .map_err(CallError::into_setup_error)?;
    if major != CUDNN_MAJOR {
        let problem = format!(
            "libcudnn.so is cuDNN {major}; install cuDNN {CUDNN_MAJOR}, and let no other be found"
        );
        return Err(Error::NoCuda { problem });
    }
    let function = "cudnnGetCudartVersion";
    if !library::cudnn::has_function(function) {
        return Err(CallError::missing(&library::cudnn::LIBRARY, function).into_setup_error());
    }
    // SAFETY: the function is there, and takes no arguments.
    let version = unsafe { cudnn::sys::cudnnGetCudartVersion() };
    check_driver_supports("cuDNN (libcudnn.so)", (version / 1000) as i32, driver_cuda()?)
}

/// Returns the latest major version of CUDA that the driver runs.
fn driver_cuda() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(driver::cuDriverGetVersion(&mut version)) }
        .map_err(CallError::into_setup_error)?;
    Ok(version / 1000)
}

/// Refuses a library that was built for a later major version of CUDA than the driver runs.
fn check_driver_supports(library: &str, library_cuda: i32, driver_cuda: i32) -> Result<()> {
    if library_cuda <= driver_cuda {
        return Ok(());
    }
    let problem = format!(
        "{library} is for CUDA {library_cuda}, and the driver for CUDA {driver_cuda}; \
         update the driver, or install the library for CUDA {driver_cuda} and let no other be found"
    );
    Err(Error::NoCuda { problem })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_may_be_older_than_the_driver_but_not_newer() {
        assert!(
            check_driver_supports("cuBLAS", 12, 13).is_ok()
                && check_driver_supports("cuBLAS", 13, 13).is_ok()
        );
        let refusal = check_driver_supports("cuBLAS", 13, 12).unwrap_err().to_string();
        assert!(refusal.contains("cuBLAS is for CUDA 13, and the driver for CUDA 12"), "{refusal}");
    }
}
