//! The device-independent model: the file that describes it, and the graph that is built from that
//! file for a data set.

mod build;
mod description;
mod file;
mod graph;
mod lookup;
mod overrides;
mod parameter;
mod spec;
#[cfg(test)]
mod tests;
mod wiring;

pub(crate) use self::description::Description;
pub(crate) use self::file::ModelFile;
pub(crate) use self::graph::{
    Conv, Dense, Dot, Dropout, Embedding, Form, Graph, Image, Interaction, Loss, Lrn, MaxPool,
    Node, Op, Pool, Windows,
};
pub(crate) use self::lookup::{BatchKeys, Fields, Lookup, runs};
pub use self::overrides::Override;
pub(crate) use self::parameter::{Parameter, ParameterRole};
pub(crate) use self::spec::{Activation, Pooling, Rescale};
pub(crate) use self::wiring::InputGrowth;
