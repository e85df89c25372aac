//! Fits a model file to the data: resolves names, works out every width, and lists the parameters.
//!
//! A back end can run a [`Graph`] without checking anything.

use outrigger_pserver::{Init, Shape, Table};

use super::file::ModelFile;
use super::spec::{Activation, InitSpec, LayerSpec, LossSpec, Name, OptimizerSpec, Pooling, Width};
use crate::data::Layout;
use crate::error::{Result, listed, quoted};

const NUMBERS: &str = "numbers";
const CATEGORIES: &str = "categories";
const MAX_NAME_BYTES: usize = 64;

pub(crate) struct Graph {
    /// Each node's inputs come before it, and the last one gives the logits.
    pub nodes: Vec<Node>,
    pub parameters: Vec<Parameter>,
    pub loss: Loss,
}

/// Gives a matrix with a row for each sample. Its width is 0 if the data has nothing to put in it.
pub(crate) struct Node {
    pub op: Op,
    pub width: usize,
}

/// Inputs are indices of nodes; weights, biases and tables are indices of parameters.
pub(crate) enum Op {
    Numbers,
    Dense(Dense),
    Embedding(Embedding),
    Concat(Vec<usize>),
    Sum(Vec<usize>),
}

#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub input: usize,
    /// `None` if the input has no width.
    pub weight: Option<usize>,
    pub bias: usize,
    pub activation: Activation,
}

#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    /// `None` if the data has no fields.
    pub table: Option<usize>,
    pub row_width: usize,
    pub fields: usize,
    pub pooling: Pooling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// One logit, for the second of two classes.
    Logistic,
    Softmax,
}

pub(crate) struct Parameter {
    pub table: Table,
    /// The shape of a dense table, or of one row of a sparse one.
    pub shape: Vec<usize>,
}

impl Parameter {
    pub fn is_sparse(&self) -> bool {
        matches!(self.table.shape, Shape::Sparse { .. })
    }

    /// The values in `shape`.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

impl Graph {
    pub fn new(file: &ModelFile, layout: Layout, classes: usize) -> Result<Self> {
        let mut builder = Builder {
            file,
            layout: layout.clone(),
            classes,
            nodes: vec![Node { op: Op::Numbers, width: layout.numbers }],
            names: vec![NUMBERS],
            is_used: vec![true],
            parameters: Vec::new(),
        };
        file.spec.layers.iter().try_for_each(|layer| builder.add(layer))?;
        builder.finish()
    }

    pub fn logits(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.width)
    }
}

struct Builder<'a> {
    file: &'a ModelFile,
    layout: Layout,
    classes: usize,
    nodes: Vec<Node>,
    names: Vec<&'a str>,
    is_used: Vec<bool>,
    parameters: Vec<Parameter>,
}

impl<'a> Builder<'a> {
    fn add(&mut self, layer: &'a LayerSpec) -> Result<()> {
        self.check_name(layer.name())?;
        let node = match layer {
            LayerSpec::Dense { name, input, width, activation, init, optimizer } => {
                let (input, width) = (self.input(input)?, self.width(*width));
                let input_width = self.nodes[input].width;
                let bound = 1.0 / (input_width.max(1) as f32).sqrt();
                let init = init.unwrap_or(InitSpec::Uniform(bound)).into();
                let mut declare = |part, shape: Vec<usize>| {
                    let len = shape.iter().product::<usize>() as u64;
                    self.declare(
                        format!("{name}.{part}"),
                        Shape::Dense { len },
                        shape,
                        init,
                        *optimizer,
                    )
                };
                let weight = (input_width > 0).then(|| declare("weight", vec![width, input_width]));
                let bias = declare("bias", vec![width]);
                Node {
                    op: Op::Dense(Dense { input, weight, bias, activation: *activation }),
                    width,
                }
            }
            LayerSpec::Embedding { name, input, width, pooling, init, optimizer } => {
                if input.get_ref() != CATEGORIES {
                    return Err(self
                        .file
                        .refuse(input, format!("an embedding's input is \"{CATEGORIES}\"")));
                }
                let (row_width, fields) = (self.width(*width), self.layout.fields);
                let init = init.unwrap_or(InitSpec::Normal(0.01)).into();
                let shape = Shape::Sparse { width: row_width as u32, rows: None };
                let table = (fields > 0).then(|| {
                    self.declare(name.to_string(), shape, vec![row_width], init, *optimizer)
                });
                let width = match pooling {
                    Pooling::Concat => row_width * fields,
                    Pooling::Sum => row_width,
                };
                Node {
                    op: Op::Embedding(Embedding { table, row_width, fields, pooling: *pooling }),
                    width,
                }
            }
            LayerSpec::Concat { name, inputs } => {
                let inputs = self.inputs(name, inputs)?;
                let width = inputs
                    .iter()
                    .map(|&input| self.nodes[input].width)
                    .fold(0, usize::saturating_add);
                Node { op: Op::Concat(inputs), width }
            }
            LayerSpec::Sum { name, inputs } => {
                let inputs = self.inputs(name, inputs)?;
                let width = self.common_width(name, &inputs)?;
                Node { op: Op::Sum(inputs), width }
            }
        };
        if u32::try_from(node.width).is_err() {
            let problem = format!(
                "layer \"{}\" would be {} wide; make its inputs narrower",
                layer.name(),
                node.width
            );
            return Err(self.file.refuse(layer.name(), problem));
        }
        self.nodes.push(node);
        self.names.push(layer.name().get_ref());
        self.is_used.push(false);
        Ok(())
    }

