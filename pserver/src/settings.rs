//! The options that this crate's messages name as remedies. The program decides how each is spelled.

use outrigger_transport::Setting;

#[allow(dead_code)]
pub const HOST: Setting = Setting("host");
#[allow(dead_code)]
pub const INIT_MODEL_PATH: Setting = Setting("init_model_path");
#[allow(dead_code)]
pub const MEMORY_LIMIT: Setting = Setting("memory_limit");
#[allow(dead_code)]
pub const NUM_GRADIENT_SERVERS: Setting = Setting("num_gradient_servers");
#[allow(dead_code)]
pub const PORT: Setting = Setting("port");
#[allow(dead_code)]
pub const PSERVERS: Setting = Setting("pservers");
#[allow(dead_code)]
pub const RECONNECT_TIMEOUT: Setting = Setting("reconnect_timeout");
#[allow(dead_code)]
pub const REPLAY_MEMORY: Setting = Setting("replay_memory");
#[allow(dead_code)]
pub const SAVE_DIR: Setting = Setting("save_dir");
#[allow(dead_code)]
pub const TRAINER_ID: Setting = Setting("trainer_id");
