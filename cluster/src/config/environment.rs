//! Reads environment variables, and knows which of PaddlePaddle's variables stand for an option.

use std::env;

/// Any option's name in capitals may follow this prefix.
pub const PADDLE_INIT_PREFIX: &str = "PADDLE_INIT_";
/// The prefix of the variables that Paddle's MPI wrapper exported.
pub const PADDLE_WRAPPER_PREFIX: &str = "PADDLE_";
/// The names that follow [`PADDLE_WRAPPER_PREFIX`]. Other variables with that prefix are ignored.
pub const PADDLE_WRAPPER_NAMES: [&str; 7] = [
    "TRAINER_COUNT",
    "PORT",
    "PORTS_NUM",
    "PORTS_NUM_FOR_SPARSE",
    "NUM_GRADIENT_SERVERS",
    "TRAINER_ID",
    "PSERVERS",
];

/// A variable's value without the space around it. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// The variable that sets `option`, and its value. `OUTRIGGER_<OPTION>` comes before Paddle's.
pub fn option(option: &str) -> Option<(String, String)> {
    let option = option.to_ascii_uppercase();
    let mut names = vec![format!("OUTRIGGER_{option}"), format!("{PADDLE_INIT_PREFIX}{option}")];
    if PADDLE_WRAPPER_NAMES.contains(&option.as_str()) {
        names.push(format!("{PADDLE_WRAPPER_PREFIX}{option}"));
    }
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}
