//! Deals a node's GPUs out among its trainers.

use std::num::NonZeroUsize;

use outrigger_cluster::Failure;

use super::forwarded::ForwardedArgs;

/// Returns the GPUs of each of the node's `trainers`, or nothing if they need no GPUs of their own.
pub fn deal(
    forwarded: &ForwardedArgs,
    trainers: usize,
    is_json: bool,
) -> Result<Vec<Vec<u32>>, Failure> {
    let flags = &forwarded.gpu;
    if trainers < 2 || !flags.use_gpu {
        return Ok(Vec::new());
    }
    flags.exit_on_hang(is_json)?;
    let available: Vec<_> = match flags.gpu_id[..] {
        [first] => (first.into()..outrigger_trainer::count_gpus()?).collect(),
        ref ids => ids.iter().copied().map(u32::from).collect(),
    };
    let each = forwarded.given("trainer_count").map_or(1, NonZeroUsize::get);
    if (each..each * trainers).contains(&available.len()) {
        tracing::warn!(
            "this node's {trainers} trainers take {each} GPU(s) each, but it has only {}, so some share",
            available.len()
        );
    }
    // With too few GPUs for even one trainer this is empty, and the trainers say what is missing.
    Ok(available.chunks_exact(each).map(Vec::from).cycle().take(trainers).collect())
}
