//! A parameter server and its client.
