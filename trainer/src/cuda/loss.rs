//! Each sample's loss, and its gradient with respect to the graph's output.

use std::ops::Range;

use super::api::{AsyncCopy, Buffer, Context, Label, SoftmaxPartial, Span};
use super::device::{Device, UploadBuffer};
use crate::data::Batch;
use crate::error::Result;
use crate::model::Loss;

/// The number of threads that share a row of logits.
const LANES: usize = 64;

/// Computes the loss and its gradient on a GPU, and downloads each sample's loss.
pub(super) struct LossLayer {
    loss: Loss,
    labels: Vec<Label>,
    device_labels: UploadBuffer<Label>,
    /// For a softmax, each lane's partial result.
    partials: Buffer<SoftmaxPartial>,
    /// For a softmax, the logarithm of each row's sum of `exp(logit)`.
    normalizers: Buffer<f64>,
    losses: Buffer<f64>,
    loss_download: AsyncCopy,
}

impl LossLayer {
    pub fn new(loss: Loss, context: Context) -> Result<Self> {
        Ok(Self {
            loss,
            labels: Vec::new(),
            device_labels: UploadBuffer::new(context)?,
            partials: Buffer::new(context),
            normalizers: Buffer::new(context),
            losses: Buffer::new(context),
            loss_download: AsyncCopy::new(context)?,
        })
    }

    /// Overwrites `gradient`, and starts to download the losses.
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
        let (labels, losses) =
            (self.device_labels.set(device, &self.labels)?, self.losses.resize(rows)?);
        match self.loss {
            Loss::SquaredError => kernels.squared_error(rows, gradient, losses, outputs, labels)?,
            Loss::Logistic => kernels.logistic(rows, gradient, losses, outputs, labels)?,
            Loss::Softmax | Loss::InBatch => {
                let classes = outputs.len() / rows;
                let lanes = classes.min(LANES);
                let (partials, normalizers) =
                    (self.partials.resize(rows * lanes)?, self.normalizers.resize(rows)?);
                kernels.softmax_lanes(partials.len(), partials, outputs, classes, lanes)?;
                kernels.softmax_rows(
                    rows,
                    normalizers,
                    losses,
                    partials,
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
        self.loss_download.download(&device.compute, losses)
    }

    /// Waits for the download that `differentiate` started, and returns each sample's loss.
    pub fn losses(&mut self) -> Result<&[f64]> {
        self.loss_download.downloaded()
    }
}
