//! Owners of CUDA's objects, over cudarc's run-time loading. All of the back end's `unsafe` is here.
//!
//! Every call goes through [`call!`], which turns a missing function into an error, and runs in
//! [`Context::run`], so that any thread may use or drop an owner. Memory is never freed, and host
//! memory never handed back, while queued work may touch it.

#![allow(unsafe_code)]

/// Calls a function of one of the libraries, and gives a `Result<(), CallError>`.
macro_rules! call {
    ($library:ident :: $function:ident ($($argument:expr),* $(,)?)) => {{
        use $crate::cuda::api::library::{self, CallError};
        static IS_AVAILABLE: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        let function = stringify!($function);
        if *IS_AVAILABLE.get_or_init(|| library::$library::has_function(function)) {
            let status = cudarc::$library::sys::$function($($argument),*);
            match status as u32 {
                0 => Ok(()),
                _ => Err(library::$library::call_error(function, status)),
            }
        } else {
            Err(CallError::missing(&library::$library::LIBRARY, function))
        }
    }};
}

mod async_copy;
mod blas;
mod compiler;
mod context;
mod dnn;
mod kernels;
mod library;
mod memory;
mod pinned;
mod stream;
mod versions;

pub(super) use self::async_copy::AsyncCopy;
pub(super) use self::blas::{Blas, Matrix};
#[cfg(test)]
pub(super) use self::compiler::{CompileTarget, architectures, compile};
pub(super) use self::context::Context;
pub(super) use self::dnn::{ConvAlgorithm, Convolution, Dnn};
#[cfg(test)]
pub(super) use self::kernels::source;
pub(super) use self::kernels::{Entry, Kernels, Label, Module, SoftmaxPartial};
pub(super) use self::memory::{Buffer, OutputSpan, Span};
pub(super) use self::stream::Stream;
pub(super) use self::versions::require_nvrtc_and_cublas;

/// Counts what this thread has allocated or pinned, so that a test can see a steady job do neither.
pub(super) mod allocations {
    thread_local!(pub static COUNT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

    pub(super) fn count() {
        COUNT.set(COUNT.get() + 1);
    }
}
