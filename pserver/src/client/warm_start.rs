//! Sends an earlier job's tables in a new job's first steps.

use super::{Client, Step, Write};
use crate::checkpoint::WarmStartPart;
use crate::{Error, StepKind, WarmStart};

impl Client {
    /// Takes what is left of the job's first steps, which carry an earlier job's tables over, and
    /// gives their number. They count as no updates, so schedules begin anew.
    ///
    /// Every client calls it once after each [`join`](Self::join) and [`resume`](Self::resume). If a file
    /// turns out damaged, this ends the job; once the file is restored, the job can be started again.
    pub fn warm_start(&mut self, earlier: &WarmStart) -> Result<u64, Error> {
        let (job, next_step) = {
            let driver = self.driver.enter();
            (driver.session.job()?.clone(), driver.session.step())
        };
        let sources = self.ranks().map(|rank| earlier.source(&job, rank));
        let mut sources = sources.collect::<Result<Vec<_>, _>>()?;
        let steps = sources[0].steps();
        for step in next_step..steps {
            for source in &mut sources {
                match source.read(step) {
                    Ok(parts) => self.load_parts(parts)?,
                    Err(error) => {
                        let (severity, cause) = (error.severity(), error.to_string());
                        self.abort_with(&mut self.driver.enter(), severity, error.kind(), &cause);
                        return Err(error);
                    }
                }
            }
        }
        Ok(steps)
    }

    fn load_parts(&mut self, parts: Vec<WarmStartPart>) -> Result<(), Error> {
        let mut step = Step::new(StepKind::Load);
        for WarmStartPart { table, content, updates, initializer, keys, values } in parts {
            if initializer.is_some() {
                step.writes.push(Write::Reset { table, clear: false, initializer });
            }
            let values = self.arrange(table, keys.as_deref(), &values)?;
            step.writes.push(Write::Values { values, content, updates: Some(updates) });
        }
        self.push_step(&step, Vec::new)
    }
}
