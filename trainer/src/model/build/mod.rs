//! Fits a model file to the data: resolves names, works out every shape, and lists the parameters.
//! Whatever does not fit is refused with its line and its layer.

mod images;
mod inputs;
mod interactions;
mod loss;
mod sequences;
mod vectors;
mod weights;

use std::collections::HashMap;

use super::graph::{NamedLayer, Node};
use super::lookup::Lookup;
use super::spec::{LayerSpec, Name, Width};
use super::{Activation, Form, Graph, ModelFile, Op, Parameter};
use crate::data::Layout;
use crate::error::{Error, Result, quoted};

const MAX_NAME_BYTES: usize = 64;

/// Builds a [`Graph`] from a model file, one layer at a time.
struct GraphBuilder<'a> {
    file: &'a ModelFile,
    layout: &'a Layout,
    nodes: Vec<Node>,
    /// For each node that gives equally wide vectors side by side, their width.
    part_widths: Vec<Option<usize>>,
    layers: HashMap<&'a str, BuiltLayer>,
    parameters: Vec<Parameter>,
    /// For each parameter, its lookup if it is sparse.
    lookups: Vec<Option<Lookup>>,
    /// The parameters of each layer with weights, by the layer's name.
    layer_weights: HashMap<&'a str, weights::LayerWeights>,
    /// For each numeric column, whether some layer reads it.
    is_number_read: Vec<bool>,
    /// For each categorical field, whether some embedding reads it.
    is_field_read: Vec<bool>,
}

/// A layer of the file that has been built.
struct BuiltLayer {
    node: usize,
    /// The node that applies the layer's weights, if the layer has any.
    weights_node: Option<usize>,
    /// Whether a later layer or the loss reads this layer.
    is_used: bool,
}

impl Graph {
    pub fn new(file: &ModelFile, layout: &Layout) -> Result<Self> {
        let mut builder = GraphBuilder {
            file,
            layout,
            nodes: Vec::new(),
            part_widths: Vec::new(),
            layers: HashMap::new(),
            parameters: Vec::new(),
            lookups: Vec::new(),
            layer_weights: HashMap::new(),
            is_number_read: vec![false; layout.numbers],
            is_field_read: vec![false; layout.fields],
        };
        file.spec.layers.iter().try_for_each(|layer| builder.add_layer(layer))?;
        builder.finish()
    }
}

impl<'a> GraphBuilder<'a> {
    /// Adds the nodes and the parameters of one layer of the file.
    fn add_layer(&mut self, layer: &'a LayerSpec) -> Result<()> {
        let name = layer.name();
        self.check_name(name)?;
        let first_node = self.nodes.len();
        let node = match layer {
            LayerSpec::Dense(spec) => {
                let input = self.flat_input(&spec.input)?;
                self.dense(spec.weights(), "fc_layer", input, spec.width, spec.activation)?
            }
            LayerSpec::Embedding(spec) => self.embedding(spec)?,
            LayerSpec::SequenceConv(spec) => {
                let windows = self.windows(name, &spec.input, spec.size.0)?;
                self.dense(spec.weights(), "sequence_conv", windows, spec.width, spec.activation)?
            }
            LayerSpec::SequencePool { input, pooling, .. } => {
                self.sequence_pool(name, input, *pooling)?
            }
            LayerSpec::Conv(spec) => self.conv(spec)?,
            LayerSpec::MaxPool { input, size, stride, .. } => {
                self.max_pool(name, input, size.0, stride.unwrap_or(*size).0)?
            }
            LayerSpec::Lrn { input, size, alpha, beta, .. } => {
                let (alpha, beta) =
                    (alpha.map_or(1e-4, |alpha| alpha.0), beta.map_or(0.75, |beta| beta.0));
                self.lrn(name, input, size.map_or(5, |size| size.0), alpha, beta)?
            }
            LayerSpec::Relu(spec) => self.activation(&spec.input, Activation::Relu)?,
            LayerSpec::Tanh(spec) => self.activation(&spec.input, Activation::Tanh)?,
            LayerSpec::Sigmoid(spec) => self.activation(&spec.input, Activation::Sigmoid)?,
            LayerSpec::Dropout { input, rate, rescale, .. } => {
                self.dropout(input, rate.0, *rescale)?
            }
            LayerSpec::Concat { inputs, .. } => self.concat(name, inputs)?,
            LayerSpec::Sum { inputs, .. } => self.sum(name, inputs)?,
            LayerSpec::Dot(spec) => self.similarity(spec, false)?,
            LayerSpec::Cosine(spec) => self.similarity(spec, true)?,
            LayerSpec::Fm(spec) => self.factorization_machine(spec)?,
            LayerSpec::DotInteraction(spec) => self.dot_interaction(spec)?,
            LayerSpec::Cross(spec) => self.cross(spec)?,
        };
        let form = self.form(node);
        if u32::try_from(form.width()).is_err() {
            return Err(self.refuse(
                name,
                format!("would be {form}, over the limit of 2^32 values; make it smaller"),
            ));
        }
        let weights_node = (first_node..self.nodes.len())
            .find(|&node| self.nodes[node].op.parameters().next().is_some());
        self.layers.insert(name.get_ref(), BuiltLayer { node, weights_node, is_used: false });
        Ok(())
    }

