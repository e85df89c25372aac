//! Translates a model's operations into ONNX's, as they run in testing.

use std::collections::HashMap;

use outrigger_pserver::Shape;

use super::builder::{Attribute, Builder, Value};
use super::encoded::{Encoded, Gap, Piece};
use super::inputs::{Inputs, TableRows};
use super::messages::{GraphProto, ValueInfoProto};
use super::pooling::ListedRows;
use crate::backend::{MIN_NORM, Mode};
use crate::error::quoted;
use crate::model::{
    Activation, Dense, Embedding, Fields, Form, Graph, Interaction, Loss, Op, Pooling,
};

const ON_SEQUENCE: &str = "works on a sequence before it is pooled";

/// Builds the ONNX graph of one model.
struct Translator<'a> {
    graph: &'a Graph,
    inputs: &'a Inputs,
    /// For each parameter, the number of its stored rows if it is a hashed table.
    row_counts: &'a [Option<u64>],
    onnx: Builder,
    /// The output of each node so far, as a matrix with a row for each record. A node without width
    /// has an empty name, and is never read.
    outputs: Vec<Value>,
    /// The values of each dense parameter so far.
    weights: HashMap<usize, Value>,
    /// For each sparse table so far, the rows of all the fields of its lookup.
    found_rows: HashMap<usize, Value>,
    /// The same for a table that [needs lists](Self::needs_lists).
    listed_rows: HashMap<usize, ListedRows>,
}

/// Returns the encoded graph, or else the reason why ONNX cannot hold the model.
pub fn translate(
    graph: &Graph,
    inputs: &Inputs,
    row_counts: &[Option<u64>],
) -> Result<Encoded, String> {
    let mut translator = Translator {
        graph,
        inputs,
        row_counts,
        onnx: Builder::default(),
        outputs: Vec::new(),
        weights: HashMap::new(),
        found_rows: HashMap::new(),
        listed_rows: HashMap::new(),
    };
    for (index, node) in graph.nodes.iter().enumerate() {
        let output = translator.node(index, &node.op).map_err(|problem| {
            // A layer's nodes come one after another, and its output is the last of them.
            let layer = graph.layers.iter().find(|layer| layer.node >= index);
            let name = layer.map(|layer| format!(" {}", quoted(&layer.name)));
            format!("its layer{} {problem}", name.unwrap_or_default())
        })?;
        translator.outputs.push(output);
    }
    let output = vec![translator.score()];
    let interface = GraphProto { name: "model".into(), input: inputs.declarations(), output };
    Ok(translator.onnx.finish(&interface))
}

