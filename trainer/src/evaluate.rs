//! Scores the test data with the weights that the shards hold.

use outrigger_pserver::Client;

use crate::data::{Position, Sampler};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::metrics::{Metrics, MetricsAccumulator};

/// Scores every sample that `sampler` yields, and returns the metrics over all of them.
pub(crate) fn evaluate(
    client: &mut Client,
    engine: &mut Engine<'_>,
    mut sampler: Sampler<'_>,
    batch_size: usize,
) -> Result<Metrics> {
    let loss = engine.graph.loss;
    let mut accumulator = MetricsAccumulator::new(loss);
    let (mut position, mut weights) = (Position::default(), Vec::new());
    loop {
        sampler.fill(&mut engine.batch, batch_size, &mut position)?;
        if engine.batch.rows() == 0 {
            return Ok(accumulator.metrics());
        }
        let (outputs, batch) = engine.score(client, &mut weights)?;
        for sample in loss.samples(outputs, batch) {
            if !sample.outputs.iter().all(|output| output.is_finite()) {
                return Err(Error::NonFiniteScore { record: accumulator.samples() + 1 });
            }
            accumulator.add(sample);
        }
    }
}
