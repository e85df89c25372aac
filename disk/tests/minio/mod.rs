//! A real MinIO server on loopback, with static keys. The tests of several crates share this file.

#![allow(dead_code, reason = "each test target uses only a part")]

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use outrigger_disk::ObjectFolder;
use tempfile::TempDir;

pub const BUCKET: &str = "bucket";
pub const KEY_ID: &str = "test-key-id";
pub const SECRET_KEY: &str = "test-secret-key";
/// When this variable is set, a missing MinIO fails a test instead of skipping it.
const REQUIRED: &str = "OUTRIGGER_TEST_NEEDS_MINIO";

/// A server with one bucket, `BUCKET`. Dropping it kills the server.
pub struct Minio {
    server: Option<Child>,
    folder: TempDir,
    port: u16,
}

impl Minio {
    /// Starts the `minio` on the `PATH`. If there is none, says that the test is skipped.
    pub fn start() -> Option<Self> {
        let probe = Command::new("minio").arg("--version").stdout(Stdio::null()).status();
        if probe.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            assert!(env::var_os(REQUIRED).is_none(), "minio is not on the PATH");
            // Unlike `eprintln!`, this also shows for a test that passes.
            let name = thread::current().name().unwrap_or("a test").to_owned();
            let line = format!("SKIPPED {name}: minio is not on the PATH; ci/test installs it\n");
            std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
            return None;
        }
        let mut minio = Self { server: None, folder: TempDir::new().unwrap(), port: 0 };
        fs::create_dir_all(minio.data().join(BUCKET)).unwrap();
        // Another process may take the port before the server does.
        for _ in 0..5 {
            minio.port = unused_port();
            if minio.try_start() {
                return Some(minio);
            }
        }
        panic!("minio does not start: {}", minio.log());
    }

    /// Kills the server with SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.kill().unwrap();
            server.wait().unwrap();
        }
    }

    /// Starts the server again, with the same data and port.
    pub fn restart(&mut self) {
        self.kill();
        assert!(self.try_start(), "minio does not start again: {}", self.log());
    }

    /// The variables that lead a client to this server.
    pub fn variables(&self) -> Vec<(String, String)> {
        variables_for(self.port)
    }

    pub fn open(&self, prefix: &str) -> Arc<dyn ObjectFolder> {
        outrigger_disk::open_url_with(&url(prefix), self.variables()).unwrap()
    }

    /// The number of multipart uploads that are neither complete nor aborted.
    pub fn unfinished_uploads(&self) -> usize {
        let objects = fs::read_dir(self.data().join(".minio.sys/multipart")).into_iter().flatten();
        objects.flatten().flat_map(|object| fs::read_dir(object.path())).flatten().count()
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    /// Starts the server, and waits until it lists the bucket. Returns `false` if it exits instead.
    fn try_start(&mut self) -> bool {
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        let server = Command::new("minio")
            .args(["server", "--quiet", "--address", &format!("127.0.0.1:{}", self.port)])
            .arg(self.data())
            .env("HOME", self.folder.path())
            .envs([("MINIO_ROOT_USER", KEY_ID), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
            // Without this, MinIO refuses a folder on the root file system.
            .env("MINIO_CI_CD", "on")
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        let bucket = self.open("");
        let server = self.server.insert(server.unwrap());
        let deadline = Instant::now() + Duration::from_secs(60);
        while server.try_wait().unwrap().is_none() {
            if TcpStream::connect(("127.0.0.1", self.port)).is_ok() && bucket.list().is_ok() {
                return true;
            }
            assert!(Instant::now() < deadline, "minio does not answer");
            thread::sleep(Duration::from_millis(20));
        }
        self.server = None;
        false
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn url(prefix: &str) -> String {
    format!("s3://{BUCKET}/{prefix}")
}

/// The variables for a store at a port of the loopback address. They always hold keys, since a
/// client without keys would ask the cloud's metadata address for some.
pub fn variables_for(port: u16) -> Vec<(String, String)> {
    let endpoint = format!("http://127.0.0.1:{port}");
    let variables = [
        ("AWS_ACCESS_KEY_ID", KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ("AWS_SESSION_TOKEN", ""),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ENDPOINT_URL_S3", &endpoint),
        ("AWS_ALLOW_HTTP", "true"),
        ("NO_PROXY", "127.0.0.1"),
    ];
    variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

/// A free port below those that the kernel gives to outgoing connections, so that no connection
/// takes it while the server is down.
fn unused_port() -> u16 {
    use std::hash::{BuildHasher, RandomState};
    let ports = (0..).map(|attempt| 10_000 + (RandomState::new().hash_one(attempt) % 5000) as u16);
    ports.take(100).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
