//! Scores the test data with the weights that the shards hold.

use outrigger_pserver::Client;

use crate::batch_source::BatchSource;
use crate::data::Position;
use crate::engine::{Engine, RoutedBatch};
use crate::error::{Error, Result};
use crate::metrics::{Metrics, MetricsAccumulator};

/// Scores every sample that `source` yields, and returns the metrics over all of them.
pub(crate) fn evaluate(
    client: &mut Client,
    engine: &mut Engine<'_>,
    mut source: BatchSource<'_>,
) -> Result<Metrics> {
    let loss = engine.graph.loss;
    let mut accumulator = MetricsAccumulator::new(loss);
    let mut weights = Vec::new();
    source.with_batches(vec![Position::default()], |batches| {
        let (mut batch, mut next) = (RoutedBatch::default(), RoutedBatch::default());
        batch.take_next(batches, client)?;
        engine.start_scoring_pull(client, &mut batch, true)?;
        while batch.rows() > 0 {
            next.take_next(batches, client)?;
            if next.rows() > 0 {
                engine.start_scoring_pull(client, &mut next, false)?;
            }
            let outputs = engine.score(client, &batch, &mut weights)?;
            for sample in loss.samples(outputs, &batch.prepared.batch) {
                if !sample.outputs.iter().all(|output| output.is_finite()) {
                    return Err(Error::NonFiniteScore { record: accumulator.samples() + 1 });
                }
                accumulator.add(sample);
            }
            std::mem::swap(&mut batch, &mut next);
        }
        Ok(accumulator.metrics())
    })
}
