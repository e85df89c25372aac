//! Loads libibverbs and librdmacm at run time, so that the binary starts on hosts without them.
//!
//! rdma-sys supplies the types and the inline verbs, which call through the device's own table.
//! Calling one of its `extern` functions would bring the link-time dependency back.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;
use libloading::Library;
use rdma_sys::*;

use crate::rdma::RdmaError;

const VERBS: &str = "libibverbs.so.1";
const CM: &str = "librdmacm.so.1";

type RegisterWithOptions =
    unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;

macro_rules! functions {
    ($($library:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// Pointers to the functions of the loaded libraries.
        pub struct Functions {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
            /// Takes optional access flags, such as relaxed ordering. rdma-core has it from 28 on.
            pub ibv_reg_mr_iova2: Option<RegisterWithOptions>,
            _libraries: [Library; 2],
        }

        // Checks each signature against the system's headers, without linking to the symbol.
        $($(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = rdma_sys::$name;)*)*

        impl Functions {
            fn find($($library: Library,)* ibv_reg_mr_iova2: Option<RegisterWithOptions>) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the types are checked above, and `_libraries` keeps the code loaded.
                    $($($name: *unsafe { $library.get(stringify!($name).as_bytes()) }?,)*)*
                    ibv_reg_mr_iova2,
                    _libraries: [$($library),*],
                })
            }
        }
    };
}

functions! {
    verbs {
        fn ibv_fork_init() -> c_int;
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
    }
    cm {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_event_str(rdma_cm_event_type::Type) -> *const c_char;
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space::Type) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    }
}

static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();

/// Loads the libraries, once for the process.
pub fn load() -> Result<(), RdmaError> {
    let loaded = FUNCTIONS.get_or_init(|| {
        open().map_err(|cause| {
            format!(
                "cannot load the RDMA libraries: {cause}; install libibverbs1, librdmacm1 and \
                 ibverbs-providers (Debian, Ubuntu) or libibverbs and librdmacm (Fedora, RHEL)"
            )
        })
    });
    loaded.as_ref().map(drop).map_err(|text| RdmaError::Unavailable(text.clone()))
}

fn open() -> Result<Functions, libloading::Error> {
    /// The value of `IBV_FORK_UNNEEDED`. Headers before rdma-core 35 lack both this constant and
    /// `ibv_is_fork_initialized`, which returns it.
    const KERNEL_HANDLES_FORK: c_int = 2;

    // SAFETY: these are the system's RDMA libraries, whose initializers ask nothing of us.
    let (verbs, cm) = unsafe { (Library::new(VERBS)?, Library::new(CM)?) };
    // SAFETY: this is the function's signature, and it may be called at any time.
    let fork_status = unsafe {
        verbs.get::<unsafe extern "C" fn() -> c_int>(b"ibv_is_fork_initialized").map(|ask| ask())
    };
    let needs_fork_init = !matches!(fork_status, Ok(KERNEL_HANDLES_FORK));
    // SAFETY: this is the function's signature, and `Functions` keeps the code loaded.
    let register =
        unsafe { verbs.get::<RegisterWithOptions>(b"ibv_reg_mr_iova2") }.ok().map(|found| *found);
    let functions = Functions::find(verbs, cm, register)?;
    // SAFETY: the function takes no arguments, and fails cleanly if it is called too late.
    if needs_fork_init && unsafe { (functions.ibv_fork_init)() } != 0 {
        tracing::warn!("ibv_fork_init failed; this process must not fork while it uses RDMA");
    }
    Ok(functions)
}

pub fn functions() -> &'static Functions {
    FUNCTIONS.get().and_then(|loaded| loaded.as_ref().ok()).expect("`load` comes first")
}

/// A C function's return value, which can be checked for failure.
pub trait ReturnValue {
    type Value;

    fn check(self) -> io::Result<Self::Value>;
}

/// The libraries either return -1 and set `errno`, or return the error number, which siw negates.
impl ReturnValue for c_int {
    type Value = ();

    fn check(self) -> io::Result<()> {
        match self {
            0 => Ok(()),
            -1 => Err(io::Error::last_os_error()),
            errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
        }
    }
}

impl<T> ReturnValue for *mut T {
    type Value = NonNull<T>;

    fn check(self) -> io::Result<NonNull<T>> {
        NonNull::new(self).ok_or_else(io::Error::last_os_error)
    }
}

/// Calls a function that can fail, and names it if it does.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::rdma::verbs::library::{ReturnValue, functions, injected_error};
        // Clear `errno`: a provider may fail without setting it, and a stale value would mislead.
        *libc::__errno_location() = 0;
        let result = match injected_error(stringify!($name)) {
            None => (functions().$name)($($argument),*).check(),
            Some(error) => Err(error),
        };
        result.map_err(|cause| $crate::rdma::RdmaError::call(stringify!($name), &cause))
    }};
}

/// Calls a function that frees an object, logs a failure, and returns whether the object is gone.
macro_rules! release {
    ($name:ident($object:expr)) => {{
        use $crate::rdma::verbs::library::{
            ReturnValue, functions, injected_release_error, is_released,
        };
        let result = match injected_release_error(stringify!($name)) {
            None => (functions().$name)($object).check(),
            Some(error) => Err(error),
        };
        is_released(stringify!($name), result)
    }};
}

pub(super) use {call, release};

pub fn is_released(call: &str, result: io::Result<()>) -> bool {
    match result {
        Ok(()) => true,
        // The device was removed, and the kernel has freed all that it held.
        Err(error) if error.raw_os_error() == Some(libc::EIO) => true,
        Err(error) => {
            tracing::error!("{call} failed: {error}");
            false
        }
    }
}

#[cfg(not(test))]
pub fn injected_error(_call: &'static str) -> Option<io::Error> {
    None
}

#[cfg(not(test))]
pub fn injected_release_error(_call: &'static str) -> Option<io::Error> {
    None
}

#[cfg(test)]
pub use super::fault_injection::{injected_error, injected_release_error};