    fn finish(mut self) -> Result<Graph> {
        let LossSpec::CrossEntropy { input } = &self.file.spec.loss;
        let logits = self.input(input)?;
        if let Some((layer, _)) =
            self.file.spec.layers.iter().zip(&self.is_used[1..]).find(|(_, used)| !**used)
        {
            let problem =
                format!("nothing uses layer \"{}\"; make it an input, or remove it", layer.name());
            return Err(self.file.refuse(layer.name(), problem));
        }
        if self.parameters.is_empty() {
            return Err(self
                .file
                .refuse(input, "the model has no parameters; add a dense layer".to_owned()));
        }
        let loss = match self.nodes[logits].width {
            1 if self.classes == 2 => Loss::Logistic,
            width if width == self.classes => Loss::Softmax,
            width => {
                let problem = format!(
                    "layer \"{input}\" is {width} wide, but the data has {} classes; give it width = \"logits\"",
                    self.classes
                );
                return Err(self.file.refuse(input, problem));
            }
        };
        Ok(Graph { nodes: self.nodes, parameters: self.parameters, loss })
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
        } else if text == CATEGORIES || self.names.contains(&text) {
            format!("the name \"{text}\" is taken; choose another")
        } else {
            return Ok(());
        };
        Err(self.file.refuse(name, problem))
    }

    fn input(&mut self, name: &Name) -> Result<usize> {
        if let Some(node) = self.names.iter().position(|known| known == name.get_ref()) {
            self.is_used[node] = true;
            return Ok(node);
        }
        let problem = match name.get_ref().as_str() {
            CATEGORIES => {
                format!("only an embedding can read \"{CATEGORIES}\"; put one in between")
            }
            name => format!(
                "no earlier layer is named {}; use one of {}",
                quoted(name),
                listed(self.names.iter().map(quoted))
            ),
        };
        Err(self.file.refuse(name, problem))
    }

    fn inputs(&mut self, layer: &Name, names: &[Name]) -> Result<Vec<usize>> {
        if names.is_empty() {
            return Err(self
                .file
                .refuse(layer, format!("layer \"{layer}\" has no inputs; name at least one")));
        }
        names.iter().map(|name| self.input(name)).collect()
    }

    fn common_width(&self, layer: &Name, inputs: &[usize]) -> Result<usize> {
        let width = self.nodes[inputs[0]].width;
        match inputs.iter().find(|&&input| self.nodes[input].width != width) {
            None => Ok(width),
            Some(&other) => {
                let problem = format!(
                    "layer \"{layer}\" adds \"{}\", {width} wide, to \"{}\", {} wide; make them equal",
                    self.names[inputs[0]], self.names[other], self.nodes[other].width
                );
                Err(self.file.refuse(layer, problem))
            }
        }
    }

    fn width(&self, width: Width) -> usize {
        match width {
            Width::Exactly(width) => width,
            Width::Logits if self.classes == 2 => 1,
            Width::Logits => self.classes,
        }
    }

    fn declare(
        &mut self,
        name: String,
        table_shape: Shape,
        shape: Vec<usize>,
        init: Init,
        optimizer: Option<OptimizerSpec>,
    ) -> usize {
        let optimizer = optimizer.unwrap_or(self.file.spec.optimizer).into();
        self.parameters
            .push(Parameter { table: Table::new(name, table_shape, init, optimizer), shape });
        self.parameters.len() - 1
    }
}
