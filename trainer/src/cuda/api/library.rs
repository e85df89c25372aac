//! Finds NVIDIA's libraries, and turns their failures into errors. cudarc would panic on a missing
//! library.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use crate::error::{Error, Result};
use crate::option_names::USE_GPU;

/// One of NVIDIA's libraries: its name in messages, and what its status codes mean.
pub struct Library {
    name: &'static str,
    /// Says what the user can do if the library is missing or does not work.
    remedy: fn() -> String,
    /// The status code for a lack of memory.
    out_of_memory: u32,
    /// The status codes for an installation that is incomplete, or does not suit the GPU.
    bad_installation: &'static [u32],
}

/// A failed call into one of NVIDIA's libraries.
pub struct CallError {
    library: &'static Library,
    function: &'static str,
    /// `None` if the library has no such function.
    pub status: Option<u32>,
    text: String,
}

impl CallError {
    pub fn missing(library: &'static Library, function: &'static str) -> Self {
        Self { library, function, status: None, text: "it is too old".to_owned() }
    }

    /// Converts the failure of a call that never fails in a working installation.
    pub fn into_setup_error(self) -> Error {
        let Self { library: Library { name, remedy, .. }, function, text, .. } = self;
        Error::NoCuda { problem: format!("{name} cannot do {function}: {text}; {}", remedy()) }
    }

    /// Whether cuDNN is installed correctly but does not support the requested shape.
    pub fn is_unsupported_case(&self) -> bool {
        let Some(status @ 3000..4000) = self.status else { return false };
        !self.library.bad_installation.contains(&status)
    }

    /// Converts the failure of a call that was made for the GPU `gpu`.
    pub fn into_gpu_error(self, gpu: u32) -> Error {
        match self.status {
            None => self.into_setup_error(),
            Some(status) if self.library.bad_installation.contains(&status) => {
                self.into_setup_error()
            }
            Some(status) if status == self.library.out_of_memory => {
                Error::GpuMemory { gpu, need: self.function.to_owned() }
            }
            Some(_) => Error::Gpu { gpu, cause: format!("{}: {}", self.function, self.text) },
        }
    }
}

/// Declares the module that loads one library, looks up its functions and describes its statuses.
macro_rules! library {
    ($module:ident, $library:expr, $describer:ident, |$status:ident: $type:ident| $describe:expr) => {
        pub mod $module {
            use cudarc::$module::sys;

            use super::*;

            pub static LIBRARY: Library = $library;

            fn is_present() -> bool {
                static IS_PRESENT: OnceLock<bool> = OnceLock::new();
                // SAFETY: loading runs the initializers of NVIDIA's library, as linking it would.
                *IS_PRESENT.get_or_init(|| unsafe { sys::is_culib_present() })
            }

            pub fn require() -> Result<()> {
                if is_present() {
                    return Ok(());
                }
                let Library { name, remedy, .. } = LIBRARY;
                Err(Error::NoCuda { problem: format!("{name} cannot be loaded; {}", remedy()) })
            }

            pub fn has_function(function: &str) -> bool {
                // SAFETY: the library loads, and the symbol is only looked up.
                is_present() && unsafe { sys::culib().get::<*const ()>(function).is_ok() }
            }

            pub fn call_error(function: &'static str, $status: sys::$type) -> CallError {
                let text = has_function(stringify!($describer)).then(|| {
                    // SAFETY: the function is there, takes any status, and gives null or a static string.
                    unsafe { to_owned_string($describe) }
                });
                let code = $status as u32;
                let text = format!("{} ({code})", text.flatten().as_deref().unwrap_or("error"));
                CallError { library: &LIBRARY, function, status: Some(code), text }
            }
        }
    };
}

/// # Safety
/// `text` is null, or a C string.
unsafe fn to_owned_string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller promises that a pointer that is not null is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

library!(
    driver,
    Library {
        name: "the NVIDIA driver (libcuda.so)",
        remedy: || format!(
            "see that nvidia-smi works here and shows CUDA 12 or later, or give {USE_GPU}=0"
        ),
        out_of_memory: 2,
        // The driver cannot load the kernels, as machine code or as PTX.
        bad_installation: &[200, 209, 218, 221, 222, 223],
    },
    cuGetErrorString,
    |status: CUresult| {
        let mut text = std::ptr::null();
        sys::cuGetErrorString(status, &mut text);
        text
    }
);
library!(
    nvrtc,
    Library {
        name: "NVRTC (libnvrtc.so)",
        remedy: || "install it from CUDA 12 or 13, and put its folder in LD_LIBRARY_PATH".into(),
        out_of_memory: 1,
        bad_installation: &[],
    },
    nvrtcGetErrorString,
    |status: nvrtcResult| sys::nvrtcGetErrorString(status)
);
library!(
    cublas,
    Library {
        name: "cuBLAS (libcublas.so)",
        remedy: || "install it from CUDA 12 or 13, and put its folder in LD_LIBRARY_PATH".into(),
        out_of_memory: 3,
        bad_installation: &[8],
    },
    cublasGetStatusString,
    |status: cublasStatus_t| sys::cublasGetStatusString(status)
);
library!(
    cudnn,
    Library {
        name: "cuDNN (libcudnn.so)",
        remedy: || "convolutions need cuDNN 9, so install it and put its folder in LD_LIBRARY_PATH"
            .into(),
        out_of_memory: 4004,
        // A part of cuDNN, the driver or the GPU is missing or of another version.
        bad_installation: &[1002, 1008, 3005, 3006, 3007, 3008, 3009],
    },
    cudnnGetErrorString,
    |status: cudnnStatus_t| sys::cudnnGetErrorString(status)
);

#[cfg(test)]
mod tests {
    use outrigger_pserver::Severity::{Transient, Usage};

    use super::*;

    #[test]
    fn only_a_transient_failure_asks_for_a_restart() {
        use cudarc::cublas::sys::cublasStatus_t::*;
        use cudarc::cudnn::sys::cudnnStatus_t::*;
        use cudarc::driver::sys::cudaError_enum::*;

        for (library, status, severity) in [
            (&driver::LIBRARY, CUDA_ERROR_NO_BINARY_FOR_GPU as u32, Usage),
            (&driver::LIBRARY, CUDA_ERROR_UNSUPPORTED_PTX_VERSION as u32, Usage),
            (&driver::LIBRARY, CUDA_ERROR_OUT_OF_MEMORY as u32, Usage),
            (&driver::LIBRARY, CUDA_ERROR_LAUNCH_FAILED as u32, Transient),
            (&cublas::LIBRARY, CUBLAS_STATUS_ARCH_MISMATCH as u32, Usage),
            (&cublas::LIBRARY, CUBLAS_STATUS_EXECUTION_FAILED as u32, Transient),
            (&cudnn::LIBRARY, CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED as u32, Usage),
            (&cudnn::LIBRARY, CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH as u32, Usage),
            (&cudnn::LIBRARY, CUDNN_STATUS_EXECUTION_FAILED as u32, Transient),
        ] {
            let call_error =
                CallError { library, function: "", status: Some(status), text: String::new() };
            assert_eq!(
                call_error.into_gpu_error(0).severity(),
                severity,
                "{} {status}",
                library.name
            );
        }
    }
}
