//! Scores the test data with the weights that the shards hold.

use outrigger_pserver::Client;

use crate::data::{Position, Sampler};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::metrics::{Metrics, Scorecard};

pub(crate) fn evaluate(
    client: &mut Client,
    engine: &mut Engine<'_>,
    mut sampler: Sampler<'_>,
    batch_size: usize,
) -> Result<Metrics> {
    let loss = engine.graph.loss;
    let mut scorecard = Scorecard::new(loss);
    let (mut position, mut weights) = (Position::default(), Vec::new());
    loop {
        sampler.fill(&mut engine.batch, batch_size, &mut position)?;
        if engine.batch.rows() == 0 {
            return Ok(scorecard.metrics());
        }
        let (outputs, batch) = engine.score(client, &mut weights)?;
        for sample in loss.samples(outputs, batch) {
            if !sample.outputs.iter().all(|output| output.is_finite()) {
                return Err(Error::NonFiniteScore { record: scorecard.samples() + 1 });
            }
            scorecard.add(sample);
        }
    }
}
