//! Owners of CUDA's objects, in libraries that are loaded at run time. All of the back end's
//! `unsafe` is here.
//!
//! Every call goes through [`call!`], which gives it a deadline and turns a missing function into an
//! error, and runs in [`Context::run`], so that any thread may use or drop an owner. Memory is never
//! freed, and host memory never handed back, while queued work may touch it.

#![allow(unsafe_code)]

/// Calls a function of one of the libraries, and gives a `Result<(), CallError>`.
macro_rules! call {
    ($library:ident :: $function:ident ($($argument:expr),* $(,)?)) => {{
        use $crate::cuda::api::library::{self, CallError, FunctionAddress, Signature};
        static ADDRESS: std::sync::OnceLock<Option<FunctionAddress>> = std::sync::OnceLock::new();
        let (library, name) = (library::$library(), stringify!($function));
        let signature: unsafe fn($(call!(@type_of $argument)),*) -> _ =
            cudarc::$library::sys::$function;
        match *ADDRESS.get_or_init(|| library.find(name)) {
            Some(address) => {
                let function = signature.at(address);
                let status = $crate::cuda::api::watchdog::watch(name, || function($($argument),*));
                library.check(name, status)
            }
            None => Err(CallError::missing(library, name)),
        }
    }};
    (@type_of $argument:expr) => { _ };
}

mod async_copy;
mod blas;
mod compiler;
mod context;
mod dnn;
mod kernels;
mod library;
mod loader;
mod memory;
mod pinned;
mod stream;
mod watchdog;

pub(super) use self::async_copy::AsyncCopy;
pub(super) use self::blas::{Blas, Matrix};
#[cfg(test)]
pub(super) use self::compiler::{CompileTarget, architectures, compile};
pub(super) use self::context::Context;
pub(super) use self::dnn::{ConvAlgorithm, Convolution, Dnn};
#[cfg(test)]
pub(super) use self::kernels::source;
pub(super) use self::kernels::{Entry, Kernels, Label, Module, SoftmaxPartial};
pub(super) use self::loader::{require_nvrtc_and_cublas, versions};
pub(super) use self::memory::{Buffer, OutputSpan, Span};
#[cfg(test)]
pub(super) use self::pinned::is_pinned;
pub(super) use self::stream::Stream;
pub use self::watchdog::watch_gpus;

/// Counts what this thread has allocated or pinned, so that a test can see a steady job do neither.
pub(super) mod allocations {
    thread_local!(pub static COUNT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

    pub(super) fn count() {
        COUNT.set(COUNT.get() + 1);
    }
}
