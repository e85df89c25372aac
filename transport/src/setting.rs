//! Names an option in a message, without knowing how the program's users spell it.

use std::fmt;
use std::sync::OnceLock;

/// Writes an option's name as the users of one program type it.
type Spelling = fn(&str, &mut fmt::Formatter<'_>) -> fmt::Result;

static SPELLING: OnceLock<Spelling> = OnceLock::new();

// The options that this crate's own messages name.
pub(crate) const ENCRYPT: Setting = Setting("encrypt");
pub(crate) const HOST: Setting = Setting("host");
pub(crate) const INSECURE: Setting = Setting("insecure");
pub(crate) const JOB_NAME: Setting = Setting("job_name");
pub(crate) const NICS: Setting = Setting("nics");
pub(crate) const PORT: Setting = Setting("port");
pub(crate) const PORTS_NUM: Setting = Setting("ports_num");
#[cfg(feature = "rdma")]
pub(crate) const RDMA_ACK_TIMEOUT: Setting = Setting("rdma_ack_timeout");
#[cfg(feature = "rdma")]
pub(crate) const RDMA_DEVICES: Setting = Setting("rdma_devices");
#[cfg(feature = "rdma")]
pub(crate) const RDMA_SERVICE_LEVEL: Setting = Setting("rdma_service_level");
pub(crate) const RDMA_TCP: Setting = Setting("rdma_tcp");
pub(crate) const RECONNECT_TIMEOUT: Setting = Setting("reconnect_timeout");
pub(crate) const TOKEN_FILE: Setting = Setting("token_file");

/// The name of an option, such as `reconnect_timeout`, for the remedy in an error or a log line.
///
/// It displays as the bare name, unless the program has called [`Setting::spell_with`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting(pub &'static str);

impl Setting {
    /// Chooses how this process displays every option's name, for example as a command-line flag.
    /// Call it once, at the start of the program. Later calls have no effect.
    pub fn spell_with(spelling: Spelling) {
        SPELLING.get_or_init(|| spelling);
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spell) => spell(self.0, formatter),
            None => formatter.write_str(self.0),
        }
    }
}
