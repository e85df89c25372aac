//! The options that this crate's messages name as remedies. The program decides how each is spelled.

use outrigger_transport::Setting;

pub const CHECKPOINT_URL: Setting = Setting("checkpoint_url");
pub const MEMORY_LIMIT: Setting = Setting("memory_limit");
pub const NO_SECOND_COPY: Setting = Setting("no_second_copy");
pub const NUM_GRADIENT_SERVERS: Setting = Setting("num_gradient_servers");
pub const NUM_WORKERS: Setting = Setting("num_workers");
pub const PORTS_NUM: Setting = Setting("ports_num");
pub const PSERVERS: Setting = Setting("pservers");
pub const RECONNECT_TIMEOUT: Setting = Setting("reconnect_timeout");
pub const REPLAY_MEMORY: Setting = Setting("replay_memory");
pub const SAVE_DIR: Setting = Setting("save_dir");
pub const TRAINER_ID: Setting = Setting("trainer_id");
