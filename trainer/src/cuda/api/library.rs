//! Calls the functions of NVIDIA's libraries, and turns their failures into errors.
//!
//! cudarc supplies only the types and the signatures. Its own loader takes the first file of any
//! version, and its enums cannot hold a status that a later library adds.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use super::loader;
use crate::error::{Error, Result};

/// One of NVIDIA's libraries: how it is loaded, and what its status codes mean.
pub struct Library {
    /// The name in messages.
    pub name: &'static str,
    /// Opens the library, or says what is missing and what to do about it.
    open: fn() -> Result<libloading::Library, String>,
    opened: OnceLock<Result<libloading::Library, String>>,
    /// Returns the library's own text for a status, or null.
    describe: fn(&libloading::Library, u32) -> Option<*const c_char>,
    /// The status for a lack of memory.
    out_of_memory: u32,
    /// The statuses for an installation that is incomplete, or does not suit the GPU.
    bad_installation: &'static [u32],
    /// The other statuses that a call would get again after a restart, because the library does
    /// not accept its arguments.
    refusals: &'static [Range<u32>],
}

pub fn driver() -> &'static Library {
    static DRIVER: Library = Library {
        name: "the NVIDIA driver",
        open: loader::open_driver,
        opened: OnceLock::new(),
        describe: |library, status| {
            type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
            let mut text = ptr::null();
            // SAFETY: this is the function's signature, and it takes any status.
            unsafe { library.get::<Describe>(b"cuGetErrorString").ok()?(status, &mut text) };
            Some(text)
        },
        out_of_memory: 2,
        // The driver cannot load the kernels, as machine code or as PTX.
        bad_installation: &[200, 209, 218, 221, 222, 223],
        refusals: &[],
    };
    &DRIVER
}

pub fn nvrtc() -> &'static Library {
    static NVRTC: Library = Library {
        name: "NVRTC",
        open: loader::open_nvrtc,
        opened: OnceLock::new(),
        describe: |library, status| describe_with(library, "nvrtcGetErrorString", status),
        out_of_memory: 1,
        bad_installation: &[],
        refusals: &[],
    };
    &NVRTC
}

pub fn cublas() -> &'static Library {
    static CUBLAS: Library = Library {
        name: "cuBLAS",
        open: loader::open_cublas,
        opened: OnceLock::new(),
        describe: |library, status| describe_with(library, "cublasGetStatusString", status),
        out_of_memory: 3,
        bad_installation: &[8],
        // An invalid value, and an unsupported case.
        refusals: &[7..8, 15..16],
    };
    &CUBLAS
}

pub fn cudnn() -> &'static Library {
    static CUDNN: Library = Library {
        name: "cuDNN",
        open: loader::open_cudnn,
        opened: OnceLock::new(),
        describe: |library, status| describe_with(library, "cudnnGetErrorString", status),
        out_of_memory: 4004,
        // A part of cuDNN, the driver or the GPU is missing or of another version.
        bad_installation: &[1002, 1008, 3005, 3006, 3007, 3008, 3009],
        // Bad parameters, and unsupported cases.
        refusals: &[2000..3000, 3000..4000],
    };
    &CUDNN
}

fn describe_with(
    library: &libloading::Library,
    function: &str,
    status: u32,
) -> Option<*const c_char> {
    type Describe = unsafe extern "C" fn(u32) -> *const c_char;
    // SAFETY: this is the signature of the functions named above, and they take any status.
    Some(unsafe { library.get::<Describe>(function.as_bytes()).ok()?(status) })
}

impl Library {
    /// Loads the library, unless it is loaded already. It is never unloaded.
    pub fn require(&self) -> Result<()> {
        self.loaded().map(drop).map_err(|problem| Error::NoCuda { problem: problem.clone() })
    }

    fn loaded(&self) -> Result<&libloading::Library, &String> {
        self.opened.get_or_init(self.open).as_ref()
    }

    pub fn find(&self, function: &str) -> Option<FunctionAddress> {
        // SAFETY: the function is only looked up here. `Signature` gives it its real type.
        Some(*unsafe { self.loaded().ok()?.get(function.as_bytes()) }.ok()?)
    }

