//! A model apart from any device: the file that describes it, and the graph that it makes for some data.

mod file;
mod graph;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use self::file::ModelFile;
pub(crate) use self::graph::{Dense, Embedding, Graph, Loss, Op, Parameter};
pub(crate) use self::spec::{Activation, ModelSpec, Pooling};
