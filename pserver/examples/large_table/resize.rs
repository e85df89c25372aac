//! Times the moves of a large table to other numbers of pservers, each beside a plain restart.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::processes::{Server, Trainer};
use super::{BATCH, PERIOD, ROW_BYTES, Result, keys_of, scramble};

/// The table changes for this many periods, so that its row files hold outdated rows too.
const STEADY_PERIODS: u64 = 10;

/// `counts` has the number of pservers at the start, and after each move.
pub fn measure(rows: u64, folder: &Path, counts: &[usize]) -> Result<()> {
    let start_job = |count: usize| {
        let start =
            |index| Server::start("127.0.0.1:0", &folder.join(format!("pserver-{index}")), count);
        let servers = (0..count).map(start).collect::<Result<Vec<_>>>()?;
        Ok::<_, Box<dyn std::error::Error>>((Trainer::join(&servers, Duration::ZERO)?, servers))
    };
    let (mut trainer, mut servers) = start_job(counts[0])?;
    trainer.train("growing", 0..rows / BATCH, |index| index)?;
    let steps = STEADY_PERIODS * PERIOD - rows / BATCH % PERIOD;
    trainer.train("steady", 0..steps, |index| scramble(!index) % rows)?;
    trainer.client.wait_until_saved()?;
    let sample =
        Vec::from_iter((0..rows / BATCH).step_by(97).flat_map(|step| keys_of(step, |it| it)));
    let expected = trainer.weights_of(&sample)?;

    for &[from, to] in counts.array_windows() {
        let mut times = [0.0; 2];
        for (time, count) in times.iter_mut().zip([from, to]) {
            drop((trainer, servers));
            let start = Instant::now();
            (trainer, servers) = start_job(count)?;
            trainer.weights_of(&sample[..1])?;
            *time = start.elapsed().as_secs_f64();
            if trainer.weights_of(&sample)? != expected {
                return Err(format!("the weights have changed on {count} pservers").into());
            }
        }
        let peak = servers.iter().map(|server| server.memory("VmHWM:")).sum::<Result<u64>>()?;
        let [load, resize] = times;
        println!(
            "{from} to {to} pservers: {resize:.2} s, or {:.1} times a restart's {load:.2} s; memory peaks at {:.0}% of the rows' size",
            resize / load,
            100.0 * peak as f64 / (rows * ROW_BYTES) as f64
        );
    }
    drop((trainer, servers));
    Ok(fs::remove_dir_all(folder)?)
}
