//! The layers that multiply features with each other: factorization machines, DCNv2's cross layer
//! and DLRM's dot interaction.

use super::GraphBuilder;
use crate::error::{Result, quoted};
use crate::model::spec::{CrossSpec, InteractionSpec, Name, Width};
use crate::model::{Activation, Dropout, Embedding, Form, Interaction, Op, Pool};

impl<'a> GraphBuilder<'a> {
    pub(super) fn factorization_machine(&mut self, spec: &InteractionSpec) -> Result<usize> {
        let op = self.interaction(spec)?.map_or(Op::Zeros, Op::FactorizationMachine);
        Ok(self.push(op, Form::Vector(1)))
    }

    pub(super) fn dot_interaction(&mut self, spec: &InteractionSpec) -> Result<usize> {
        Ok(match self.interaction(spec)? {
            Some(vectors) => self.push(Op::DotInteraction(vectors), Form::Vector(vectors.pairs())),
            None => self.push(Op::Zeros, Form::Vector(0)),
        })
    }

    /// Adds the nodes of `base × (projection × weightᵀ + bias) + input`.
    pub(super) fn cross(&mut self, spec: &'a CrossSpec) -> Result<usize> {
        let names = [&spec.input, spec.base.as_ref().unwrap_or(&spec.input)].map(Name::clone);
        let input = self.cross_input(&spec.name, &spec.input)?;
        let mut or_input = |name: &Option<Name>| {
            name.as_ref().map_or(Ok(input), |name| self.cross_input(&spec.name, name))
        };
        let (base, projection) = (or_input(&spec.base)?, or_input(&spec.projection)?);
        let form = self.common_form(&spec.name, "crosses", &names, &[input, base], |form| form)?;
        let width = Width::Exactly(form.width());
        let gate = self.dense(spec.weights(), "cross", projection, width, Activation::Linear)?;
        let product = self.push(Op::Product([base, gate]), form);
        Ok(self.push(Op::Sum(vec![(product, 1.0), (input, 1.0)]), form))
    }

    /// Resolves an input of a cross layer, which must be a vector that is not empty.
    fn cross_input(&mut self, layer: &Name, name: &Name) -> Result<usize> {
        let input = self.flat_input(name)?;
        if !matches!(self.form(input), Form::Vector(1..)) {
            let remedy = "give it some columns, and pool a sequence first";
            return Err(self.refuse_form(layer, "a vector", name, input, remedy));
        }
        Ok(input)
    }

    /// Joins the vectors of all the layer's inputs in one node. Returns `None` if the data gives
    /// the layer no vector.
    fn interaction(&mut self, spec: &InteractionSpec) -> Result<Option<Interaction>> {
        let InteractionSpec { name: layer, inputs: names } = spec;
        let (mut inputs, mut first) = (Vec::new(), None);
        for name in names {
            let input = self.flat_input(name)?;
            let Form::Vector(total_width) = self.form(input) else {
                return Err(self.refuse_form(layer, "vectors", name, input, "pool it first"));
            };
            if total_width == 0 {
                continue;
            } else if names.len() == 1 && self.part_widths[input].is_none() {
                let problem = format!(
                    "multiplies pairs of vectors, but {} is a single vector; \
                     name an embedding, or several inputs",
                    quoted(name.get_ref())
                );
                return Err(self.refuse(layer, problem));
            }
            let width = self.vector_width(input);
            let (first_name, first_width) = *first.get_or_insert((name, width));
            if width != first_width {
                let [first_name, name] = [first_name, name].map(|name| quoted(name.get_ref()));
                let problem = format!(
                    "multiplies the vectors of {first_name}, {first_width} wide, \
                     and of {name}, {width} wide; make them equal"
                );
                return Err(self.refuse(layer, problem));
            }
            inputs.push(input);
        }
        if names.is_empty() {
            return Err(self.refuse(layer, "has no inputs; name at least one".to_owned()));
        }
        Ok(first.map(|(_, width)| {
            let input = self.join(inputs, Form::Vector(0));
            Interaction { input, width, count: self.form(input).width() / width }
        }))
    }

    /// The width of each vector that a node gives for a sample.
    fn vector_width(&self, node: usize) -> usize {
        self.part_widths[node].unwrap_or(self.form(node).width())
    }

    /// If `op` gives equally wide vectors side by side, such as one for each field, returns their
    /// width.
    pub(super) fn part_width(&self, op: &Op) -> Option<usize> {
        match *op {
            Op::Embedding(Embedding { width, .. }) | Op::Pool(Pool { width, .. }) => Some(width),
            Op::Activation(input, _) | Op::Dropout(Dropout { input, .. }) => {
                self.part_widths[input]
            }
            Op::Concat(ref inputs) => {
                let width = self.vector_width(*inputs.first()?);
                inputs.iter().all(|&input| self.vector_width(input) == width).then_some(width)
            }
            Op::Sum(ref terms) => {
                let width = self.part_widths[terms.first()?.0];
                width.filter(|_| terms.iter().all(|term| self.part_widths[term.0] == width))
            }
            _ => None,
        }
    }
}
