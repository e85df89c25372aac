//! Checks that the loss can read its input, and that the input suits the labels.

use super::GraphBuilder;
use crate::error::{Error, Result, quoted};
use crate::model::spec::{Activation, LossSpec, Name};
use crate::model::{Dense, Form, Loss, Op};
use crate::option_names::LABEL;

impl GraphBuilder<'_> {
    /// Returns the node that is the graph's output, and the loss that reads it.
    pub(super) fn loss(&mut self) -> Result<(usize, Loss)> {
        let classes = self.layout.classes;
        let (name, output, loss) = match &self.file.spec.loss {
            LossSpec::CrossEntropy { input } => {
                let logits = self.flat_input(input)?;
                if let Op::Activation(_, Activation::Sigmoid)
                | Op::Dense(Dense { activation: Activation::Sigmoid, .. }) =
                    self.nodes[logits].op
                {
                    let problem = format!(
                        "layer {} ends in a sigmoid, which cross_entropy applies itself; remove it",
                        quoted(input.get_ref())
                    );
                    return Err(self.file.refuse(input, problem));
                }
                match self.form(logits) {
                    Form::Vector(1) if classes == 2 => (input, logits, Loss::Logistic),
                    Form::Vector(width @ 2..) if width == classes => (input, logits, Loss::Softmax),
                    _ => {
                        let requirement =
                            format!("the data has {classes} classes; give it width = \"logits\"");
                        return Err(self.refuse_input(input, logits, &requirement));
                    }
                }
            }
            LossSpec::SquaredError { input } => (input, self.score(input)?, Loss::SquaredError),
            LossSpec::Pairwise { inputs: [left, right] } => {
                if ![0, 2].contains(&classes) {
                    let problem = format!(
                        "a pairwise loss needs a label that says whether the first input ranks higher, \
                         or none, but the data has {classes} classes; check {LABEL}"
                    );
                    return Err(self.file.refuse(left, problem));
                }
                let difference =
                    Op::Sum(vec![(self.score(left)?, 1.0), (self.score(right)?, -1.0)]);
                (left, self.push(difference, Form::Vector(1)), Loss::Logistic)
            }
            LossSpec::InBatch { input, .. } => {
                let score = self.input(input)?;
                let Op::Dot(dot) = self.nodes[score].op else {
                    let problem = "an in_batch loss reads a dot or a cosine layer, whose second input is the item";
                    return Err(self.file.refuse(input, problem.to_owned()));
                };
                (input, self.push(Op::AllPairs(dot), Form::Pairs), Loss::InBatch)
            }
        };
        if self.parameters.is_empty() {
            let problem = "the model has no parameters for this data; add a dense layer";
            return Err(self.file.refuse(name, problem.to_owned()));
        }
        Ok((output, loss))
    }

    /// Resolves an input that must be one value for each sample.
    fn score(&mut self, name: &Name) -> Result<usize> {
        let score = self.flat_input(name)?;
        match self.form(score) {
            Form::Vector(1) => Ok(score),
            _ => {
                Err(self.refuse_input(name, score, "this loss needs one value; give it width = 1"))
            }
        }
    }

    /// Makes the error for a loss whose input has the wrong shape.
    fn refuse_input(&self, name: &Name, node: usize, requirement: &str) -> Error {
        let form = self.form(node);
        let requirement = if matches!(form, Form::Sequence { .. }) {
            "a loss needs a vector; pool it first"
        } else {
            requirement
        };
        self.file
            .refuse(name, format!("layer {} is {form}, but {requirement}", quoted(name.get_ref())))
    }
}
