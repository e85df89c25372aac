//! Scores the test data with the weights that the shards hold. Pulling changes nothing there.

use outrigger_pserver::Client;

use crate::cpu::{Inputs, Network};
use crate::data::{Batch, Position, Sampler};
use crate::error::{Error, Result};
use crate::metrics::{Metrics, Scorecard};
use crate::model::Graph;
use crate::steps::pull;

pub(crate) fn evaluate(
    client: &mut Client,
    graph: &Graph,
    mut sampler: Sampler<'_>,
    batch_size: usize,
) -> Result<Metrics> {
    let sparse =
        || (0..graph.parameters.len()).filter(|&table| graph.parameters[table].is_sparse());
    let no_keys = client.route(&[])?;
    let mut weights = pull(client, graph, &no_keys, 0..graph.parameters.len())?.values;

    let mut network = Network::new(graph);
    let mut scorecard = Scorecard::new(graph.loss);
    let (mut batch, mut position) = (Batch::default(), Position::default());
    loop {
        sampler.fill(&mut batch, batch_size, &mut position)?;
        if batch.rows() == 0 {
            return Ok(scorecard.metrics());
        }
        let keys = client.route(&batch.keys)?;
        for (table, rows) in sparse().zip(pull(client, graph, &keys, sparse())?.values) {
            weights[table] = rows;
        }
        let parameters: Vec<&[f32]> = weights.iter().map(|values| values.as_slice()).collect();
        let logits =
            network.forward(Inputs { batch: &batch, parameters: &parameters, slots: keys.slots() });
        for (logits, &label) in logits.chunks_exact(graph.logits()).zip(&batch.labels) {
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(Error::NonFiniteScore { record: scorecard.samples() + 1 });
            }
            scorecard.add(logits, label as u32);
        }
    }
}