    /// Adds the loss, checks that every layer is used, and returns the graph.
    fn finish(mut self) -> Result<Graph> {
        let (output, loss) = self.loss()?;
        let mut names = self.file.spec.layers.iter().map(LayerSpec::name);
        if let Some(name) = names.find(|name| !self.layers[name.get_ref().as_str()].is_used) {
            let problem = format!("nothing uses layer \"{name}\"; make it an input, or remove it");
            return Err(self.file.refuse(name, problem));
        }

        let layers = self.file.spec.layers.iter().map(|layer| {
            let name = layer.name().get_ref().as_str();
            let parameter =
                self.layer_weights.get(name).and_then(|weights| weights.bias.or(weights.weight));
            let BuiltLayer { node, weights_node, .. } = self.layers[name];
            NamedLayer { name: name.to_owned(), node, parameter, weights_node }
        });
        let layers = layers.collect();
        let mut lookups = Vec::new();
        // Equal lookups are merged, so that their keys are gathered and routed once.
        let mut index_of_lookup = |lookup: Lookup| {
            lookups.iter().position(|known| *known == lookup).unwrap_or_else(|| {
                lookups.push(lookup);
                lookups.len() - 1
            })
        };
        let lookup_of =
            self.lookups.into_iter().map(|lookup| lookup.map(&mut index_of_lookup)).collect();
        let [unread_numbers, unread_fields] = [self.is_number_read, self.is_field_read]
            .map(|is_read| is_read.iter().filter(|read| !**read).count());
        Ok(Graph {
            nodes: self.nodes,
            layers,
            output,
            loss,
            parameters: self.parameters,
            lookups,
            lookup_of,
            unread_numbers,
            unread_fields,
        })
    }

    fn check_name(&self, name: &Name) -> Result<()> {
        let text = name.get_ref().as_str();
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        let problem = if !is_plain || !(1..=MAX_NAME_BYTES).contains(&text.len()) {
            format!(
                "{} cannot name a layer; use up to {MAX_NAME_BYTES} letters, digits, _ and -",
                quoted(text)
            )
        } else if inputs::DATA_NAMES.contains(&text) || self.layers.contains_key(text) {
            format!("the name \"{text}\" is taken; choose another")
        } else {
            return Ok(());
        };
        Err(self.file.refuse(name, problem))
    }

    /// Appends a node, and returns its index.
    fn push(&mut self, op: Op, form: Form) -> usize {
        self.part_widths.push(self.part_width(&op));
        self.nodes.push(Node { op, form });
        self.nodes.len() - 1
    }

    fn form(&self, node: usize) -> Form {
        self.nodes[node].form
    }

    fn width(&self, width: Width) -> usize {
        match (width, self.layout.classes) {
            (Width::Exactly(width), _) => width,
            (Width::Logits, ..=2) => 1,
            (Width::Logits, classes) => classes,
        }
    }

    /// Makes an error at the layer's line. `problem` continues a sentence whose subject is the
    /// layer.
    fn refuse(&self, layer: &Name, problem: String) -> Error {
        self.file.refuse(layer, format!("layer \"{layer}\" {problem}"))
    }

    /// Makes the error for a layer whose `input`, the node `found`, has the wrong shape.
    fn refuse_form(
        &self,
        layer: &Name,
        needed: &str,
        input: &Name,
        found: usize,
        remedy: &str,
    ) -> Error {
        let (input, form) = (quoted(input.get_ref()), self.form(found));
        self.refuse(layer, format!("needs {needed}, but {input} is {form}; {remedy}"))
    }
}
