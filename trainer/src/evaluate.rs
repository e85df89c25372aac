//! Scores the test data with the weights that the shards hold.

use outrigger_pserver::Client;

use crate::batch_source::BatchSource;
use crate::data::Position;
use crate::engine::Engine;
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
    source.with_batches(Position::default(), |batches| {
        loop {
            let prepared = batches.next_batch()?;
            if prepared.batch.rows() == 0 {
                return Ok(accumulator.metrics());
            }
            let outputs = engine.score(client, prepared, &mut weights)?;
            for sample in loss.samples(outputs, &prepared.batch) {
                if !sample.outputs.iter().all(|output| output.is_finite()) {
                    return Err(Error::NonFiniteScore { record: accumulator.samples() + 1 });
                }
                accumulator.add(sample);
            }
        }
    })
}
