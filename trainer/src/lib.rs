//! Data readers, layers and the training loop.
