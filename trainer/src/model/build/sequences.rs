//! Embeddings, and the layers that read the sequences which they give.

use super::GraphBuilder;
use super::weights::WeightLayout;
use crate::error::Result;
use crate::model::lookup::Lookup;
use crate::model::spec::{Count, EmbeddingSpec, Name};
use crate::model::{Embedding, Fields, Form, Op, ParameterRole, Pool, Pooling, Windows};
use crate::option_names::SEQUENCES;

impl<'a> GraphBuilder<'a> {
    pub(super) fn embedding(&mut self, spec: &'a EmbeddingSpec) -> Result<usize> {
        let (layer_fields, width) = (self.fields(&spec.input)?, self.width(spec.width));
        let count = layer_fields.len();
        let fields_per_pool = if spec.merge { count } else { 1 };
        let pooled_form = Form::Vector(width.saturating_mul(if spec.merge { 1 } else { count }));
        if count == 0 && spec.pooling == Pooling::None {
            let problem = format!("has no column to make a sequence of; name one in {SEQUENCES}");
            return Err(self.refuse(&spec.name, problem));
        }
        self.check_retention(spec)?;
        let weight_layout = WeightLayout {
            kind: "embedding",
            role: ParameterRole::Embedding,
            shape: vec![if count == 0 { 0 } else { width }],
            declared_rows: spec.rows.map(Count::get),
        };
        let Some(table) = self.weights(spec.weights(), weight_layout)?.weight else {
            return Ok(self.push(Op::Zeros, pooled_form));
        };

        if spec.weights().share.is_none() {
            let table = &mut self.parameters[table].table;
            table.admit_after = spec.admit_after.map_or(1, |occurrences| occurrences.get() as u32);
            table.evict_after = spec.evict_after.map(Count::get);
        }

        let lookup = self.lookups[table].get_or_insert(Lookup {
            parts: Vec::new(),
            keeps_ids: spec.rows.is_some(),
            fields_per_row: self.layout.fields,
        });
        // Layers that share a table and read the same fields also share one part of the lookup.
        let first =
            lookup.parts.iter().take_while(|known| **known != layer_fields).map(Vec::len).sum();
        if !lookup.parts.contains(&layer_fields) {
            lookup.parts.push(layer_fields);
        }
        let fields = Fields { table, first, count };
        if spec.pooling == Pooling::Sum {
            let embedding = Embedding { fields, width, fields_per_sum: Some(fields_per_pool) };
            return Ok(self.push(Op::Embedding(embedding), pooled_form));
        }
        let embedding = Embedding { fields, width, fields_per_sum: None };
        let input = self.push(Op::Embedding(embedding), Form::Sequence { width, fields });
        Ok(match spec.pooling {
            Pooling::None => input,
            pooling => self.push(
                Op::Pool(Pool { input, fields, width, fields_per_pool, pooling }),
                pooled_form,
            ),
        })
    }

    /// Refuses `admit_after` and `evict_after` on a layer for which they would have no effect.
    fn check_retention(&self, spec: &EmbeddingSpec) -> Result<()> {
        if spec.admit_after.is_none() && spec.evict_after.is_none() {
            return Ok(());
        }
        let problem = match (spec.weights().share, spec.rows) {
            (Some(_), _) => {
                "shares its table; set admit_after and evict_after on the table's owner"
            }
            (None, Some(_)) => {
                "declares its rows, which all stay; remove `rows`, or admit_after and evict_after"
            }
            (None, None) => return Ok(()),
        };
        Err(self.refuse(&spec.name, problem.to_owned()))
    }

    /// Adds the node that joins each vector of a sequence with its neighbours, `size` vectors in
    /// all.
    pub(super) fn windows(&mut self, layer: &Name, input: &Name, size: usize) -> Result<usize> {
        let (input, width, fields) = self.sequence(layer, input)?;
        let form = Form::Sequence { width: width * size, fields };
        Ok(self.push(Op::Windows(Windows { input, fields, width, size }), form))
    }

    pub(super) fn sequence_pool(
        &mut self,
        layer: &Name,
        input: &Name,
        pooling: Pooling,
    ) -> Result<usize> {
        let (input, width, fields) = self.sequence(layer, input)?;
        if pooling == Pooling::None {
            return Ok(input);
        }
        let pool = Pool { input, fields, width, fields_per_pool: fields.count, pooling };
        Ok(self.push(Op::Pool(pool), Form::Vector(width)))
    }

    /// Resolves an input that must be a sequence, and returns its node, its width and its fields.
    fn sequence(&mut self, layer: &Name, name: &Name) -> Result<(usize, usize, Fields)> {
        let input = self.input(name)?;
        let Form::Sequence { width, fields } = self.form(input) else {
            let remedy = "an embedding with pooling = \"none\" gives one";
            return Err(self.refuse_form(layer, "a sequence", name, input, remedy));
        };
        Ok((input, width, fields))
    }
}
