//! The layers that work on vectors. Most take each vector of a sequence too.

use super::GraphBuilder;
use super::weights::WeightLayout;
use crate::error::{Result, quoted};
use crate::model::spec::{Name, SimilaritySpec, WeightsSpec, Width};
use crate::model::{Activation, Dense, Dot, Dropout, Form, Op, ParameterRole, Rescale};

impl<'a> GraphBuilder<'a> {
    pub(super) fn dense(
        &mut self,
        weights: WeightsSpec<'a>,
        kind: &'static str,
        input: usize,
        width: Width,
        activation: Activation,
    ) -> Result<usize> {
        let (form, width) = (self.form(input), self.width(width));
        let shape = vec![width, form.width()];
        let weights = self.weights(
            weights,
            WeightLayout { kind, role: ParameterRole::Matrix, shape, declared_rows: None },
        )?;
        let bias = weights.bias.expect("a matrix has a bias");
        let dense = Dense { input, weight: weights.weight, bias, activation };
        Ok(self.push(Op::Dense(dense), form.with_width(width)))
    }

    pub(super) fn activation(&mut self, input: &Name, activation: Activation) -> Result<usize> {
        let input = self.input(input)?;
        Ok(self.push(Op::Activation(input, activation), self.form(input)))
    }

    pub(super) fn dropout(&mut self, input: &Name, rate: f32, rescale: Rescale) -> Result<usize> {
        let input = self.input(input)?;
        if rate == 0.0 {
            return Ok(input);
        }
        Ok(self.push(Op::Dropout(Dropout { input, rate, rescale }), self.form(input)))
    }

    pub(super) fn concat(&mut self, layer: &Name, names: &[Name]) -> Result<usize> {
        let inputs = names.iter().map(|name| self.flat_input(name)).collect::<Result<Vec<_>>>()?;
        let form = self.common_form(layer, "joins", names, &inputs, |form| form.with_width(0))?;
        Ok(self.join(inputs, form))
    }

    /// Returns a node that has `inputs` side by side. They all have `form`, but for its width.
    pub(super) fn join(&mut self, mut inputs: Vec<usize>, form: Form) -> usize {
        inputs.retain(|&input| self.form(input).width() > 0);
        if let [only] = inputs[..] {
            return only;
        }
        let width =
            inputs.iter().map(|&input| self.form(input).width()).fold(0, usize::saturating_add);
        self.push(Op::Concat(inputs), form.with_width(width))
    }

    pub(super) fn sum(&mut self, layer: &Name, names: &[Name]) -> Result<usize> {
        let inputs = names.iter().map(|name| self.input(name)).collect::<Result<Vec<_>>>()?;
        let form = self.common_form(layer, "adds", names, &inputs, |form| form)?;
        Ok(self.push(Op::Sum(inputs.into_iter().map(|input| (input, 1.0)).collect()), form))
    }

    pub(super) fn similarity(&mut self, spec: &SimilaritySpec, is_cosine: bool) -> Result<usize> {
        let SimilaritySpec { name, inputs: names, scale } = spec;
        let mut inputs = [self.flat_input(&names[0])?, self.flat_input(&names[1])?];
        let form = self.common_form(name, "multiplies", names, &inputs, |form| form)?;
        if !matches!(form, Form::Vector(1..)) {
            let remedy = "give it some columns, and pool a sequence first";
            return Err(self.refuse_form(name, "two vectors", &names[0], inputs[0], remedy));
        }
        if is_cosine {
            inputs = inputs.map(|input| self.push(Op::Normalize(input), form));
        }
        let dot = Dot { inputs, scale: scale.map_or(1.0, |scale| scale.0) };
        Ok(self.push(Op::Dot(dot), Form::Vector(1)))
    }

    /// Returns the `comparable_part` of the inputs' forms, or an error if the inputs differ in that
    /// part. `verb` says in the error what the layer does with its inputs.
    pub(super) fn common_form(
        &self,
        layer: &Name,
        verb: &str,
        names: &[Name],
        inputs: &[usize],
        comparable_part: fn(Form) -> Form,
    ) -> Result<Form> {
        let Some(first) = inputs.first().map(|&input| self.form(input)) else {
            return Err(self.refuse(layer, "has no inputs; name at least one".to_owned()));
        };
        let mut forms = names.iter().zip(inputs).map(|(name, &input)| (name, self.form(input)));
        let Some((name, other)) =
            forms.find(|&(_, form)| comparable_part(form) != comparable_part(first))
        else {
            return Ok(comparable_part(first));
        };
        let remedy = match (first, other) {
            (Form::Sequence { fields, .. }, Form::Sequence { fields: other_fields, .. })
                if fields == other_fields =>
            {
                "make them equal"
            }
            (Form::Sequence { .. }, Form::Sequence { .. }) => {
                "they come from different embeddings, so pool them first"
            }
            (Form::Sequence { .. }, _) | (_, Form::Sequence { .. }) => "pool the sequence first",
            _ => "make them equal",
        };
        let [name, other_name] = [&names[0], name].map(|name| quoted(name.get_ref()));
        Err(self
            .refuse(layer, format!("{verb} {name}, {first}, and {other_name}, {other}; {remedy}")))
    }
}
