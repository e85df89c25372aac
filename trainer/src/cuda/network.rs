//! Shares a batch among the GPUs, and adds up their gradients in the order of `--gpu_id`.
//!
//! One thread queues a whole step, node by node on every GPU, and only then waits. A table's
//! gradient leaves on a second stream as soon as its last layer is done, while earlier ones compute.

use std::mem;

use outrigger_pserver::BufMut;

use super::api::{Buffer, Lane};
use super::replica::Replica;
use crate::backend::{Backend, Offer, Work};
use crate::error::Result;
use crate::model::{Graph, Op};
use crate::options::Gpus;

pub(crate) struct Network<'a> {
    graph: &'a Graph,
    /// For each node, the tables that no earlier one uses.
    completed_by: Vec<Vec<usize>>,
    /// Each table's way from the first GPU to the host.
    departures: Vec<Lane>,
    /// Where another GPU's gradient lands on the first.
    inbox: Buffer<f32>,
    outputs: Vec<f32>,
    pub(super) replicas: Vec<Replica<'a>>,
    /// How many of them have rows of this batch.
    active: usize,
}

impl<'a> Network<'a> {
    pub fn new(graph: &'a Graph, gpus: &Gpus) -> Result<Self> {
        super::check(gpus)?;
        let replicas = gpus.ids.iter().map(|&id| Replica::new(graph, id, gpus.uses_tf32));
        let replicas = replicas.collect::<Result<Vec<_>>>()?;
        let contexts: Vec<_> = replicas.iter().map(|replica| replica.device.context).collect();
        let mut names = Vec::new();
        for context in &contexts {
            contexts.iter().try_for_each(|&peer| context.link_to(peer))?;
            names.push(format!("GPU {} ({})", context.id, context.name()?));
        }
        let precision = if gpus.uses_tf32 { "TF32" } else { "f32" };
        tracing::info!("the layers run on {}, with products in {precision}", names.join(", "));

        let mut is_used = vec![false; graph.parameters.len()];
        let completed_by = graph.nodes.iter().map(|node| {
            node.op.parameters().filter(|&table| !mem::replace(&mut is_used[table], true)).collect()
        });
        Ok(Self {
            graph,
            completed_by: completed_by.collect(),
            departures: graph
                .parameters
                .iter()
                .map(|_| Lane::new(contexts[0]))
                .collect::<Result<_>>()?,
            inbox: Buffer::new(contexts[0]),
            outputs: Vec::new(),
            replicas,
            active: 0,
        })
    }

    fn each(&mut self, queue: impl FnMut(&mut Replica<'a>) -> Result<()>) -> Result<()> {
        self.replicas[..self.active].iter_mut().try_for_each(queue)
    }

    pub(super) fn reset(&mut self, work: Work<'_>, learns: bool) -> Result<()> {
        let rows = work.batch.rows();
        self.active = self.replicas.len().min(rows);
        for (index, replica) in self.replicas[..self.active].iter_mut().enumerate() {
            let share = rows * index / self.active..rows * (index + 1) / self.active;
            replica.reset(work, share, learns)?;
        }
        Ok(())
    }

    /// The weights travel while the host stages the batch.
    pub(super) fn load(&mut self, work: Work<'_>) -> Result<()> {
        self.each(|replica| replica.load_weights(work))?;
        self.each(|replica| replica.load_batch(work))
    }

    pub(super) fn forward(&mut self, work: Work<'_>) -> Result<()> {
        for (index, node) in self.graph.nodes.iter().enumerate() {
            if let Op::AllPairs(dot) = node.op {
                self.gather_items(dot.inputs[1])?;
            }
            self.each(|replica| replica.forward(work, index))?;
        }
        Ok(())
    }

    /// Calls `completed` with each table once all that adds to its gradient is queued.
    pub(super) fn backward(
        &mut self,
        work: Work<'_>,
        mut completed: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.each(|replica| replica.differentiate_loss(work))?;
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            self.each(|replica| replica.backward(work, index))?;
            if let Op::AllPairs(dot) = node.op {
                self.scatter_items(dot.inputs[1])?;
            }
            for place in 0..self.completed_by[index].len() {
                completed(self, self.completed_by[index][place])?;
            }
        }
        Ok(())
    }

