//! Shares a batch among the GPUs, and adds up their gradients in the order in which the GPUs were
//! listed.
//!
//! One thread queues a whole step, node by node on every GPU, and only then waits. A table's
//! gradient is downloaded on a second stream as soon as it is complete, while the backward pass of
//! earlier layers goes on.

use std::mem;

use outrigger_pserver::BufMut;

use super::api::{AsyncCopy, Buffer};
use super::replica::Replica;
use super::{peers, platform};
use crate::backend::{Backend, BackendInputs, GradientCallback};
use crate::error::Result;
use crate::model::{Graph, Op};
use crate::options::Gpus;
use crate::platform::Platform;

/// The CUDA back end: a replica of the model on each GPU.
pub(crate) struct Network<'a> {
    graph: &'a Graph,
    pub platform: Platform,
    /// For each node, the tables that no earlier node uses. Their gradients are complete after this
    /// node's backward pass.
    tables_completed_by: Vec<Vec<usize>>,
    /// For each table, the copy of its gradient from the first GPU to the host.
    gradient_downloads: Vec<AsyncCopy>,
    /// A buffer on the first GPU that receives another GPU's gradient.
    peer_gradient: Buffer<f32>,
    outputs: Vec<f32>,
    pub(super) replicas: Vec<Replica<'a>>,
    /// The number of replicas that have rows of the current batch.
    active_replicas: usize,
}

impl<'a> Network<'a> {
    pub fn new(graph: &'a Graph, gpus: &Gpus) -> Result<Self> {
        super::check(gpus)?;
        let replicas = gpus.ids.iter().map(|&id| Replica::new(graph, id, gpus.uses_tf32));
        let replicas = replicas.collect::<Result<Vec<_>>>()?;
        let contexts: Vec<_> = replicas.iter().map(|replica| replica.device.context).collect();
        let mut devices = Vec::from_iter(replicas.iter().map(|replica| &replica.device));
        devices.sort_by_key(|device| device.context.id);
        devices.dedup_by_key(|device| device.context.id);
        for (index, device) in devices.iter().enumerate() {
            devices[..index].iter().try_for_each(|earlier| peers::connect(earlier, device))?;
        }
        let platform = platform::describe(&contexts, gpus.uses_tf32, devices[0].has_dnn())?;
        let ids = Vec::from_iter(gpus.ids.iter().map(u32::to_string)).join(",");
        tracing::info!("the layers run on GPU {ids}, with {platform}");

        let mut is_used = vec![false; graph.parameters.len()];
        let mut tables_completed_by = Vec::new();
        for node in &graph.nodes {
            let mut tables = Vec::new();
            for table in node.op.parameters() {
                if !is_used[table] {
                    is_used[table] = true;
                    tables.push(table);
                }
            }
            tables_completed_by.push(tables);
        }
        Ok(Self {
            graph,
            platform,
            tables_completed_by,
            gradient_downloads: graph
                .parameters
                .iter()
                .map(|_| AsyncCopy::new(contexts[0]))
                .collect::<Result<_>>()?,
            peer_gradient: Buffer::new(contexts[0]),
            outputs: Vec::new(),
            replicas,
            active_replicas: 0,
        })
    }

    fn for_each_active(&mut self, queue: impl FnMut(&mut Replica<'a>) -> Result<()>) -> Result<()> {
        self.replicas[..self.active_replicas].iter_mut().try_for_each(queue)
    }

    /// Shares the batch's rows among the replicas, and sizes their tensors.
    pub(super) fn reset(&mut self, inputs: BackendInputs<'_>, needs_gradient: bool) -> Result<()> {
        let rows = inputs.batch.rows();
        self.active_replicas = self.replicas.len().min(rows);
        for (index, replica) in self.replicas[..self.active_replicas].iter_mut().enumerate() {
            let share =
                rows * index / self.active_replicas..rows * (index + 1) / self.active_replicas;
            replica.reset(inputs, share, needs_gradient)?;
        }
        Ok(())
    }

    /// Uploads the batch and then the weights, since the first layer needs only a few of those.
    pub(super) fn load(&mut self, inputs: BackendInputs<'_>) -> Result<()> {
        self.for_each_active(|replica| replica.load_batch(inputs))?;
        self.for_each_active(|replica| replica.load_weights(inputs))
    }

    pub(super) fn forward(&mut self, inputs: BackendInputs<'_>) -> Result<()> {
        for (index, node) in self.graph.nodes.iter().enumerate() {
            if let Op::AllPairs(dot) = node.op {
                self.gather_items(dot.inputs[1])?;
            }
            self.for_each_active(|replica| replica.forward(inputs, index))?;
        }
        Ok(())
    }

    /// Queues the backward pass. Calls `on_complete` with each table once all the work on its
    /// gradient is queued.
    pub(super) fn backward(
        &mut self,
        inputs: BackendInputs<'_>,
        mut on_complete: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.for_each_active(|replica| replica.differentiate_loss(inputs))?;
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            self.for_each_active(|replica| replica.backward(inputs, index))?;
            if let Op::AllPairs(dot) = node.op {
                self.scatter_items(dot.inputs[1])?;
            }
            for position in 0..self.tables_completed_by[index].len() {
                on_complete(self, self.tables_completed_by[index][position])?;
            }
        }
        Ok(())
    }

