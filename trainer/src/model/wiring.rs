//! Compares a model with the one that it continues, layer by layer.
//!
//! Stored weights keep their meaning only if they read the same values as before, and if the loss
//! reads them as before. A layer's input may grow, and a new layer may replace a removed one.
//! Any other change is refused. So is growth of a cross layer, whose weight would need new rows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use outrigger_pserver::{ColumnMap, ColumnSource};

use super::{Dot, Fields, Graph, Interaction, Op};
use crate::data::Encoding;
use crate::option_names::{IGNORE, LOAD_MISSING_PARAMETER_STRATEGY};

/// A longer chain of layers without weights counts as changed, so that the stack stays bounded.
const MAX_DEPTH: usize = 200;

/// How the new model's parameters differ from the stored ones because its inputs have grown.
#[derive(Default)]
pub(crate) struct InputGrowth {
    /// The matrices that have gained columns, or in which some columns start afresh, by parameter
    /// name.
    pub matrices: BTreeMap<String, ColumnMap>,
    /// The parameters of layers that had no input before, by name. The value is `true` if the
    /// parameter must start at zero.
    pub added: BTreeMap<String, bool>,
}

/// For each output of a new node, the output of the old node that it continues.
type Alignment = Rc<[ColumnSource]>;

/// Works out which nodes of a new graph continue which nodes of the old one, and caches the
/// results.
struct GraphComparison<'a> {
    old: &'a Graph,
    new: &'a Graph,
    /// For each old node, whether it is made only of parameters that the new model lacks.
    is_removed: Vec<bool>,
    /// For each new node, whether it is made only of parameters that the old model lacks.
    is_added: Vec<bool>,
    /// For each numeric column of the old model, whether the column was constant in the old
    /// training data, and so has no trained weights.
    untrained_numbers: Vec<bool>,
    /// The number of categorical fields in the old model's data.
    old_field_count: usize,
    has_same_image_shape: bool,
    /// The cached result of [`Self::align`] for each pair of an old node and a new node.
    alignments: HashMap<(usize, usize), Option<Alignment>>,
    /// The current depth of recursion in [`Self::align`].
    depth: usize,
}

impl InputGrowth {
    /// Compares two models, each with the encoding that it was built for. The error says what has
    /// changed incompatibly.
    pub fn between(old: (&Graph, &Encoding), new: (&Graph, &Encoding)) -> Result<Self, String> {
        let ((old, old_encoding), (new, new_encoding)) = (old, new);
        let mut comparison = GraphComparison {
            old,
            new,
            is_removed: unique_nodes(old, new),
            is_added: unique_nodes(new, old),
            untrained_numbers: new_encoding.numbers_new_since(old_encoding),
            old_field_count: old_encoding.layout().fields,
            has_same_image_shape: old_encoding.layout().image == new_encoding.layout().image,
            alignments: HashMap::new(),
            depth: 0,
        };
        let mut growth = Self::default();
        for layer in &new.layers {
            let (Some(parameter), Some(old_layer)) = (layer.parameter, old.layer(&layer.name))
            else {
                continue;
            };
            let name = &new.parameters[parameter].table.name;
            match old.parameter(name) {
                Some(stored) if stored.shape != new.parameters[parameter].shape => {
                    if is_cross(new, layer.node) && is_cross(old, old_layer.node) {
                        let [was, is] = [stored, &new.parameters[parameter]].map(|bias| bias.len());
                        return Err(format!(
                            "its cross layer \"{}\" is {was} wide and cannot become {is} wide; name any new \
                             columns in {IGNORE}, or rename the layers from there on to start them afresh, with \
                             {LOAD_MISSING_PARAMETER_STRATEGY} rand",
                            layer.name
                        ));
                    }
                    // The loader refuses this, and names both shapes.
                    return Ok(Self::default());
                }
                Some(_) if comparison.align(old_layer.node, layer.node).is_some() => {}
                Some(_) => {
                    return Err(comparison.incompatibility_message(
                        layer.node,
                        &format!("layer \"{}\"", layer.name),
                    ));
                }
                None if matches!(old.nodes[old_layer.node].op, Op::Zeros) => {
                    growth.added.insert(name.clone(), false);
                }
                None => continue,
            }
            if let (Some(old_node), Some(node)) = (old_layer.weights_node, layer.weights_node)
                && let (Op::Dense(old_dense), Op::Dense(new_dense)) =
                    (&old.nodes[old_node].op, &new.nodes[node].op)
            {
                let Some(columns) = comparison.align(old_dense.input, new_dense.input) else {
                    let reader = format!("layer \"{}\"", layer.name);
                    return Err(comparison.incompatibility_message(layer.node, &reader));
                };
                let Some(weight) = new_dense.weight else { continue };
                let earlier_columns = old.nodes[old_dense.input].form.width();
                if !growth.add_matrix(
                    &new.parameters[weight].table.name,
                    ColumnMap { earlier_columns, columns: columns.to_vec() },
                ) {
                    return Err(format!(
                        "layer \"{}\" shares its weights, and its input has grown in another way than that of \
                         the layer it shares with; add as many columns to each group",
                        layer.name
                    ));
                }
            }
        }
        if !comparison.is_added[new.output] {
            if old_encoding.classes != new_encoding.classes {
                return Err("its last layers were trained for other classes; rename them to start them afresh".to_owned());
            } else if old.loss != new.loss || comparison.align(old.output, new.output).is_none() {
                return Err(comparison.incompatibility_message(new.output, "the loss"));
            }
        }
        let is_unchanged = |map: &ColumnMap| map.columns[..] == identity(map.earlier_columns)[..];
        growth.matrices.retain(|_, map| !is_unchanged(map));
        Ok(growth)
    }

