//! The default token, between real Unix users: one user's commands work together with no flag, and
//! another user's are refused.
//!
//! Each test makes up users that have no account, so the developer's own token plays no part. That
//! takes root, or `sudo` without a password. Without either, the tests say that they are skipped.

#[allow(dead_code, reason = "these tests need only a part of it")]
mod watched;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use outrigger_transport::Secret;
use tempfile::TempDir;
use watched::{Ending, Watched, run};

/// A Unix user with no account and no home, as in a container.
struct User {
    id: u32,
    /// The working folder, with a copy of the binary that this user can reach.
    folder: TempDir,
}

impl User {
    /// `None` if this process may not act as another user.
    fn new() -> Option<Self> {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let user = Self { id: unused_user_id(), folder };
        if !user.command("true").status().is_ok_and(|status| status.success()) {
            // This bypasses the test harness, which hides what a passing test prints.
            let notice = b"skipped: a second Unix user needs root or `sudo -n`\n";
            io::stderr().write_all(notice).unwrap();
            return None;
        }
        let (binary, copy) =
            (env!("CARGO_BIN_EXE_outrigger"), user.folder.path().join("outrigger"));
        // A child process makes the copy, so that no other test's fork can hold it open for writing.
        if fs::hard_link(binary, &copy).is_err() {
            assert!(Command::new("cp").arg(binary).arg(&copy).status().unwrap().success());
        }
        let model = include_str!("../examples/ctr.toml");
        let rows: String = (0..64).map(|row| format!("{row},u{},{}\n", row % 5, row % 2)).collect();
        for (name, content) in [("model.toml", model), ("data.csv", &format!("a,b,label\n{rows}"))]
        {
            let path = user.folder.path().join(name);
            fs::write(&path, content).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
        }
        Some(user)
    }

    /// Runs `line` as this user, with no environment but the `NAME=VALUE` words that begin it.
    fn command(&self, line: &str) -> Command {
        let is_root = rustix::process::geteuid().is_root();
        let launcher: &[&str] = if is_root { &["setpriv"] } else { &["sudo", "-n", "setpriv"] };
        let mut command = Command::new(launcher[0]);
        command.args(&launcher[1..]);
        command.args([format!("--reuid={}", self.id), format!("--regid={}", self.id)]);
        command.args(["--clear-groups", "--pdeathsig=KILL", "env", "-i"]).args(line.split(' '));
        command.current_dir(&self.folder);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, line: &str) -> Ending {
        run(&mut self.command(line))
    }

    #[track_caller]
    fn output(&self, line: &str) -> String {
        let ending = self.run(line);
        assert_eq!(ending.status, Some(0), "{line}: {:?}", ending.log);
        ending.stdout.trim().to_owned()
    }

    /// Starts a pserver, and returns it with its address and that of its metrics.
    fn start_pserver(&self, flags: &str) -> (Watched, String, String) {
        let line =
            format!("./outrigger pserver --save_dir shards --port 0 --metrics_port 0 {flags}");
        let pserver = Watched::start(&mut self.command(line.trim_end()));
        let after = |words: &str| loop {
            let line = pserver.log.recv_timeout(Duration::from_secs(45)).unwrap();
            if let Some((_, rest)) = line.split_once(words) {
                return rest.trim_end_matches("/metrics").to_owned();
            }
        };
        let (metrics, address) = (after("at http://"), after("listening on "));
        (pserver, address, metrics)
    }

    fn train(&self, pserver: &str) -> Ending {
        self.run(&format!(
            "./outrigger train --config model.toml --train_data data.csv --save_dir output --json \
             --pservers {pserver}"
        ))
    }

    /// The folder in `/tmp` with that number among those that may hold this user's token.
    fn token_folder(&self, number: u32) -> PathBuf {
        format!("/tmp/outrigger-token-{}-{number}", self.id).into()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let [first, second] = [0, 1].map(|number| self.token_folder(number));
        let line = format!("rm -rf shards output {} {}", first.display(), second.display());
        let _ = self.command(&line).status();
    }
}