    /// Returns the sum of the samples' losses, added up in the order of the batch.
    pub(super) fn loss(&mut self) -> Result<f64> {
        let add = |sum, replica: &mut Replica<'_>| {
            Ok(replica.loss.losses()?.iter().fold(sum, |sum, loss| sum + loss))
        };
        self.replicas[..self.active_replicas].iter_mut().try_fold(0.0, add)
    }

    /// Runs `queue`, and then waits until every GPU is idle, even after a failure. No work of this
    /// step is then left over for the next.
    pub(super) fn step<T>(&mut self, queue: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = queue(self);
        let finished = self.for_each_active(Replica::finish);
        let value = outcome?;
        finished?;
        Ok(value)
    }

    /// For an in-batch loss, gives every GPU the item vectors of the whole batch (an all-gather).
    fn gather_items(&self, node: usize) -> Result<()> {
        let (replicas, width) =
            (&self.replicas[..self.active_replicas], self.graph.nodes[node].form.width());
        for Replica { items, device, .. } in replicas {
            for Replica { nodes, share, device: owner, .. } in replicas {
                let target = items.values().slice(share.start * width..share.end * width);
                device.compute.copy_from(target, &owner.compute, nodes[node].values())?;
            }
        }
        Ok(())
    }

    /// For an in-batch loss, gives each GPU the gradient of its own items, summed over all GPUs (a
    /// reduce-scatter).
    fn scatter_items(&mut self, node: usize) -> Result<()> {
        let (replicas, width) =
            (&mut self.replicas[..self.active_replicas], self.graph.nodes[node].form.width());
        if !replicas[0].items.needs_gradient() {
            return Ok(());
        }
        for Replica { peer_gradient, share, .. } in &mut *replicas {
            peer_gradient.resize(share.len() * width)?;
        }
        for Replica { nodes, share, peer_gradient, device, .. } in &*replicas {
            for Replica { items, device: owner, .. } in &*replicas {
                let part =
                    items.gradient(&owner.compute)?.slice(share.start * width..share.end * width);
                device.compute.copy_from(peer_gradient.span(), &owner.compute, part)?;
                nodes[node].add_gradient(|sum| {
                    device.kernels().scale(part.len(), sum, peer_gradient.span(), 1.0)
                })?;
            }
        }
        Ok(())
    }

    /// Adds up a table's gradients on the first GPU, and starts to download the sum into `buffer`.
    fn download_gradient(&mut self, table: usize, buffer: BufMut) -> Result<()> {
        let Replica { parameters, device, .. } = &self.replicas[0];
        let (stream, total) = (&device.transfer, parameters[table].gradient(&device.compute)?);
        stream.wait_for_stream(&device.compute)?;
        for Replica { parameters, device: owner, .. } in &self.replicas[1..self.active_replicas] {
            let peer_gradient = self.peer_gradient.resize(total.len())?;
            stream.copy_from(
                peer_gradient,
                &owner.compute,
                parameters[table].gradient(&owner.compute)?,
            )?;
            device.module.on(stream).scale(total.len(), total.added_to(), peer_gradient, 1.0)?;
        }
        self.gradient_downloads[table].download_pooled(stream, total, buffer)
    }
}

impl Backend for Network<'_> {
    fn outputs(&mut self, inputs: BackendInputs<'_>) -> Result<&[f32]> {
        let output = self.graph.output;
        self.step(|network| {
            network.reset(inputs, false)?;
            network.load(inputs)?;
            network.forward(inputs)?;
            network.for_each_active(|replica| {
                replica
                    .output_download
                    .download(&replica.device.compute, replica.nodes[output].values())
            })
        })?;
        self.outputs.clear();
        for replica in &mut self.replicas[..self.active_replicas] {
            self.outputs.extend_from_slice(replica.output_download.downloaded()?);
        }
        Ok(&self.outputs)
    }

    fn gradients(
        &mut self,
        inputs: BackendInputs<'_>,
        gradients: &mut [BufMut],
        on_gradient: &mut GradientCallback<'_>,
    ) -> Result<f64> {
        self.step(|network| {
            network.reset(inputs, true)?;
            network.load(inputs)?;
            network.forward(inputs)?;
            network.backward(inputs, |network, table| {
                network.download_gradient(table, mem::take(&mut gradients[table]))
            })?;
            for &table in network.tables_completed_by.iter().rev().flatten() {
                gradients[table] = network.gradient_downloads[table].downloaded_pooled()?;
                on_gradient(table, &mut gradients[table])?;
            }
            network.loss()
        })
    }
}
