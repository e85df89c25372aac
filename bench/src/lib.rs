//! Benchmarks of the transports.
