//! Compiles the kernels with NVRTC, which needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::nvrtc::sys::nvrtcProgram;

use super::library::CallError;
use crate::error::{Error, Result};

/// What to compile to, for an architecture such as 90.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CompileTarget {
    /// Machine code, which loads even if the driver is older than NVRTC, within one major version.
    MachineCode(i32),
    /// PTX, for a GPU that is newer than NVRTC. The driver compiles it to machine code.
    Ptx(i32),
}

/// Returns the compiled kernels for a GPU of this architecture. Each architecture is compiled once
/// per process.
pub(super) fn image_for(architecture: i32, source: fn() -> String) -> Result<Arc<[u8]>> {
    static IMAGES: Mutex<BTreeMap<i32, Arc<[u8]>>> = Mutex::new(BTreeMap::new());
    let mut images = IMAGES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(image) = images.get(&architecture) {
        return Ok(image.clone());
    }
    let target = match architectures()?.into_iter().filter(|&known| known <= architecture).max() {
        Some(known) if known == architecture => CompileTarget::MachineCode(known),
        Some(older) => CompileTarget::Ptx(older),
        None => {
            let (major, minor) = (architecture / 10, architecture % 10);
            let problem = format!(
                "this NVRTC no longer compiles for compute capability {major}.{minor}; use an older one"
            );
            return Err(Error::NoCuda { problem });
        }
    };
    let image = compile(&source(), target)?.0.into();
    Ok(images.entry(architecture).or_insert(image).clone())
}

/// Returns the architectures that NVRTC can compile for.
pub fn architectures() -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(nvrtc::nvrtcGetNumSupportedArchs(&mut count)) }
        .map_err(CallError::into_setup_error)?;
    let mut supported = vec![0; count.max(0) as usize];
    // SAFETY: `supported` has room for the count that NVRTC gave.
    unsafe { call!(nvrtc::nvrtcGetSupportedArchs(supported.as_mut_ptr())) }
        .map_err(CallError::into_setup_error)?;
    Ok(supported)
}

/// Compiles `source`, and returns the image and the compiler's warnings.
pub fn compile(source: &str, target: CompileTarget) -> Result<(Vec<u8>, String)> {
    let program = Program::new(source).map_err(CallError::into_setup_error)?;
    let outcome = program.compile(target);
    let log = program.log().map_err(CallError::into_setup_error)?;
    if outcome.is_err() && !log.is_empty() {
        let problem = format!("NVRTC cannot compile the kernels: {log}; check its installation");
        return Err(Error::NoCuda { problem });
    }
    Ok((outcome.and_then(|()| program.image(target)).map_err(CallError::into_setup_error)?, log))
}

/// Owns an NVRTC program: one source text and the results of compiling it.
struct Program(nvrtcProgram);

/// Fetches one of a program's results, with the functions that give its size and its bytes.
macro_rules! fetch {
    ($program:expr, $size:ident, $bytes:ident) => {{
        let mut size = 0;
        // SAFETY: the program is alive, and the vector has the size that NVRTC asked for.
        unsafe {
            call!(nvrtc::$size($program.0, &mut size))?;
            let mut bytes = vec![0u8; size];
            call!(nvrtc::$bytes($program.0, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }};
}

impl Program {
    fn new(source: &str) -> Result<Self, CallError> {
        let (source, name) = (CString::new(source).expect("no zero in the source"), c"kernels.cu");
        let (mut raw, null) = (ptr::null_mut(), ptr::null());
        // SAFETY: the source and the name are C strings, which NVRTC copies, and there are no
        // headers.
        unsafe {
            call!(nvrtc::nvrtcCreateProgram(
                &mut raw,
                source.as_ptr(),
                name.as_ptr(),
                0,
                null,
                null
            ))
        }?;
        Ok(Self(raw))
    }

    fn compile(&self, target: CompileTarget) -> Result<(), CallError> {
        let architecture = match target {
            CompileTarget::MachineCode(number) => format!("--gpu-architecture=sm_{number}\0"),
            CompileTarget::Ptx(number) => format!("--gpu-architecture=compute_{number}\0"),
        };
        let options = [architecture.as_ptr().cast(), c"--std=c++17".as_ptr()];
        // SAFETY: the options are C strings, and the count is their number.
        unsafe { call!(nvrtc::nvrtcCompileProgram(self.0, options.len() as i32, options.as_ptr())) }
    }

    fn log(&self) -> Result<String, CallError> {
        let log = fetch!(self, nvrtcGetProgramLogSize, nvrtcGetProgramLog)?;
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Ok(log.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// Returns the compiled code. PTX includes its terminating zero.
    fn image(&self, target: CompileTarget) -> Result<Vec<u8>, CallError> {
        match target {
            CompileTarget::MachineCode(_) => fetch!(self, nvrtcGetCUBINSize, nvrtcGetCUBIN),
            CompileTarget::Ptx(_) => fetch!(self, nvrtcGetPTXSize, nvrtcGetPTX),
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program came from `nvrtcCreateProgram`, and is destroyed only here.
        let _ = unsafe { call!(nvrtc::nvrtcDestroyProgram(&mut self.0)) };
    }
}
