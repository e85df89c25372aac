//! Each sample's loss, and its gradient with respect to the graph's output.

use std::ops::Range;

use super::api::{Buffer, Context, Label, Lane, Moment, Span};
use super::device::{Device, Mirror};
use crate::data::Batch;
use crate::error::Result;
use crate::model::Loss;

/// The threads that share a row of logits.
const LANES: usize = 64;

pub(super) struct LossLayer {
    loss: Loss,
    labels: Vec<Label>,
    mirror: Mirror<Label>,
    moments: Buffer<Moment>,
    normalizers: Buffer<f64>,
    losses: Buffer<f64>,
    lane: Lane,
}

impl LossLayer {
    pub fn new(loss: Loss, context: Context) -> Result<Self> {
        Ok(Self {
            loss,
            labels: Vec::new(),
            mirror: Mirror::new(context)?,
            moments: Buffer::new(context),
            normalizers: Buffer::new(context),
            losses: Buffer::new(context),
            lane: Lane::new(context)?,
        })
    }

    /// Overwrites `gradient`, and starts the losses on their way to the host.
    pub fn differentiate(
        &mut self,
        device: &Device,
        batch: &Batch,
        share: Range<usize>,
        outputs: Span<'_, f32>,
        gradient: Span<'_, f32>,
    ) -> Result<()> {
        let (rows, kernels) = (share.len(), device.kernels());
        self.labels.clear();
        self.labels.extend(share.map(|row| {
            let (value, weight) = self.loss.label_and_weight(batch, row);
            Label { value, weight }
        }));
        let (labels, losses) = (self.mirror.set(device, &self.labels)?, self.losses.take(rows)?);
        match self.loss {
            Loss::SquaredError => kernels.squared_error(rows, gradient, losses, outputs, labels)?,
            Loss::Logistic => kernels.logistic(rows, gradient, losses, outputs, labels)?,
            Loss::Softmax | Loss::InBatch => {
                let classes = outputs.len() / rows;
                let lanes = classes.min(LANES);
                let (moments, normalizers) =
                    (self.moments.take(rows * lanes)?, self.normalizers.take(rows)?);
                kernels.softmax_lanes(moments.len(), moments, outputs, classes, lanes)?;
                kernels.softmax_rows(
                    rows,
                    normalizers,
                    losses,
                    moments,
                    outputs,
                    labels,
                    classes,
                    lanes,
                )?;
                kernels.softmax_back(
                    outputs.len(),
                    gradient,
                    normalizers,
                    outputs,
                    labels,
                    classes,
                )?;
            }
        }
        self.lane.download(&device.compute, losses)
    }

    pub fn losses(&mut self) -> Result<&[f64]> {
        self.lane.downloaded()
    }
}
