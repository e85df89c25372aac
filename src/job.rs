//! The command lines of the jobs that `demo`, `drill` and `bench step` run on this host.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use outrigger_cluster::Failure;
use outrigger_cluster::local_job::{JobCommands, TrainerCounts};

use crate::flags::{TransportFlags, flag, path_flag};

/// The flags that all processes of a local job share.
pub struct LocalCommands {
    /// The address on which the pservers listen.
    host: IpAddr,
    pub network_flags: Vec<OsString>,
}

impl LocalCommands {
    pub fn new(transport: &TransportFlags, reconnect_timeout: Duration) -> Result<Self, Failure> {
        let mut network_flags = transport.for_child();
        network_flags.push(flag("reconnect_timeout", reconnect_timeout.as_secs_f64()));
        Ok(Self { host: transport.open()?.local_host()?, network_flags })
    }
}

impl JobCommands for LocalCommands {
    fn pserver(&self, port: u16, pservers: usize, save_dir: &Path) -> Vec<OsString> {
        let own = [
            "pserver".into(),
            flag("host", self.host),
            flag("port", port),
            flag("num_pservers", pservers),
            path_flag("save_dir", save_dir),
            path_flag("job_dir", save_dir.parent().expect("it lies in the job's folder")),
        ];
        [&own[..], &self.network_flags].concat()
    }

    fn trainer_options(
        &self,
        worker: usize,
        counts: TrainerCounts,
        pservers: &[SocketAddr],
        save_dir: &Path,
    ) -> Vec<OsString> {
        let pservers: Vec<_> = pservers.iter().map(SocketAddr::to_string).collect();
        let own = [
            flag("pservers", pservers.join(",")),
            flag("num_trainers", counts.ranks),
            flag("num_workers", counts.workers),
            flag("trainer_id", worker),
            path_flag("save_dir", save_dir),
            "--json".into(),
        ];
        [&own[..], &self.network_flags].concat()
    }
}
