//! Opens the files of NVIDIA's libraries that suit the driver, and reads their versions.
//!
//! Files are opened by names with a major version, so a library of another version is never taken
//! by accident. A library that is too new for the driver would load, and fail only when it is used.

use std::ffi::c_int;

use cudarc::{cublas, cudnn};
use libloading::Library;

use super::library::{self, CallError};
use crate::error::Result;
use crate::option_names::USE_GPU;

/// The supported major versions of CUDA, in the order of preference.
const CUDA_MAJORS: [i32; 2] = [13, 12];

/// The parts of cuDNN that convolutions use. cuDNN opens them when it first needs them, and then
/// aborts the process or picks other kernels if one is missing.
const CUDNN_PARTS: [&str; 6] =
    ["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"];

/// An error is the problem of [`Error::NoCuda`](crate::Error::NoCuda).
type Opened = Result<Library, String>;

fn open(file: &str) -> Result<Library, libloading::Error> {
    // SAFETY: loading runs the initializers of NVIDIA's library, as linking it would.
    unsafe { Library::new(file) }
}

pub fn open_driver() -> Opened {
    open("libcuda.so.1").map_err(|cause| {
        format!(
            "the NVIDIA driver cannot be loaded: {cause}; \
             see that nvidia-smi works here and shows CUDA 12 or later, or give {USE_GPU}=0"
        )
    })
}

pub fn open_nvrtc() -> Opened {
    open_newest("NVRTC", "nvrtc", "nvidia-cuda-nvrtc")
}

pub fn open_cublas() -> Opened {
    open_newest("cuBLAS", "cublas", "nvidia-cublas")
}

/// Opens the library for the newest major version of CUDA that the driver runs.
fn open_newest(name: &str, stem: &str, wheel: &str) -> Opened {
    let majors = usable_majors()?;
    let open_major = |major| open(&format!("lib{stem}.so.{major}"));
    open_major(majors[0]).or_else(|cause| {
        majors[1..].iter().find_map(|&older| open_major(older).ok()).ok_or_else(|| {
            let suffix = if majors[0] == 12 { "-cu12" } else { "" };
            cannot_load(name, cause, majors[0], &format!("{wheel}{suffix}"))
        })
    })
}

pub fn open_cudnn() -> Opened {
    let majors = usable_majors()?;
    let wheel = format!("nvidia-cudnn-cu{}", majors[0]);
    let open_file =
        |file: &str| open(file).map_err(|cause| cannot_load("cuDNN 9", cause, majors[0], &wheel));
    let library = open_file("libcudnn.so.9")?;
    for part in CUDNN_PARTS {
        std::mem::forget(open_file(&format!("libcudnn_{part}.so.9"))?);
    }
    // SAFETY: this is the function's signature, and the part of cuDNN that has it is loaded.
    let cuda = unsafe {
        let function = library.get::<unsafe extern "C" fn() -> usize>(b"cudnnGetCudartVersion");
        (function.map_err(|cause| cannot_load("cuDNN 9", cause, majors[0], &wheel))?() / 1000)
            as i32
    };
    if !majors.contains(&cuda) {
        let cause = format!("libcudnn.so.9 is for CUDA {cuda}");
        return Err(cannot_load("cuDNN 9", cause, majors[0], &wheel));
    }
    // cuDNN opens these libraries for its own version of CUDA, and may abort without them.
    for stem in ["cublasLt", "nvrtc"] {
        std::mem::forget(open(&format!("lib{stem}.so.{cuda}")).map_err(|cause| {
            format!(
                "cuDNN is for CUDA {cuda}, and needs cuBLAS and NVRTC of that version: {cause}; \
                 install all three for one version of CUDA"
            )
        })?);
    }
    Ok(library)
}

fn cannot_load(name: &str, cause: impl std::fmt::Display, cuda: i32, wheel: &str) -> String {
    format!(
        "{name} cannot be loaded: {cause}; install it for CUDA {cuda}, as with \
         `pip install {wheel}`, and put its folder in LD_LIBRARY_PATH"
    )
}

/// Returns the supported major versions of CUDA that the driver runs, of which there is at least
/// one. Without a driver, which NVRTC does not need, it returns them all.
fn usable_majors() -> Result<Vec<i32>, String> {
    let newest = driver_version().map_or(i32::MAX, |[major, _]| major);
    let majors = Vec::from_iter(CUDA_MAJORS.into_iter().filter(|&major| major <= newest));
    if majors.is_empty() {
        return Err(format!(
            "the NVIDIA driver is for CUDA {newest}; update it to one for CUDA 12 or later"
        ));
    }
    Ok(majors)
}

/// Checks the two libraries that every model needs.
pub fn require_nvrtc_and_cublas() -> Result<()> {
    library::nvrtc().require()?;
    library::cublas().require()
}

/// Returns the name and the version of each library that a model uses.
pub fn versions(uses_cudnn: bool) -> Result<Vec<(&'static str, String)>> {
    let dotted = |parts: &[c_int]| Vec::from_iter(parts.iter().map(c_int::to_string)).join(".");
    let read = || {
        let mut versions = vec![
            ("driver's CUDA", dotted(&driver_version()?)),
            ("NVRTC", dotted(&nvrtc_version()?)),
            ("cuBLAS", dotted(&cublas_version()?)),
        ];
        if uses_cudnn {
            versions.push(("cuDNN", dotted(&cudnn_version()?)));
        }
        Ok(versions)
    };
    read().map_err(CallError::into_setup_error)
}

/// Returns the latest version of CUDA that the driver runs.
fn driver_version() -> Result<[c_int; 2], CallError> {
    let mut version = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(driver::cuDriverGetVersion(&mut version)) }?;
    Ok([version / 1000, version % 1000 / 10])
}

fn nvrtc_version() -> Result<[c_int; 2], CallError> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }?;
    Ok([major, minor])
}

fn cublas_version() -> Result<[c_int; 3], CallError> {
    use cublas::sys::libraryPropertyType_t::*;
    let mut parts = [0; 3];
    for (part, property) in parts.iter_mut().zip([MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]) {
        // SAFETY: the only pointer is to a local.
        unsafe { call!(cublas::cublasGetProperty(property, part)) }?;
    }
    Ok(parts)
}

fn cudnn_version() -> Result<[c_int; 3], CallError> {
    use cudnn::sys::libraryPropertyType_t::*;
    let mut parts = [0; 3];
    for (part, property) in parts.iter_mut().zip([MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]) {
        // SAFETY: the only pointer is to a local.
        unsafe { call!(cudnn::cudnnGetProperty(property, part)) }?;
    }
    Ok(parts)
}