    /// Records how the columns of the matrix `name` are mapped. Returns false if another layer
    /// needs the same matrix mapped in another way.
    fn add_matrix(&mut self, name: &str, map: ColumnMap) -> bool {
        if map.earlier_columns == 0 {
            self.added.insert(name.to_owned(), map.columns.contains(&ColumnSource::Zero));
            return true;
        }
        let known = self.matrices.entry(name.to_owned()).or_insert_with(|| map.clone());
        // A column that only one of the layers has trained is kept.
        for (known, requested) in known.columns.iter_mut().zip(map.columns) {
            match (*known, requested) {
                (ColumnSource::Earlier(one), ColumnSource::Earlier(other)) if one != other => {
                    return false;
                }
                (ColumnSource::Earlier(_), _) | (ColumnSource::Zero, ColumnSource::Initial) => {}
                _ => *known = requested,
            }
        }
        true
    }
}

/// For each node of `graph`, whether the parameters nearest to it are all unknown to `other`.
fn unique_nodes(graph: &Graph, other: &Graph) -> Vec<bool> {
    let known: HashSet<&str> =
        other.parameters.iter().map(|parameter| &*parameter.table.name).collect();
    let mut is_unique = Vec::new();
    for node in &graph.nodes {
        let inputs = node.op.inputs();
        is_unique.push(match node.op.parameters().last() {
            Some(parameter) => !known.contains(&*graph.parameters[parameter].table.name),
            None if inputs.is_empty() => matches!(node.op, Op::Zeros),
            None => inputs.iter().all(|&input| is_unique[input]),
        });
    }
    is_unique
}

/// Whether `node` is the output of a cross layer.
fn is_cross(graph: &Graph, node: usize) -> bool {
    graph.nodes[node]
        .op
        .inputs()
        .iter()
        .any(|&input| matches!(graph.nodes[input].op, Op::Product(_)))
}

/// Returns the alignment in which each output continues the old output of the same index.
fn identity(width: usize) -> Alignment {
    (0..width).map(ColumnSource::Earlier).collect()
}

/// Adds `offset` to the index of a source that is an old output.
fn shifted(source: ColumnSource, offset: usize) -> ColumnSource {
    match source {
        ColumnSource::Earlier(index) => ColumnSource::Earlier(offset + index),
        other => other,
    }
}

