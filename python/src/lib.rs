//! `outrigger._native`: the client and the pserver, as the Python package needs them.
//!
//! Nothing here is public API; `outrigger/_native.pyi` gives its types. Arrays cross flat, and the
//! package has converted them. Whatever waits, or touches a whole array, releases the GIL.

mod arrays;
mod client;
mod error;
mod fork;
mod job;
mod logging;
mod network;
mod pserver;
mod rows;
mod table;
mod tensors;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::logging::{info, start_logging, warn};
    #[pymodule_export]
    use crate::network::Network;
    #[pymodule_export]
    use crate::pserver::Pserver;
    #[pymodule_export]
    use crate::tensors::{Gradient, Keys};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
