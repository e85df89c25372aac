//! Sends an earlier job's tables in a new job's first steps.

use super::{Client, Gradient, PushPart};
use crate::checkpoint::WarmStartPart;
use crate::wire::StepKind;
use crate::{Error, WarmStart};

impl Client {
    /// Takes what is left of the job's first steps, which carry an earlier job's tables over, and
    /// gives their number. They count as no updates, so schedules begin anew.
    ///
    /// Every rank calls it after each [`join`](Self::join) and [`resume`](Self::resume). If a file
    /// turns out damaged, this ends the job; once the file is restored, the job can be started again.
    pub fn warm_start(&mut self, earlier: &WarmStart) -> Result<u64, Error> {
        let (job, next_step) = {
            let driver = self.driver.enter();
            (driver.session.job()?.clone(), driver.session.step())
        };
        let mut source = earlier.source(&job, self.rank)?;
        for step in next_step..source.steps() {
            let parts = match source.read(step) {
                Ok(parts) => parts,
                Err(error) => {
                    let (severity, cause) = (error.severity(), error.to_string());
                    self.abort_with(&mut self.driver.enter(), severity, error.kind(), &cause);
                    return Err(error);
                }
            };
            let parts = parts.into_iter().map(|part| self.arrange_by_shard(part));
            self.close_step(StepKind::Load, &parts.collect::<Result<Vec<_>, _>>()?, 0, Vec::new)?;
        }
        Ok(source.steps())
    }

    /// Puts a part's values into a buffer of the pool, with its rows in the order of their shards.
    fn arrange_by_shard(&self, part: WarmStartPart) -> Result<PushPart, Error> {
        let WarmStartPart { table, content, updates, keys, values } = part;
        let gradient = match keys {
            None => Gradient::Dense(table, self.pool.copy(&values)?),
            Some(keys) => {
                let (width, keys) = ((values.len() / keys.len().max(1)).max(1), self.route(&keys)?);
                let mut by_shard = self.pool.take(4 * width * keys.len())?;
                let targets = by_shard.as_mut_slice::<f32>();
                for (&slot, row) in keys.slots().iter().zip(values.chunks_exact(width)) {
                    targets[slot as usize * width..][..width].copy_from_slice(row);
                }
                Gradient::Rows(table, keys, by_shard.freeze())
            }
        };
        Ok(PushPart { gradient, content, updates: Some(updates) })
    }
}