/// Skips back over dropout nodes. Dropout changes no weight's meaning, so it may be added, removed
/// or given another rate.
fn without_dropout(graph: &Graph, mut node: usize) -> usize {
    while let Op::Dropout(dropout) = &graph.nodes[node].op {
        node = dropout.input;
    }
    node
}

impl GraphComparison<'_> {
    /// Maps the outputs of the node `new` to those of the node `old`. Returns `None` if the new
    /// node does not continue the old one.
    fn align(&mut self, old: usize, new: usize) -> Option<Alignment> {
        let nodes = (without_dropout(self.old, old), without_dropout(self.new, new));
        if let Some(known) = self.alignments.get(&nodes) {
            return known.clone();
        }
        self.depth += 1;
        let alignment =
            (self.depth < MAX_DEPTH).then(|| self.align_uncached(nodes.0, nodes.1)).flatten();
        self.depth -= 1;
        self.alignments.insert(nodes, alignment.clone());
        alignment
    }

    /// Does the work of [`Self::align`] for a pair of nodes that is not in the cache.
    fn align_uncached(&mut self, old: usize, new: usize) -> Option<Alignment> {
        let (old_node, new_node) = (&self.old.nodes[old], &self.new.nodes[new]);
        let identity_if = |is_same: bool| is_same.then(|| identity(new_node.form.width()));
        let is_replaced = self.is_removed[old] && self.is_added[new];
        if old_node.form.width() == 0 || (matches!(old_node.op, Op::Zeros) && self.is_added[new]) {
            return Some(self.untrained_alignment(new));
        }
        match (&old_node.op, &new_node.op) {
            (Op::Concat(parts), Op::Concat(new_parts)) => {
                self.align_parts(parts, new_parts).or_else(|| self.align_parts(&[old], new_parts))
            }
            (_, Op::Concat(new_parts)) => self.align_parts(&[old], new_parts),
            (Op::Sum(terms), Op::Sum(new_terms)) => self.align_terms(terms, new_terms),
            (Op::Sum(terms), _) => self.align_terms(terms, &[(new, 1.0)]),
            (_, Op::Sum(new_terms)) => self.align_terms(&[(old, 1.0)], new_terms),
            (Op::Numbers(numbers), Op::Numbers(new_numbers)) => {
                let source = |index: usize| match numbers.get(index) {
                    Some(&number) if self.untrained_numbers.get(number) != Some(&true) => {
                        ColumnSource::Earlier(index)
                    }
                    _ => ColumnSource::Zero,
                };
                (new_numbers.starts_with(numbers) && self.has_same_image_shape)
                    .then(|| (0..new_numbers.len()).map(source).collect())
            }
            (Op::Image(image), Op::Image(new_image)) => {
                identity_if(image.channels == new_image.channels)
            }
            (Op::Flatten(input, image), Op::Flatten(new_input, new_image)) => {
                identity_if(image == new_image && self.align(*input, *new_input).is_some())
            }
            (Op::Dense(dense), Op::Dense(new_dense)) => identity_if(
                dense.activation == new_dense.activation
                    && old_node.form.width() == new_node.form.width()
                    && (is_replaced
                        || (self.is_same_parameter(dense.bias, new_dense.bias)
                            && self.align(dense.input, new_dense.input).is_some())),
            ),
            (Op::Conv(conv), Op::Conv(new_conv)) => identity_if(
                (conv.size, conv.stride, conv.padding, conv.activation, conv.to.channels)
                    == (
                        new_conv.size,
                        new_conv.stride,
                        new_conv.padding,
                        new_conv.activation,
                        new_conv.to.channels,
                    )
                    && (is_replaced
                        || (self.is_same_parameter(conv.bias, new_conv.bias)
                            && self.align(conv.input, new_conv.input).is_some())),
            ),
            (Op::MaxPool(pool), Op::MaxPool(new_pool)) => identity_if(
                (pool.size, pool.stride) == (new_pool.size, new_pool.stride)
                    && self.align(pool.input, new_pool.input).is_some(),
            ),
            (Op::Lrn(lrn), Op::Lrn(new_lrn)) => identity_if(
                (lrn.size, lrn.alpha, lrn.beta) == (new_lrn.size, new_lrn.alpha, new_lrn.beta)
                    && self.align(lrn.input, new_lrn.input).is_some(),
            ),
            (Op::Embedding(rows), Op::Embedding(new_rows)) => {
                let has_same_rows = rows.width == new_rows.width
                    && (is_replaced
                        || self.is_same_parameter(rows.fields.table, new_rows.fields.table))
                    && self.new.fields(new_rows.fields).starts_with(self.old.fields(rows.fields));
                let vector = has_same_rows.then(|| identity(rows.width))?;
                match (rows.fields_per_sum, new_rows.fields_per_sum) {
                    (None, None) => Some(vector),
                    (Some(per_sum), Some(new_per_sum)) => self.align_pools(
                        &vector,
                        rows.width,
                        (rows.fields, per_sum),
                        (new_rows.fields, new_per_sum),
                    ),
                    _ => None,
                }
            }
            (Op::Pool(pool), Op::Pool(new_pool)) if pool.pooling == new_pool.pooling => {
                let vector = self.align(pool.input, new_pool.input)?;
                self.align_pools(
                    &vector,
                    pool.width,
                    (pool.fields, pool.fields_per_pool),
                    (new_pool.fields, new_pool.fields_per_pool),
                )
            }
            (Op::Windows(windows), Op::Windows(new_windows))
                if windows.size == new_windows.size =>
            {
                let vector = self.align(windows.input, new_windows.input)?;
                let window_slot = |position: usize| {
                    vector.iter().map(move |&source| shifted(source, position * windows.width))
                };
                Some((0..windows.size).flat_map(window_slot).collect())
            }
            (Op::Activation(input, function), Op::Activation(new_input, new_function))
                if function == new_function =>
            {
                self.align(*input, *new_input)
            }
            (Op::Normalize(input), Op::Normalize(new_input)) => self.align(*input, *new_input),
            (Op::Product(inputs), Op::Product(new_inputs)) => {
                let left = self.align(inputs[0], new_inputs[0])?;
                let right = self.align(inputs[1], new_inputs[1])?;
                let product = |(&left, &right)| match (left, right) {
                    (ColumnSource::Earlier(_), other) | (other, _) => other,
                };
                pair_same_columns(&left, &right)
                    .then(|| left.iter().zip(&*right).map(product).collect())
            }
            // No weight can hide a new vector from the sum, so the vector itself must read as zeros.
            (Op::FactorizationMachine(vectors), Op::FactorizationMachine(new_vectors)) => {
                identity_if(
                    !self.align_vectors(vectors, new_vectors)?.contains(&ColumnSource::Zero),
                )
            }
            (Op::DotInteraction(vectors), Op::DotInteraction(new_vectors)) => {
                Some(align_pairs(&self.align_vectors(vectors, new_vectors)?))
            }
            (Op::Dot(dot), Op::Dot(new_dot)) => {
                let swapped = Dot { inputs: [new_dot.inputs[1], new_dot.inputs[0]], ..*new_dot };
                identity_if(self.is_same_dot(dot, new_dot) || self.is_same_dot(dot, &swapped))
            }
            (Op::AllPairs(dot), Op::AllPairs(new_dot)) => {
                identity_if(self.is_same_dot(dot, new_dot))
            }
            _ => None,
        }
    }

    fn is_same_parameter(&self, old_parameter: usize, new_parameter: usize) -> bool {
        self.old.parameters[old_parameter].table.name
            == self.new.parameters[new_parameter].table.name
    }

    fn is_same_dot(&mut self, dot: &Dot, new_dot: &Dot) -> bool {
        let [left, right] = [0, 1].map(|side| self.align(dot.inputs[side], new_dot.inputs[side]));
        dot.scale == new_dot.scale
            && left.zip(right).is_some_and(|(left, right)| pair_same_columns(&left, &right))
    }

    /// For each vector of `new`, returns the vector of `old` that it continues. A vector must be
    /// old or new as a whole.
    fn align_vectors(&mut self, old: &Interaction, new: &Interaction) -> Option<Alignment> {
        let columns = self.align(old.input, new.input).filter(|_| old.width == new.width)?;
        let align_vector = |columns: &[ColumnSource]| match columns[0] {
            ColumnSource::Earlier(first) => {
                let whole = (first..first + new.width).map(ColumnSource::Earlier);
                (first % new.width == 0 && whole.eq(columns.iter().copied()))
                    .then_some(ColumnSource::Earlier(first / new.width))
            }
            added => columns.iter().all(|&column| column == added).then_some(added),
        };
        columns.chunks_exact(new.width).map(align_vector).collect()
    }

    /// Aligns two concatenations. The old parts must all be there, in their order. New parts may
    /// join them.
    fn align_parts(&mut self, parts: &[usize], new_parts: &[usize]) -> Option<Alignment> {
        let (mut parts, mut offset, mut sources) = (parts.iter().peekable(), 0, Vec::new());
        for &new in new_parts {
            match parts.peek().and_then(|&&old| Some((old, self.align(old, new)?))) {
                Some((old, alignment)) => {
                    sources.extend(alignment.iter().map(|&source| shifted(source, offset)));
                    offset += self.old.nodes[old].form.width();
                    parts.next();
                }
                None => sources.extend(self.untrained_alignment(new).iter()),
            }
        }
        parts.next().is_none().then(|| sources.into())
    }

    /// Aligns two sums, whose terms may come in any order. A term may be added only if it is a new
    /// layer, and may be missing only if its layer was removed.
    fn align_terms(
        &mut self,
        terms: &[(usize, f32)],
        new_terms: &[(usize, f32)],
    ) -> Option<Alignment> {
        let (mut unmatched, mut common) = (new_terms.to_vec(), None::<Alignment>);
        for &(old, factor) in terms {
            let found = unmatched.iter().enumerate().find_map(|(index, &(new, new_factor))| {
                Some((index, self.align(old, new).filter(|_| factor == new_factor)?))
            });
            match found {
                Some((index, alignment)) => {
                    unmatched.remove(index);
                    if matches!(self.old.nodes[old].op, Op::Zeros) && common.is_some() {
                        continue;
                    } else if common
                        .as_ref()
                        .is_some_and(|common| !pair_same_columns(common, &alignment))
                    {
                        return None;
                    }
                    common = Some(alignment);
                }
                None if self.is_removed[old] => {}
                None => return None,
            }
        }
        common.filter(|_| unmatched.iter().all(|&(new, _)| self.is_added[new]))
    }

    /// Aligns two pooled sequences. `vector` aligns one pooled vector. The last two arguments give
    /// each model's fields, and how many fields are pooled together.
    fn align_pools(
        &self,
        vector: &[ColumnSource],
        old_width: usize,
        (old_fields, old_per_pool): (Fields, usize),
        (new_fields, new_per_pool): (Fields, usize),
    ) -> Option<Alignment> {
        let (pools, new_pools) = (old_fields.count / old_per_pool, new_fields.count / new_per_pool);
        let align_pool = |pool: usize| {
            let added = self.source_for_field(new_fields, pool);
            vector.iter().map(
                move |&source| if pool < pools { shifted(source, pool * old_width) } else { added },
            )
        };
        (old_per_pool == new_per_pool || (pools, new_pools) == (1, 1))
            .then(|| (0..new_pools).flat_map(align_pool).collect())
    }

    /// Returns the alignment of a node whose outputs the stored weights have never read.
    fn untrained_alignment(&self, new: usize) -> Alignment {
        let node = &self.new.nodes[without_dropout(self.new, new)];
        let source = match &node.op {
            Op::Embedding(rows) => self.source_for_field(rows.fields, 0),
            Op::Pool(pool) => self.source_for_field(pool.fields, 0),
            _ => ColumnSource::Zero,
        };
        vec![source; node.form.width()].into()
    }

    /// Chooses how the weights for a new field start. They start at zero, so that the field changes
    /// no score until it is trained. The exception is a field with new hashed rows: those rows read
    /// as zeros themselves, and learn faster through nonzero weights.
    fn source_for_field(&self, fields: Fields, position: usize) -> ColumnSource {
        let lookup = self.new.lookup(fields.table);
        let is_new_table =
            self.old.parameter(&self.new.parameters[fields.table].table.name).is_none();
        let has_new_rows = is_new_table
            || (lookup.parts.len() == 1
                && self.new.fields(fields)[position] >= self.old_field_count);
        if has_new_rows && !lookup.keeps_ids { ColumnSource::Initial } else { ColumnSource::Zero }
    }

    /// Writes the error message, which names the first changed layer on the way to `node`. `reader`
    /// says what that node is.
    fn incompatibility_message(&mut self, node: usize, reader: &str) -> String {
        let (old, new) = (self.old, self.new);
        let mut feeds_node = vec![false; new.nodes.len()];
        feeds_node[node] = true;
        for index in (0..=node).rev() {
            if feeds_node[index] {
                for input in new.nodes[index].op.inputs() {
                    feeds_node[input] = true;
                }
            }
        }
        let changed = new.layers.iter().filter(|layer| feeds_node[layer.node]).find(|layer| {
            old.layer(&layer.name)
                .is_some_and(|old_layer| self.align(old_layer.node, layer.node).is_none())
        });
        if let Some(layer) = changed
            && let Some(old_layer) = old.layer(&layer.name)
            && let (Op::FactorizationMachine(vectors), Op::FactorizationMachine(new_vectors)) =
                (&old.nodes[old_layer.node].op, &new.nodes[layer.node].op)
            && self.align_vectors(vectors, new_vectors).is_some()
        {
            return format!(
                "its layer \"{}\" would gain a vector that does not start at zero, which would change every \
                 score; name any new columns in {IGNORE}, or rename the embedding and the layers that read it \
                 to start them afresh, with {LOAD_MISSING_PARAMETER_STRATEGY} rand",
                layer.name
            );
        }
        let changed =
            changed.map_or(reader.to_owned(), |layer| format!("layer \"{}\"", layer.name));
        format!(
            "{changed} is wired otherwise in the model file than in this model, so the stored weights would \
             mean something else to {reader}; wire it as it was, or rename the layers from there on to start \
             them afresh, with {LOAD_MISSING_PARAMETER_STRATEGY} rand"
        )
    }
}

/// Aligns the outputs of a dot interaction, given the alignment of its `vectors`.
fn align_pairs(vectors: &[ColumnSource]) -> Alignment {
    let align_pair = |later, earlier| match (later, earlier) {
        (ColumnSource::Earlier(one), ColumnSource::Earlier(other)) => {
            ColumnSource::Earlier(Interaction::pairs_among(one.max(other)) + one.min(other))
        }
        // New hashed rows read as zeros, and so does their product with any vector.
        (ColumnSource::Initial, _) | (_, ColumnSource::Initial) => ColumnSource::Initial,
        _ => ColumnSource::Zero,
    };
    let pairs_of = |(index, &later): (usize, _)| {
        vectors[..index].iter().map(move |&earlier| align_pair(later, earlier))
    };
    vectors.iter().enumerate().flat_map(pairs_of).collect()
}

/// Whether two inputs that are combined value by value still pair the same old values.
fn pair_same_columns(left: &[ColumnSource], right: &[ColumnSource]) -> bool {
    left.iter().zip(right).all(|pair| match pair {
        (ColumnSource::Earlier(left), ColumnSource::Earlier(right)) => left == right,
        _ => true,
    })
}
