//! Checksummed messages over TCP or RDMA.
