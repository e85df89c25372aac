//! Ranks each record's item among all the items, for a retrieval model's recall at K.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::EvaluationOptions;
use crate::cpu::DotProducts;
use crate::data::{Batch, BatchStream, ScoringInput, non_items};
use crate::error::{Error, Result};
use crate::model::Op;
use crate::option_names::NO_RECALL;
use crate::predict::layer::inputs_of;
use crate::predict::{Predictor, Scorer};

/// Every record is scored against every item, so the time grows with the product of their numbers.
const MAX_PAIRS: u64 = 1_000_000_000_000;
/// The most values in the vectors of all items, which take 1 GiB.
const MAX_ITEM_VALUES: usize = 1 << 28;
/// About this many scores are computed at a time.
const SCORES_AT_A_TIME: usize = 1 << 24;

/// Where a record's item stands among all items.
#[derive(Clone, Copy)]
pub(super) struct Rank {
    /// The number of items that score higher.
    higher: u32,
    /// The number of items that score the same, the record's own included.
    tied: u32,
}

/// Holds the vector of every item, and ranks the items for each record.
pub(super) struct Ranker {
    /// The node that gives a record's query vector.
    query_node: usize,
    item_node: usize,
    width: usize,
    /// The number of each item's vector in `vectors`.
    indices: HashMap<u64, usize>,
    vectors: Vec<f32>,
    products: DotProducts,
}

impl Rank {
    /// The chance that the item is among the first `cutoff`, if ties are broken at random.
    pub fn chance_within(self, cutoff: u32) -> f64 {
        f64::from(cutoff.saturating_sub(self.higher).min(self.tied)) / f64::from(self.tied)
    }
}

impl Ranker {
    /// Reads the files of items, if there are any, and then all the data, for a model with an
    /// in-batch loss. Each item gets the vector of its first record.
    pub fn collect_items(
        predictor: &Predictor,
        data: &Arc<ScoringInput>,
        batch_size: usize,
        options: &EvaluationOptions,
    ) -> Result<Self> {
        let graph = predictor.model.graph();
        let Op::AllPairs(dot) = graph.nodes[graph.output].op else {
            unreachable!("an in-batch loss reads all pairs");
        };
        // The dot product's scale is positive, so it changes no rank.
        let [query_node, item_node] = dot.inputs;
        let mut ranker = Self {
            query_node,
            item_node,
            width: graph.nodes[item_node].form.width(),
            indices: HashMap::new(),
            vectors: Vec::new(),
            products: DotProducts::new(options.threads)?,
        };
        let mut scorer = Scorer::new(predictor, options.threads)?;
        if !options.items.is_empty() {
            let (mut inputs, encoding) = (inputs_of(graph, item_node), data.encoding());
            inputs.fields.extend(encoding.item_field());
            let (files, request) = predictor.files_and_request(&options.items, &options.dialect)?;
            let items =
                Arc::new(ScoringInput::new(files, &encoding.reading_only(&inputs), &request, &[]));
            predictor.check_keys_match(&items, batch_size, &options.allow_unseen)?;
            ranker.add_items(&mut scorer, &items, batch_size, false)?;
        }
        let records = ranker.add_items(&mut scorer, data, batch_size, true)?;
        tracing::info!("ranking {} items for each of {records} records", ranker.items());
        Ok(ranker)
    }

    /// Adds the new items of `input`, and returns its number of records. `is_ranked` says whether
    /// the items will be ranked for those records.
    fn add_items(
        &mut self,
        scorer: &mut Scorer<'_>,
        input: &Arc<ScoringInput>,
        batch_size: usize,
        is_ranked: bool,
    ) -> Result<u64> {
        let (mut stream, mut records) = (BatchStream::open(input, batch_size)?, 0);
        // Whatever the evaluated records name is an item.
        let (left_out, mut rows_left_out) = (if is_ranked { Vec::new() } else { non_items() }, 0);
        while stream.advance()? {
            let batch = &stream.chunk().batch;
            if batch.items.iter().any(|item| !self.indices.contains_key(item)) {
                scorer.score(batch)?;
                let vectors = scorer.node_output(self.item_node).chunks_exact(self.width);
                for ((&item, vector), record) in batch.items.iter().zip(vectors).zip(records + 1..)
                {
                    if left_out.contains(&item) {
                        rows_left_out += 1;
                    } else if let Entry::Vacant(entry) = self.indices.entry(item) {
                        if !vector.iter().all(|value| value.is_finite()) {
                            return Err(Error::NonFiniteScore { record });
                        }
                        entry.insert(self.vectors.len() / self.width);
                        self.vectors.extend_from_slice(vector);
                    }
                }
            }
            records += batch.rows() as u64;
            check_size(if is_ranked { records } else { 0 }, self.items(), self.width)
                .map_err(|problem| input.files.location().refuse(problem))?;
        }
        if rows_left_out > 0 {
            tracing::warn!(
                "left out {rows_left_out} row(s) of the items, whose id is missing or a word such \
                 as \"Total\""
            );
        }
        Ok(records)
    }

    pub fn items(&self) -> usize {
        self.indices.len()
    }

    /// Fills `ranks` with the rank of each record of `batch`, which `scorer` has just scored.
    pub fn rank(
        &mut self,
        scorer: &Scorer<'_>,
        batch: &Batch,
        ranks: &mut Vec<Rank>,
    ) -> Result<(), String> {
        ranks.clear();
        let item_count = self.items();
        let rows = SCORES_AT_A_TIME.div_ceil(item_count);
        let queries = scorer.node_output(self.query_node).chunks(rows * self.width);
        for (queries, items) in queries.zip(batch.items.chunks(rows)) {
            let scores = self.products.compute(queries, &self.vectors, self.width);
            for (scores, item) in scores.chunks_exact(item_count).zip(items) {
                let index = self.indices.get(item);
                let own = scores[*index.ok_or("the data changed while it was read; try again")?];
                let (higher, lower) = scores.iter().fold((0, 0), |(higher, lower), &score| {
                    (higher + u32::from(score > own), lower + u32::from(score < own))
                });
                ranks.push(Rank { higher, tied: item_count as u32 - higher - lower });
            }
        }
        Ok(())
    }
}

/// Refuses to rank this many items for this many records.
fn check_size(records: u64, items: usize, width: usize) -> Result<(), String> {
    if records.saturating_mul(items as u64) > MAX_PAIRS {
        return Err(format!(
            "the first {records} records and {items} items are more than the 10^12 pairs that \
             recall at K scores; evaluate a sample of the records, or pass {NO_RECALL}"
        ));
    }
    if items * width > MAX_ITEM_VALUES {
        return Err(format!(
            "the vectors of the first {items} items take more than the 1 GiB that recall at K may \
             use; evaluate with fewer items, or pass {NO_RECALL}"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tied_items_share_the_places_that_are_left() {
        let chances =
            [2, 3, 5, 6, 7].map(|cutoff| Rank { higher: 2, tied: 4 }.chance_within(cutoff));
        assert_eq!(chances, [0.0, 0.25, 0.75, 1.0, 1.0]);
    }

    #[test]
    fn too_many_pairs_or_too_wide_items_are_refused() {
        assert_eq!(check_size(1_000_000, 1_000_000, 256), Ok(()));
        assert!(check_size(1_000_001, 1_000_000, 32).unwrap_err().contains("10^12 pairs"));
        assert!(check_size(300_000, 300_000, 1024).unwrap_err().contains("1 GiB"));
    }
}
