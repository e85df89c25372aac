//! Paddle's flags, and the kind of value that each takes.

/// The page that messages point to.
pub const GUIDE: &str = "docs/from-paddle.md";

/// The kind of value that follows a flag's name.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueKind {
    /// A boolean, whose value can only follow `=`.
    Switch,
    /// A boolean, whose value may also be the next word.
    Boolean,
    Integer,
    Text,
    /// Every word up to the next flag.
    List,
}

/// Paddle's name for a flag, and ours. Every command that has the flag takes both.
pub const RENAMED: [(&str, &str); 1] = [("num_gradient_servers", "num_trainers")];

const SWITCHES: &[&str] = &[
    "loadsave_parameters_in_pserver",
    "local",
    "logtostderr",
    "save_only_one",
    "small_messages",
    "start_pserver",
    "use_gpu",
];

const INTEGERS: &[&str] = &[
    "dot_period",
    "gpu_id",
    "log_period",
    "log_period_server",
    "num_gradient_servers",
    "num_passes",
    "num_trainers",
    "parallel_thread_num",
    "port",
    "ports_num",
    "ports_num_for_sparse",
    "pserver_num_threads",
    "saving_period",
    "saving_period_by_batches",
    "seed",
    "show_parameter_stats_period",
    "sock_listen_queue_size",
    "sock_recv_buf_size",
    "sock_send_buf_size",
    "start_pass",
    "test_period",
    "trainer_count",
    "trainer_id",
];

const TEXTS: &[&str] = &[
    "async_lagged_ratio_default",
    "async_lagged_ratio_min",
    "comment",
    "config",
    "config_args",
    "flagfile",
    "init_model_path",
    "job",
    "load_missing_parameter_strategy",
    "nics",
    "pservers",
    // The flags of Paddle's launchers.
    "fs_name",
    "fs_ugi",
    "job_dispatch_package",
    "job_priority",
    "num_nodes",
    "output_path",
    "submitter",
    "test_data_path",
    "thirdparty",
    "time_limit",
    "train_data_path",
    "use_remote_sparse",
    "where",
];

pub fn kind_in_paddle(name: &str) -> Option<ValueKind> {
    let kinds =
        [(SWITCHES, ValueKind::Switch), (INTEGERS, ValueKind::Integer), (TEXTS, ValueKind::Text)];
    kinds.into_iter().find(|(names, _)| names.contains(&name)).map(|(_, kind)| kind)
}

/// Our name for a flag that may have been given under Paddle's.
pub fn native_name(name: &str) -> &str {
    RENAMED
        .iter()
        .find(|(paddle_name, _)| *paddle_name == name)
        .map_or(name, |(_, our_name)| our_name)
}