/// An id that no account, process or token has.
fn unused_user_id() -> u32 {
    loop {
        let id = 30_000 + u32::from_str_radix(&Secret::random_token()[..4], 16).unwrap() % 30_000;
        let account = Command::new("getent").args(["passwd", &id.to_string()]).output();
        let has_account = account.is_ok_and(|found| found.status.success());
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        let has_process = processes.any(|it| it.metadata().is_ok_and(|it| it.uid() == id));
        let has_token = Path::new(&format!("/tmp/outrigger-token-{id}-0")).exists();
        if !has_account && !has_process && !has_token {
            return id;
        }
    }
}

fn scrape_status(address: &str, token: &str) -> u16 {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "GET /metrics HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    io::read_to_string(stream).unwrap()[9..12].parse().unwrap()
}

const METRICS_TOKEN: &str = "./outrigger token --metrics";

#[test]
fn another_user_can_neither_join_a_job_nor_read_its_status_or_metrics() {
    let (Some(owner), Some(other)) = (User::new(), User::new()) else { return };
    let (pserver, address, metrics) = owner.start_pserver("");

    other.train(&address).assert_failed(2, "the token is wrong");
    let status = other.run(&format!("./outrigger status --pservers {address}"));
    assert_eq!(status.status, Some(2));
    assert!(status.stdout.contains("the token is wrong"), "{}", status.stdout);
    let file = owner.token_folder(0).join("token");
    assert_eq!(other.run(&format!("cat {}", file.display())).status, Some(1));
    assert_eq!(scrape_status(&metrics, ""), 401);
    assert_eq!(scrape_status(&metrics, &other.output(METRICS_TOKEN)), 401);

    assert_eq!(scrape_status(&metrics, &owner.output(METRICS_TOKEN)), 200);
    owner.train(&address).json();
    assert_eq!(pserver.end().status, Some(0));
}

#[test]
fn an_insecure_listener_is_open_to_all_and_only_other_users_are_warned() {
    let (Some(owner), Some(other)) = (User::new(), User::new()) else { return };
    let (_pserver, address, metrics) = owner.start_pserver("--insecure");
    assert_eq!(scrape_status(&metrics, ""), 200);

    let is_warned = |ending: &Ending| ending.log.iter().any(|line| line.contains("open to all"));
    let status = owner.run(&format!("./outrigger status --pservers {address}"));
    assert!(status.status != Some(2) && !is_warned(&status), "{:?}", status.log);
    let training = other.train(&address);
    training.json();
    assert!(is_warned(&training), "{:?}", training.log);
}

#[test]
fn a_users_commands_agree_on_the_token_whatever_their_environment() {
    let Some(user) = User::new() else { return };
    let environments = ["A=1", "HOME=/", "HOME=/nonexistent", "HOME=. TMPDIR=. XDG_CONFIG_HOME=."];
    let racing = environments.map(|variables| {
        Watched::start(&mut user.command(&format!("{variables} {METRICS_TOKEN}")))
    });
    let tokens = racing.map(|process| process.end().stdout);
    assert!(tokens.iter().all(|token| token.len() == 65 && *token == tokens[0]), "{tokens:?}");
}

#[test]
fn another_user_can_neither_plant_nor_block_the_token() {
    let (Some(user), Some(other)) = (User::new(), User::new()) else { return };
    let taken = user.token_folder(0).display().to_string();
    other.output(&format!("OUTRIGGER_TOKEN_DIR={taken} {METRICS_TOKEN}"));
    other.output(&format!("chmod -R a+rX {taken}"));
    let planted = other.output(&format!("{METRICS_TOKEN} --token_file {taken}/token"));
    let token = user.output(METRICS_TOKEN);
    other.output(&format!("rm -r {taken}"));
    assert_ne!(token, planted);
    assert_eq!(user.output(METRICS_TOKEN), token);
}

#[test]
fn a_token_that_others_can_read_is_refused_until_it_is_removed() {
    let Some(user) = User::new() else { return };
    let (exposed, file) = (user.output(METRICS_TOKEN), user.token_folder(0).join("token"));
    user.output(&format!("chmod g+r {}", file.display()));
    let pserver = user.run("./outrigger pserver --save_dir shards --port 0");
    pserver.assert_failed(2, "is open to other users; remove it");
    user.output(&format!("rm {}", file.display()));
    assert_ne!(user.output(METRICS_TOKEN), exposed);
}
