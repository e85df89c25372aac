//! `outrigger._native`: the client and the pserver, as the Python package needs them.
//!
//! Nothing here is public API; `outrigger/_native.pyi` gives its types. The package converts
//! and flattens every array before it passes it. A call that waits, or touches a whole array,
//! releases the GIL.

mod arrays;
mod client;
mod config;
mod error;
mod folder;
mod fork;
mod initial;
mod job;
mod logging;
mod lookup;
mod pserver;
mod pulls;
mod resources;
mod rows;
mod step;
mod table;
mod tensors;
mod terms;
mod vectors;

#[pyo3::pymodule]
mod _native {
    use outrigger_cluster::config::{self, Connection};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::config::{
        default_replay_memory, launched_rank, option_variable, parse_bytes, parse_checkpoint_url,
        parse_seconds,
    };
    #[pymodule_export]
    use crate::folder::RankFolder;
    #[pymodule_export]
    use crate::initial::{initial_seed, initial_values};
    #[pymodule_export]
    use crate::logging::{info, start_logging};
    #[pymodule_export]
    use crate::lookup::{Pooling, gradients_side_by_side, pool_side_by_side};
    #[pymodule_export]
    use crate::pulls::PendingPull;
    #[pymodule_export]
    use crate::step::Write;
    #[pymodule_export]
    use crate::tensors::{Gradient, Keys};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_RANKS: usize = config::MAX_COUNT;
    #[pymodule_export]
    const DEFAULT_PORT: u16 = config::PSERVER_PORT;
    #[pymodule_export]
    const DEFAULT_RECONNECT_SECONDS: u64 = Connection::DEFAULT_RECONNECT_SECONDS;
    #[pymodule_export]
    const DEFAULT_SPIN_US: u16 = Connection::DEFAULT_SPIN_US;

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::config::spell_as_keywords();
        Ok(crate::fork::watch_forks()?)
    }
}