    /// Turns the status that `function` returned into a result.
    pub fn check(&'static self, function: &'static str, status: u32) -> Result<(), CallError> {
        if status == 0 {
            return Ok(());
        }
        let text = self.loaded().ok().and_then(|library| (self.describe)(library, status));
        let text = match text.filter(|text| !text.is_null()) {
            // SAFETY: the libraries describe a status with a static C string.
            Some(text) => unsafe { CStr::from_ptr(text) }.to_string_lossy(),
            None => "error".into(),
        };
        let text = format!("{text} ({status})");
        Err(CallError { library: self, function, status: Some(status), text })
    }
}

/// A function of a library, whose signature is not yet known.
pub type FunctionAddress = unsafe extern "C" fn();

/// The type of one of cudarc's declarations.
pub trait Signature {
    /// The same function in a library, with its status as a plain number.
    type Foreign;

    /// # Safety
    /// `address` is the function that this signature declares.
    unsafe fn at(self, address: FunctionAddress) -> Self::Foreign;
}

/// Implements [`Signature`] for this number of arguments, and for every smaller number.
macro_rules! signatures {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest,)*)? Status> Signature for unsafe fn($($first, $($rest),*)?) -> Status {
            type Foreign = unsafe extern "C" fn($($first, $($rest),*)?) -> u32;

            unsafe fn at(self, address: FunctionAddress) -> Self::Foreign {
                const { assert!(size_of::<Status>() == size_of::<u32>()) };
                // SAFETY: the caller promises the arguments, and a status is a C enum.
                unsafe { mem::transmute::<FunctionAddress, Self::Foreign>(address) }
            }
        }
        $(signatures!($($rest)*);)?
    };
}

signatures!(A B C D E F G H I J K L M N);

/// A failed call into one of NVIDIA's libraries.
pub struct CallError {
    library: &'static Library,
    function: &'static str,
    /// `None` if the library has no such function.
    pub status: Option<u32>,
    /// The library's words for the status, and its number.
    pub text: String,
}

impl CallError {
    pub fn missing(library: &'static Library, function: &'static str) -> Self {
        Self { library, function, status: None, text: "it is too old".to_owned() }
    }

    /// Converts the failure of a call that never fails in a working installation.
    pub fn into_setup_error(self) -> Error {
        let Self { library, function, text, .. } = self;
        library.require().err().unwrap_or_else(|| {
            let name = library.name;
            let problem = format!(
                "{name} cannot do {function}: {text}; see that nvidia-smi works here, \
                 and that {name} is complete and supports the GPU"
            );
            Error::NoCuda { problem }
        })
    }

    /// Whether the library is installed correctly, but does not accept the call's arguments.
    pub fn is_refusal(&self) -> bool {
        let Library { refusals, bad_installation, .. } = self.library;
        self.status.is_some_and(|status| {
            refusals.iter().any(|range| range.contains(&status))
                && !bad_installation.contains(&status)
        })
    }

    /// Converts the failure of a call that was made for the GPU `gpu`.
    pub fn into_gpu_error(self, gpu: u32) -> Error {
        match self.status {
            Some(status) if status == self.library.out_of_memory => {
                Error::GpuMemory { gpu, need: self.function.to_owned() }
            }
            Some(status)
                if !self.is_refusal() && !self.library.bad_installation.contains(&status) =>
            {
                Error::Gpu { gpu, cause: format!("{}: {}", self.function, self.text) }
            }
            _ => self.into_setup_error(),
        }
    }
}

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
            (driver(), CUDA_ERROR_NO_BINARY_FOR_GPU as u32, Usage),
            (driver(), CUDA_ERROR_UNSUPPORTED_PTX_VERSION as u32, Usage),
            (driver(), CUDA_ERROR_OUT_OF_MEMORY as u32, Usage),
            (driver(), CUDA_ERROR_LAUNCH_FAILED as u32, Transient),
            (cublas(), CUBLAS_STATUS_ARCH_MISMATCH as u32, Usage),
            (cublas(), CUBLAS_STATUS_NOT_SUPPORTED as u32, Usage),
            (cublas(), CUBLAS_STATUS_EXECUTION_FAILED as u32, Transient),
            (cudnn(), CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED as u32, Usage),
            (cudnn(), CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH as u32, Usage),
            (cudnn(), CUDNN_STATUS_BAD_PARAM as u32, Usage),
            (cudnn(), CUDNN_STATUS_EXECUTION_FAILED as u32, Transient),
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
