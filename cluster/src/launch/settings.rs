//! The options that the messages of `launch` mention.

use outrigger_transport::Setting;

pub const HOST: Setting = Setting("host");
pub const HOSTFILE: Setting = Setting("hostfile");
pub const LAUNCH_PORT: Setting = Setting("launch_port");
pub const METRICS_PORT: Setting = Setting("metrics_port");
pub const NICS: Setting = Setting("nics");
pub const NODE_RANK: Setting = Setting("node_rank");
pub const NUM_PSERVERS: Setting = Setting("num_pservers");
pub const PORT: Setting = Setting("port");
pub const PORTS_NUM: Setting = Setting("ports_num");
pub const PSERVERS: Setting = Setting("pservers");
pub const ENCRYPT: Setting = Setting("encrypt");
pub const RDMA_TCP: Setting = Setting("rdma_tcp");
pub const RECONNECT_TIMEOUT: Setting = Setting("reconnect_timeout");
pub const SAVE_DIR: Setting = Setting("save_dir");
pub const TOKEN_FILE: Setting = Setting("token_file");
pub const TRAINER_ID: Setting = Setting("trainer_id");
