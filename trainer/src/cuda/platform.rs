//! Finds out what decides the bits on these GPUs, besides the job's settings.

use std::env;

use super::api::{Context, versions};
use crate::error::Result;
use crate::platform::Platform;

/// The environment variables that change which kernels NVIDIA's libraries run, or how those round.
/// Each release adds some, so they are recognized by how their names begin.
const VARIABLE_PREFIXES: [&str; 4] =
    ["CUBLAS", "CUDNN_", "NVIDIA_TF32_OVERRIDE", "CUDA_FORCE_PTX_JIT"];
/// A variable with one of these in its name only controls logging, or describes an installation.
const HARMLESS_WORDS: [&str; 8] =
    ["_LOG", "_PATH", "_HOME", "_ROOT", "_DIR", "_VERSION", "_LIBRARY", "_INCLUDE"];

pub(super) fn describe(gpus: &[Context], uses_tf32: bool, uses_cudnn: bool) -> Result<Platform> {
    let mut cards = Vec::new();
    for gpu in gpus {
        // The libraries choose kernels by the number of multiprocessors, which a MIG slice lowers.
        cards.push(format!("{} ({} SMs)", gpu.name()?, gpu.multiprocessors()?));
    }
    let runs = cards.chunk_by(String::eq).map(|run| format!("{} × {}", run.len(), run[0]));
    let mut properties = versions(uses_cudnn)?;
    properties.push(("GPUs", Vec::from_iter(runs).join(" and ")));
    properties.push(("products in", if uses_tf32 { "TF32" } else { "f32" }.to_owned()));

    let properties = properties.into_iter().map(|(name, value)| (name.to_owned(), value));
    let variables = env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| decides_bits(name))?;
        Some((name, value.to_string_lossy().into_owned()))
    });
    Ok(Platform(properties.chain(variables).collect()))
}

fn decides_bits(variable: &str) -> bool {
    VARIABLE_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
        && !HARMLESS_WORDS.iter().any(|word| variable.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_for_logs_and_folders_may_change() {
        let deciding = [
            "NVIDIA_TF32_OVERRIDE",
            "CUBLAS_EMULATE_SINGLE_PRECISION",
            "CUBLASLT_HEURISTICS_LUT_FILE",
            "CUDNN_ERRATA_JSON_FILE",
        ];
        assert_eq!(deciding.map(decides_bits), [true; 4]);
        let harmless = ["CUDNN_LOGLEVEL_DBG", "CUDNN_PATH", "CUDA_VISIBLE_DEVICES", "PATH"];
        assert_eq!(harmless.map(decides_bits), [false; 4]);
    }
}