    /// Added up in the order of the batch.
    pub(super) fn loss(&mut self) -> Result<f64> {
        let add = |sum, replica: &mut Replica<'_>| {
            Ok(replica.loss.losses()?.iter().fold(sum, |sum, loss| sum + loss))
        };
        self.replicas[..self.active].iter_mut().try_fold(0.0, add)
    }

    /// Leaves every GPU idle whatever happens, so that the next step finds nothing of this one.
    pub(super) fn step<T>(&mut self, queue: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = queue(self);
        let finished = self.each(Replica::finish);
        outcome.and_then(|value| finished.map(|()| value))
    }

    /// Every sample meets every item, whichever GPU has it.
    fn gather_items(&self, node: usize) -> Result<()> {
        let (replicas, width) =
            (&self.replicas[..self.active], self.graph.nodes[node].form.width());
        for Replica { items, device, .. } in replicas {
            for Replica { nodes, share, device: owner, .. } in replicas {
                let place = items.values().slice(share.start * width..share.end * width);
                device.compute.fetch(place, &owner.compute, nodes[node].values())?;
            }
        }
        Ok(())
    }

    /// Gives each GPU what all have learnt about its own items.
    fn scatter_items(&mut self, node: usize) -> Result<()> {
        let (replicas, width) =
            (&mut self.replicas[..self.active], self.graph.nodes[node].form.width());
        if !replicas[0].items.learns() {
            return Ok(());
        }
        for Replica { inbox, share, .. } in &mut *replicas {
            inbox.take(share.len() * width)?;
        }
        for Replica { nodes, share, inbox, device, .. } in &*replicas {
            for Replica { items, device: owner, .. } in &*replicas {
                let part =
                    items.gradient(&owner.compute)?.slice(share.start * width..share.end * width);
                device.compute.fetch(inbox.span(), &owner.compute, part)?;
                nodes[node]
                    .learn(|sum| device.kernels().scale(part.len(), sum, inbox.span(), 1.0))?;
            }
        }
        Ok(())
    }

    fn send_off(&mut self, table: usize, buffer: BufMut) -> Result<()> {
        let Replica { parameters, device, .. } = &self.replicas[0];
        let (stream, total) = (&device.transfer, parameters[table].gradient(&device.compute)?);
        stream.follow(&device.compute)?;
        for Replica { parameters, device: owner, .. } in &self.replicas[1..self.active] {
            let inbox = self.inbox.take(total.len())?;
            stream.fetch(inbox, &owner.compute, parameters[table].gradient(&owner.compute)?)?;
            device.module.on(stream).scale(total.len(), total.added_to(), inbox, 1.0)?;
        }
        self.departures[table].download_pooled(stream, total, buffer)
    }
}

impl Backend for Network<'_> {
    fn outputs(&mut self, work: Work<'_>) -> Result<&[f32]> {
        let output = self.graph.output;
        self.step(|network| {
            network.reset(work, false)?;
            network.load(work)?;
            network.forward(work)?;
            network.each(|it| it.lane.download(&it.device.compute, it.nodes[output].values()))
        })?;
        self.outputs.clear();
        for replica in &mut self.replicas[..self.active] {
            self.outputs.extend_from_slice(replica.lane.downloaded()?);
        }
        Ok(&self.outputs)
    }

    fn gradients(
        &mut self,
        work: Work<'_>,
        gradients: &mut [BufMut],
        offer: &mut Offer<'_>,
    ) -> Result<f64> {
        self.step(|network| {
            network.reset(work, true)?;
            network.load(work)?;
            network.forward(work)?;
            network.backward(work, |network, table| {
                network.send_off(table, mem::take(&mut gradients[table]))
            })?;
            for &table in network.completed_by.iter().rev().flatten() {
                gradients[table] = network.departures[table].landed()?;
                offer(table, &mut gradients[table])?;
            }
            network.loss()
        })
    }
}
