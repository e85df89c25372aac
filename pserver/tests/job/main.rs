//! Jobs on real sockets and folders, through the public API. Each pserver is a thread.

mod cluster;
mod column_maps;
mod copies;
mod hyperparameters;
mod interrupting;
mod io_threads;
mod joining;
mod lookahead;
mod reading;
mod recovery;
mod resizing;
mod retention;
mod row_wise;
mod saving;
mod streaming;
mod tables;
mod warm_start;
mod watching;
mod writes;
