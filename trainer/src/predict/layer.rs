//! Finds the layer whose vectors are written instead of scores, and the inputs that it needs.

use std::path::Path;

use crate::data::Group;
use crate::error::{Location, Result, listed, quoted};
use crate::model::{Form, Graph, Op};
use crate::option_names::LAYER;

/// A layer of the model file that gives one vector for each record.
pub(super) struct VectorLayer {
    pub name: String,
    pub node: usize,
    pub width: usize,
}

impl VectorLayer {
    /// `model` is the graph's file, for errors.
    pub fn find(graph: &Graph, name: &str, model: &Path) -> Result<Self> {
        let problem =
            match graph.layer(name).map(|layer| (layer.node, graph.nodes[layer.node].form)) {
                Some((node, Form::Vector(width @ 1..))) => {
                    return Ok(Self { name: name.to_owned(), node, width });
                }
                Some((_, form)) => format!("is {form}, and gives no vector for each record"),
                None => "is not a layer of the model".to_owned(),
            };
        let layers = graph.layers.iter();
        let vectors =
            layers.filter(|layer| matches!(graph.nodes[layer.node].form, Form::Vector(1..)));
        Err(Location::file(model).refuse(format!(
            "{LAYER} {} {problem}; use one of {}",
            quoted(name),
            listed(vectors.map(|layer| quoted(&layer.name)))
        )))
    }
}

/// The numbers and the fields of a record on which a node's output depends.
pub(super) fn inputs_of(graph: &Graph, node: usize) -> Group {
    let mut inputs = Group::default();
    let mut is_needed = vec![false; node + 1];
    is_needed[node] = true;
    for index in (0..=node).rev() {
        if !is_needed[index] {
            continue;
        }
        let op = &graph.nodes[index].op;
        match op {
            Op::Numbers(numbers) => inputs.numbers.extend(numbers),
            Op::Image(image) => inputs.numbers.extend(0..image.len()),
            Op::Embedding(embedding) => inputs.fields.extend(graph.fields(embedding.fields)),
            _ => op.inputs().into_iter().for_each(|input| is_needed[input] = true),
        }
    }
    inputs
}
