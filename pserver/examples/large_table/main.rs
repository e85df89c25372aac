//! Measures one pserver with one large table: its memory, speed, pauses, checkpoints and restarts.
//!
//!     cargo run --release -p outrigger-pserver --example large_table -- ROWS NEW_FOLDER [STEP_MS]
//!     cargo run --release -p outrigger-pserver --example large_table -- ROWS NEW_FOLDER --resize 2,5,1
//!
//! `STEP_MS` stands for a trainer's computing: no step begins sooner after the one before.
//! `--resize` times the table's moves through these numbers of pservers instead.
//! `docs/large-tables.md` explains the figures.

mod processes;
mod resize;

use std::error::Error;
use std::hint::black_box;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, slice};

use outrigger_transport::Pool;
use processes::{Server, Trainer};
use rustix::fs::OFlags;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WIDTH: usize = 8;
/// A row holds a key, the weights and Adagrad's accumulators.
const ROW_BYTES: u64 = 8 + 2 * 4 * WIDTH as u64;
const BATCH: u64 = 2500;
/// With this period, a million rows change between two checkpoints.
const PERIOD: u64 = 400;
/// Enough periods for every row to have been compacted.
const STEADY_PERIODS: u64 = 70;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address, count, folder] => {
            processes::serve(address, folder.as_ref(), count.parse()?)
        }
        [rows, folder] => measure(prepare(rows, folder)?, folder.as_ref(), 0.0),
        [rows, folder, step_ms] => {
            measure(prepare(rows, folder)?, folder.as_ref(), step_ms.parse()?)
        }
        [rows, folder, "--resize", counts] => {
            let counts =
                counts.split(',').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
            resize::measure(prepare(rows, folder)?, folder.as_ref(), &counts)
        }
        _ => Err("usage: large_table ROWS NEW_FOLDER [STEP_MS | --resize N,N,...]".into()),
    }
}

/// Parses the number of rows, and makes the folder.
fn prepare(rows: &str, folder: &str) -> Result<u64> {
    let rows: u64 = rows.parse()?;
    if rows == 0 || !rows.is_multiple_of(BATCH) {
        return Err(format!("ROWS must be a multiple of {BATCH}").into());
    }
    fs::create_dir(folder)?;
    Ok(rows)
}

fn measure(rows: u64, folder: &Path, step_ms: f64) -> Result<()> {
    let server = Server::start("127.0.0.1:0", folder, 1)?;
    let min_step_time = Duration::try_from_secs_f64(step_ms / 1e3)?;
    let mut trainer = Trainer::join(slice::from_ref(&server), min_step_time)?;

    trainer.train("growing", 0..rows / BATCH, |index| index)?;
    // The steady phase ends just short of a checkpoint, so a restart has the most steps to go back.
    let steps = STEADY_PERIODS * PERIOD - rows / BATCH % PERIOD - 1;
    let random_row = |index: u64| scramble(!index) % rows;
    trainer.train("steady", 0..steps, random_row)?;

    let (resident, peak) = (server.memory("VmRSS:")?, server.memory("VmHWM:")?);
    let per_row = |bytes: u64| bytes as f64 / rows as f64;
    println!(
        "memory: {:.1} bytes a row, and {:.1} at the peak; a row itself has {ROW_BYTES}",
        per_row(resident),
        per_row(peak)
    );
    let sizes: Vec<_> =
        row_files(folder)?.iter().flat_map(fs::metadata).map(|file| file.len()).collect();
    let share = |bytes: u64| 100.0 * per_row(bytes) / ROW_BYTES as f64;
    println!(
        "disk: {} row files hold {:.0}% of the rows' size; the largest of the last ten has {:.2}%",
        sizes.len(),
        share(sizes.iter().sum()),
        share(sizes.iter().rev().take(10).copied().max().unwrap_or(0))
    );

    let lost_steps = steps - (PERIOD - 1)..steps;
    // The sample's rows have changed since the last checkpoint, so a wrong rollback would show.
    let sample = [lost_steps.start, steps - 1].map(|step| keys_of(step, random_row)).concat();
    let expected = trainer.weights_of(&sample)?;
    drop(trainer);
    let start = Instant::now();
    let mut trainer = Trainer::join(slice::from_ref(&server), min_step_time)?;
    trainer.weights_of(&sample)?;
    println!("trainer restart: {:.3} s", start.elapsed().as_secs_f64());
    trainer.train("repeating the lost steps", lost_steps, random_row)?;
    if trainer.weights_of(&sample)? != expected {
        return Err("the trainer's restart changed the weights".into());
    }

    let address = server.address.clone();
    drop(server);
    let start = Instant::now();
    let server = Server::start(&address, folder, 1)?;
    if trainer.weights_of(&sample)? != expected {
        return Err("the pserver's restart changed the weights".into());
    }
    let (restart, replayed) =
        (start.elapsed().as_secs_f64(), trainer.client.stats().replayed_steps);
    println!("pserver restart: {restart:.2} s, with {replayed} steps replayed");

    let (paths, loaded_bytes) = (row_files(folder)?, server.statistic("io", "read_bytes:")?);
    for (name, computes_crc) in [("plain read", false), ("read with a CRC", true)] {
        let start = Instant::now();
        let bytes = read_newest(&paths, loaded_bytes, computes_crc)?;
        let read = start.elapsed().as_secs_f64();
        if bytes > 0 {
            println!(
                "{name} of the same {:.2} GB: {read:.2} s; the restart took {:.2} times as long",
                bytes as f64 / 1e9,
                restart / read
            );
        }
    }
    Ok(fs::remove_dir_all(folder)?)
}

/// Reads about `limit` bytes of the files, newest first, and returns how many it read. It reads as
/// `dd iflag=direct bs=2M` does: past the page cache, and into one buffer.
fn read_newest(paths: &[PathBuf], limit: u64, computes_crc: bool) -> Result<u64> {
    let (mut buffer, mut bytes) = (Pool::new().take(2 << 20)?, 0);
    for path in paths.iter().rev() {
        let direct = OFlags::DIRECT.bits() as i32;
        let mut file = fs::File::options().read(true).custom_flags(direct).open(path)?;
        while bytes < limit {
            let count = file.read(&mut buffer)?;
            if computes_crc {
                black_box(crc32fast::hash(&buffer[..count]));
            }
            bytes += count as u64;
            if count < buffer.len() {
                break;
            }
        }
    }
    Ok(bytes)
}

/// The keys of one step's batch. `row` chooses their rows.
fn keys_of(step: u64, row: impl Fn(u64) -> u64) -> Vec<u64> {
    (step * BATCH..(step + 1) * BATCH).map(row).map(scramble).collect()
}

/// The shard's row files, oldest first.
fn row_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let shard = fs::read_dir(folder)?.next().ok_or("no shard's folder")??.path();
    let mut paths: Vec<PathBuf> = fs::read_dir(shard)?.flatten().map(|file| file.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "rows"));
    paths.sort();
    Ok(paths)
}

/// A bijection, so distinct rows have distinct keys.
fn scramble(number: u64) -> u64 {
    (0..2)
        .fold(number, |word, _| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .rotate_left(32)
}
