//! The measured job's trainer, and its pserver processes.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use outrigger_pserver::{
    Client, ClientOptions, Gradient, Init, Job, Optimizer, Period, Pserver, SERVICE, Shape, Table,
    Want,
};
use outrigger_transport::{Options, TransportKind};

use super::{BATCH, PERIOD, Result, WIDTH, keys_of};

fn network() -> Result<Options> {
    Ok(Options::new(TransportKind::Tcp.open()?, SERVICE))
}

/// Runs one of `pservers`, as `launch` would.
pub fn serve(address: &str, save_dir: &Path, pservers: usize) -> Result<()> {
    let mut pserver = Pserver::bind(&address.parse()?, 1, save_dir, &network()?)?;
    pserver.share_directory(save_dir.parent().ok_or("no job's folder")?);
    pserver.expect_shards(pservers);
    println!("{}", pserver.addresses()[0]);
    Ok(pserver.run().map(drop)?)
}

/// The one trainer of the measured job. It takes a step at most once in `min_step_time`.
pub struct Trainer {
    pub client: Client,
    min_step_time: Duration,
}

impl Trainer {
    /// Connects to the pservers, and starts the job or resumes it from its last checkpoint.
    pub fn join(servers: &[Server], min_step_time: Duration) -> Result<Self> {
        let optimizer = Optimizer::Adagrad { rate: 0.1, epsilon: 1e-6, initial_accumulator: 0.1 };
        let shape = Shape::Sparse { width: WIDTH as u32, rows: None };
        let mut job =
            Job::new(1, vec![Table::new("table", shape, Init::Normal { std: 0.01 }, optimizer)]);
        job.checkpoint_period = Period::Exactly(PERIOD);
        let addresses = servers.iter().map(|server| server.address.parse());
        let options = ClientOptions::new(addresses.collect::<std::result::Result<_, _>>()?, 0);
        let mut client = Client::connect(&options, &network()?)?;
        client.join(&job)?;
        Ok(Self { client, min_step_time })
    }

    /// These keys' weights in order, once the pserver has applied every step so far.
    pub fn weights_of(&mut self, keys: &[u64]) -> Result<Vec<f32>> {
        let keys = self.client.route(keys)?;
        let pulled = self.client.pull(&[Want::Rows(0, &keys)])?;
        let row =
            |&slot: &u32| &pulled.values[0].as_slice::<f32>()[slot as usize * WIDTH..][..WIDTH];
        Ok(keys.slots().iter().flat_map(row).copied().collect())
    }

    /// Pulls and pushes a batch of rows in each step. `row` chooses them.
    pub fn train(
        &mut self,
        phase: &str,
        steps: Range<u64>,
        row: impl Fn(u64) -> u64,
    ) -> Result<()> {
        let mut times = Vec::new();
        for step in steps {
            let keys = keys_of(step, &row);
            let start = Instant::now();
            let keys = self.client.route(&keys)?;
            self.client.pull(&[Want::Rows(0, &keys)])?;
            let mut gradient = self.client.pool().take(4 * WIDTH * keys.len())?;
            gradient.as_mut_slice::<f32>().fill(0.5);
            self.client.push(vec![Gradient::Rows(0, keys, gradient.freeze())], 1, Vec::new)?;
            times.push(start.elapsed().as_secs_f64());
            thread::sleep(self.min_step_time.saturating_sub(start.elapsed()));
        }
        let rate = (times.len() as u64 * BATCH) as f64 / times.iter().sum::<f64>() / 1e6;
        times.sort_by(f64::total_cmp);
        let ms = |share: f64| 1e3 * times[((times.len() - 1) as f64 * share) as usize];
        println!(
            "{phase}: {rate:.2} million rows a second; a step takes {:.3} ms, p99.9 {:.1}, longest {:.1}",
            ms(0.5),
            ms(0.999),
            ms(1.0)
        );
        Ok(())
    }
}

/// A pserver process, which is killed when this is dropped.
pub struct Server {
    process: Child,
    pub address: String,
}

impl Server {
    pub fn start(address: &str, folder: &Path, pservers: usize) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["serve", address, &pservers.to_string()]).arg(folder);
        let process = command.stdout(Stdio::piped()).spawn()?;
        let mut server = Self { process, address: String::new() };
        let mut lines = BufReader::new(server.process.stdout.take().ok_or("no pipe")?).lines();
        server.address = lines.next().ok_or("the pserver did not start")??;
        Ok(server)
    }

    pub fn memory(&self, field: &str) -> Result<u64> {
        Ok(self.statistic("status", field)? << 10)
    }

    /// The number that follows `field` in one of the process's files under `/proc`.
    pub fn statistic(&self, file: &str, field: &str) -> Result<u64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.process.id()))?;
        let line = text.lines().find_map(|line| line.strip_prefix(field)).ok_or(field)?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
