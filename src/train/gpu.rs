//! The flags that put the layers on GPUs.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::{ArgAction, Args};
use outrigger_trainer::Gpus;

use outrigger_cluster::Failure;

use crate::exit;
use crate::flags::seconds;

// The flags of `outrigger train` that choose the GPUs and their precision.
#[derive(Args)]
#[command(next_help_heading = "GPU")]
pub struct GpuFlags {
    /// Compute the layers on NVIDIA GPUs, or fail
    #[arg(long)]
    pub use_gpu: bool,
    /// The first of --trainer_count GPUs, or a list of all, in which one may be repeated
    #[arg(long, value_name = "N,...", default_value = "0", value_delimiter = ',')]
    #[arg(action = ArgAction::Set)]
    pub gpu_id: Vec<u16>,
    /// Let products round their factors to 10 bits, for the tensor cores; 0 keeps to f32 [default: 1]
    #[arg(long, value_name = "1|0", default_value = "true", action = ArgAction::Set)]
    #[arg(hide_possible_values = true, hide_default_value = true)]
    tf32: bool,
    /// Continue a job on other GPUs, libraries or precision than it has used. The model's bits change
    #[arg(long)]
    pub allow_other_gpus: bool,
    /// How long a GPU may take to answer before the trainer exits
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    gpu_timeout: Duration,
}

impl GpuFlags {
    /// From now on, exits if a GPU hangs.
    pub fn exit_on_hang(&self, is_json: bool) -> Result<(), Failure> {
        if !self.use_gpu {
            return Ok(());
        }
        outrigger_trainer::watch_gpus(self.gpu_timeout, move |failure| exit::now(&failure, is_json))
    }

    /// Returns the GPUs that the flags select, or `None` if the layers run on the CPU.
    pub fn gpus(&self, trainer_count: NonZeroUsize) -> Result<Option<Gpus>, Failure> {
        if !self.use_gpu {
            return Ok(None);
        }
        let ids = match (&self.gpu_id[..], trainer_count.get()) {
            (&[first], count) => (u32::from(first)..).take(count).collect(),
            (ids, count) if count == 1 || count == ids.len() => {
                ids.iter().copied().map(u32::from).collect()
            }
            (ids, count) => {
                return Err(Failure::usage(format_args!(
                    "--gpu_id names {} GPUs, but --trainer_count is {count}; make them agree, or name only the first",
                    ids.len()
                )));
            }
        };
        Ok(Some(Gpus { ids, uses_tf32: self.tf32 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(use_gpu: bool, gpu_id: &[u16], count: usize) -> Option<Option<Vec<u32>>> {
        let flags = GpuFlags {
            use_gpu,
            gpu_id: gpu_id.into(),
            tf32: true,
            allow_other_gpus: false,
            gpu_timeout: Duration::MAX,
        };
        Some(flags.gpus(count.try_into().unwrap()).ok()?.map(|gpus| gpus.ids))
    }

    #[test]
    fn one_id_is_the_first_and_a_list_is_all() {
        assert_eq!(ids(true, &[2], 3), Some(Some(vec![2, 3, 4])));
        assert_eq!(ids(true, &[1, 0, 1], 3), Some(Some(vec![1, 0, 1])));
        assert_eq!(ids(true, &[0, 0], 1), Some(Some(vec![0, 0])));
        assert_eq!(ids(true, &[0, 1], 4), None);
        assert_eq!(ids(false, &[0, 1], 4), Some(None));
    }
}