impl Translator<'_> {
    /// Adds the operators of one node. The error says what the node does that is not translated.
    fn node(&mut self, index: usize, op: &Op) -> Result<Value, &'static str> {
        let (width, onnx, outputs) =
            (self.graph.nodes[index].form.width(), &mut self.onnx, &self.outputs);
        Ok(match *op {
            Op::Image(_) | Op::Flatten(..) | Op::Conv(_) | Op::MaxPool(_) | Op::Lrn(_) => {
                return Err("works on images");
            }
            // The node that pools this sequence looks its rows up.
            Op::Embedding(Embedding { fields_per_sum: None, .. }) => Value::new(),
            Op::Windows(_) => return Err(ON_SEQUENCE),
            _ if matches!(self.graph.nodes[index].form, Form::Sequence { .. }) => {
                return Err(ON_SEQUENCE);
            }
            _ if width == 0 => Value::new(),
            Op::Pool(pool) => self.pooled(pool.fields, pool.pooling, width),
            Op::Numbers(ref numbers) => self.inputs.scaled_numbers(onnx, numbers),
            Op::Zeros => self.inputs.zeros(onnx, width),
            Op::Dense(dense) => self.dense(dense, width),
            Op::Embedding(embedding) => self.embedding(embedding, width),
            Op::Activation(input, activation) => activate(onnx, &outputs[input], activation),
            Op::Dropout(dropout) => {
                onnx.scale(&outputs[dropout.input], dropout.mask(Mode::Testing, index).keep_scale)
            }
            Op::Concat(ref inputs) => {
                onnx.concat(&Vec::from_iter(inputs.iter().map(|&input| &outputs[input])))
            }
            Op::Sum(ref terms) => {
                let scale = |&(input, factor): &(usize, f32)| onnx.scale(&outputs[input], factor);
                let terms: Vec<Value> = terms.iter().map(scale).collect();
                onnx.op("Sum", &terms.iter().map(Value::as_str).collect::<Vec<_>>())
            }
            Op::Product([left, right]) => onnx.op("Mul", &[&outputs[left], &outputs[right]]),
            Op::FactorizationMachine(vectors) => {
                factorization_machine(onnx, &outputs[vectors.input], vectors)
            }
            Op::DotInteraction(vectors) => dot_interaction(onnx, &outputs[vectors.input], vectors),
            Op::Normalize(input) => normalize(onnx, &outputs[input]),
            // Of all the pairs of an in-batch loss, a record's score is its own pair's.
            Op::Dot(dot) | Op::AllPairs(dot) => {
                let product = dot_product(onnx, &outputs[dot.inputs[0]], &outputs[dot.inputs[1]]);
                onnx.scale(&product, dot.scale)
            }
        })
    }

    fn dense(&mut self, Dense { input, weight, bias, activation }: Dense, width: usize) -> Value {
        let bias = self.weights(bias);
        let linear = match weight {
            Some(weight) => {
                let weight = self.weights(weight);
                let inputs = [self.outputs[input].as_str(), &weight, &bias];
                self.onnx.op_with("Gemm", &inputs, [("transB", Attribute::Int(1))])
            }
            None => {
                let zeros = self.inputs.zeros(&mut self.onnx, width);
                self.onnx.op("Add", &[&zeros, &bias])
            }
        };
        activate(&mut self.onnx, &linear, activation)
    }

    /// Returns a dense parameter, and adds it when it is first used.
    fn weights(&mut self, table: usize) -> Value {
        let parameter = &self.graph.parameters[table];
        let add = || {
            let dims: Vec<u64> = parameter.shape.iter().map(|&len| len as u64).collect();
            let data = Encoded::new([Piece::Gap(Gap::Values(table), 4 * parameter.len() as u64)]);
            self.onnx.initializer::<f32>(&parameter.table.name, &dims, data)
        };
        self.weights.entry(table).or_insert_with(add).clone()
    }

    /// An embedding gives either the row of each field, or the sum of all those rows.
    fn embedding(&mut self, embedding: Embedding, output_width: usize) -> Value {
        let Embedding { fields, width, .. } = embedding;
        if self.needs_lists(fields.table) {
            return self.pooled(fields, Pooling::Sum, output_width);
        }
        let Some(mut rows) = self.found_rows(fields.table) else {
            return self.inputs.zeros(&mut self.onnx, output_width);
        };
        if fields.count < self.graph.lookup(fields.table).fields().count() {
            rows = self.onnx.select(&rows, fields.first..fields.first + fields.count);
        }
        if output_width < fields.count * width {
            rows = self.onnx.sum(&rows);
        }
        self.onnx.reshape(&rows, &[output_width])
    }

    /// Looks all the fields of a table up at once, so that layers which share the table share its
    /// hash map too. Returns `None` if all the rows are zeros.
    fn found_rows(&mut self, table: usize) -> Option<Value> {
        if let Some(rows) = self.found_rows.get(&table) {
            return Some(rows.clone());
        }
        let rows = self.table_rows(table);
        let row_numbers = self.inputs.row_numbers(&mut self.onnx, self.graph, table, rows)?;
        let values = self.sparse_values(table);
        let found = self.onnx.op("Gather", &[&values, &row_numbers]);
        self.found_rows.insert(table, found.clone());
        Some(found)
    }

    /// Whether a table is read with lists of keys, or pooled by a node of its own.
    fn needs_lists(&self, table: usize) -> bool {
        let pools_it = |op: &Op| matches!(op, Op::Pool(pool) if pool.fields.table == table);
        self.inputs.has_lists(self.graph.lookup(table))
            || self.graph.nodes.iter().any(|node| pools_it(&node.op))
    }

    /// Pools the rows of each field, or of all fields together, for a table that needs lists.
    fn pooled(&mut self, fields: Fields, pooling: Pooling, output_width: usize) -> Value {
        let Fields { table, first, count } = fields;
        if !self.listed_rows.contains_key(&table) {
            let rows = self.table_rows(table);
            let lists = self.inputs.key_lists(&mut self.onnx, self.graph, table, rows);
            if lists.is_empty() {
                return self.inputs.zeros(&mut self.onnx, output_width);
            }
            let values = self.sparse_values(table);
            self.listed_rows.insert(table, ListedRows::new(&mut self.onnx, &values, &lists));
        }
        let is_merged = output_width != count * self.graph.parameters[table].len();
        let rows = &self.listed_rows[&table];
        let pooled = rows.pool(&mut self.onnx, first..first + count, is_merged, pooling);
        self.onnx.reshape(&pooled, &[output_width])
    }

    fn table_rows(&self, table: usize) -> TableRows {
        match self.graph.parameters[table].table.shape {
            Shape::Sparse { rows: Some(rows), .. } => TableRows::Declared(rows),
            _ => TableRows::Hashed(self.row_counts[table].expect("a hashed table is counted")),
        }
    }

    /// Adds a sparse table's rows, and a row of zeros after them.
    fn sparse_values(&mut self, table: usize) -> Value {
        let parameter = &self.graph.parameters[table];
        let (TableRows::Hashed(rows) | TableRows::Declared(rows)) = self.table_rows(table);
        let width = parameter.len();
        let stored = Piece::Gap(Gap::Values(table), rows.saturating_mul(4 * width as u64));
        let data = Encoded::new([stored, Piece::Bytes(vec![0; 4 * width])]);
        let dims = [rows.saturating_add(1), width as u64];
        self.onnx.initializer::<f32>(&parameter.table.name, &dims, data)
    }

    /// Turns the graph's output into what `predict` gives, and declares it.
    fn score(&mut self) -> ValueInfoProto {
        let (onnx, output) = (&mut self.onnx, &self.outputs[self.graph.output]);
        let width = self.graph.nodes[self.graph.output].form.width();
        let score = match self.graph.loss {
            Loss::SquaredError | Loss::InBatch => output.clone(),
            Loss::Logistic => logistic(onnx, output),
            Loss::Softmax => {
                let probabilities = onnx.op("Softmax", &[output]);
                if width > 2 {
                    onnx.rename(&probabilities, "probabilities");
                    return ValueInfoProto::batch::<f32>("probabilities", Some(width));
                }
                onnx.select(&probabilities, [1])
            }
        };
        let score = onnx.reshape(&score, &[]);
        onnx.rename(&score, "score");
        ValueInfoProto::batch::<f32>("score", None)
    }
}

