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
    /// turns out damaged, it ends the job; once that is restored, the job can be started again.
    pub fn warm_start(&mut self, earlier: &WarmStart) -> Result<u64, Error> {
        let (job, next_step) = {
            let driver = self.driver.enter();
            (driver.session.job()?.clone(), driver.session.step())
        };
        let mut source = earlier.source(&job, self.rank)?;
        for step in next_step..source.steps() {
            let carried =
                source.read(step).inspect_err(|it| self.abort(it.severity(), &it.to_string()))?;
            let push_parts = carried.into_iter().map(|carried| self.pack(carried));
            let push_parts = push_parts.collect::<Result<Vec<_>, _>>()?;
            self.close_step(StepKind::Load, &push_parts, 0, Vec::new)?;
        }
        Ok(source.steps())
    }

    fn pack(&self, carried: WarmStartPart) -> Result<PushPart, Error> {
        let WarmStartPart { table, content, updates, keys, values } = carried;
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
