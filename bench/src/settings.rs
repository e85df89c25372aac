//! The options that this crate's messages name. The program decides how they are spelled.

use outrigger_transport::Setting;

pub const HOST: Setting = Setting("host");
pub const HOSTS: Setting = Setting("hosts");
pub const JSON: Setting = Setting("json");
pub const LOG: Setting = Setting("log");
pub const MAX_SIZE: Setting = Setting("max_size");
pub const PEER: Setting = Setting("peer");
pub const PORT: Setting = Setting("port");
pub const RATE: Setting = Setting("rate");
pub const RDMA_DEVICES: Setting = Setting("rdma_devices");
pub const RDMA_TCP: Setting = Setting("rdma_tcp");
pub const RDMA_TOS: Setting = Setting("rdma_tos");
pub const RECONNECT_TIMEOUT: Setting = Setting("reconnect_timeout");
pub const ROWS: Setting = Setting("rows");
pub const SAVE: Setting = Setting("save");
pub const SAVE_DIR: Setting = Setting("save_dir");
pub const SIZE: Setting = Setting("size");
pub const STREAMS: Setting = Setting("streams");
pub const TABLE_ROWS: Setting = Setting("table_rows");