fn activate(onnx: &mut Builder, input: &str, activation: Activation) -> Value {
    match activation {
        Activation::Linear => input.into(),
        Activation::Relu => onnx.op("Relu", &[input]),
        Activation::Tanh => onnx.op("Tanh", &[input]),
        Activation::Sigmoid => logistic(onnx, input),
    }
}

/// Computes `1 / (1 + exp(−x))`. ONNX Runtime's own `Sigmoid` is an approximation, which keeps few
/// digits of a small probability.
fn logistic(onnx: &mut Builder, input: &str) -> Value {
    let (negated, one) = (onnx.op("Neg", &[input]), onnx.scalar(1f32));
    let odds_against = onnx.op("Exp", &[&negated]);
    let total = onnx.op("Add", &[&odds_against, &one]);
    onnx.op("Reciprocal", &[&total])
}

fn dot_product(onnx: &mut Builder, left: &str, right: &str) -> Value {
    let products = onnx.op("Mul", &[left, right]);
    onnx.sum(&products)
}

fn normalize(onnx: &mut Builder, input: &str) -> Value {
    let square = dot_product(onnx, input, input);
    let length = onnx.op("Sqrt", &[&square]);
    let (shortest, zero) = (onnx.scalar(MIN_NORM as f32), onnx.scalar(0f32));
    let is_too_short = onnx.op("Less", &[&length, &shortest]);
    let inverse = onnx.op("Reciprocal", &[&length]);
    let factor = onnx.op("Where", &[&is_too_short, &zero, &inverse]);
    onnx.op("Mul", &[input, &factor])
}

/// Multiplies each vector with the sum of the earlier ones, as the CPU's layer does.
fn factorization_machine(onnx: &mut Builder, input: &str, shape: Interaction) -> Value {
    let (vectors, axis) = (onnx.reshape(input, &[shape.count, shape.width]), onnx.scalar(1i64));
    let earlier = onnx.op_with("CumSum", &[&vectors, &axis], [("exclusive", Attribute::Int(1))]);
    let earlier = onnx.reshape(&earlier, &[shape.count * shape.width]);
    dot_product(onnx, input, &earlier)
}

/// Multiplies all vectors with each other, and picks the products below the diagonal, row by row.
fn dot_interaction(onnx: &mut Builder, input: &str, shape: Interaction) -> Value {
    let Interaction { count, width, .. } = shape;
    let vectors = onnx.reshape(input, &[count, width]);
    let columns = onnx.op_with("Transpose", &[&vectors], [("perm", Attribute::Ints(&[0, 2, 1]))]);
    let products = onnx.op("MatMul", &[&vectors, &columns]);
    let products = onnx.reshape(&products, &[count * count]);
    onnx.select(&products, (0..count).flat_map(|row| row * count..row * count + row))
}
