//! What Open MPI and Slurm tell a process through its environment.

use std::fs::File;
use std::{env, process};

use super::nodelist;
pub use super::nodelist::MAX_COUNT;
use crate::Failure;

/// The step of the shell that `salloc` opens on a node.
const INTERACTIVE_STEP: &str = "4294967290";

/// A position among `count` processes that divide items round-robin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    /// The share of a process that is alone.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The items that belong to this share.
    pub fn of<T>(self, items: impl Iterator<Item = T>) -> Vec<T> {
        items.skip(self.index).step_by(self.count).collect()
    }
}

/// One of the processes that mpirun or srun has started.
pub struct Task {
    pub scheduler: &'static str,
    pub of_job: Share,
    /// Among the tasks on its host.
    pub of_host: Option<Share>,
    /// Empty if unknown: Open MPI exports none.
    pub hosts: Vec<String>,
    pub own_host: Option<usize>,
}

/// mpirun inside an allocation passes on Slurm's variables, which then describe its own daemons.
pub fn task() -> Result<Option<Task>, Failure> {
    match open_mpi()? {
        None if is_under_srun(variable, has_terminal()) => slurm(),
        task => Ok(task),
    }
}

/// The hosts of the Slurm job around this process. Empty outside of one.
pub fn allocation() -> Result<Vec<String>, Failure> {
    hosts(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"])
}

fn open_mpi() -> Result<Option<Task>, Failure> {
    let Some(of_job) = share("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? else {
        return Ok(None);
    };
    let of_host = match variable("OMPI_COMM_WORLD_LOCAL_SIZE") {
        Some(_) => share("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")?,
        None => None,
    };
    Ok(Some(Task { scheduler: "Open MPI", of_job, of_host, hosts: allocation()?, own_host: None }))
}

/// A batch script and an interactive shell have a `SLURM_PROCID` too, but are alone.
fn is_under_srun(variable: impl Fn(&str) -> Option<String>, has_terminal: bool) -> bool {
    // The tasks of an srun in that shell inherit its variable, but not its terminal.
    let is_in_shell = variable("SLURM_PTY_PORT").is_some()
        && has_terminal
        && variable("SLURM_TASK_PID") != Some(process::id().to_string());
    match variable("SLURM_STEP_ID") {
        Some(step) => step != INTERACTIVE_STEP && !is_in_shell,
        None => variable("ENVIRONMENT").is_none_or(|name| name != "BATCH"),
    }
}

fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

fn slurm() -> Result<Option<Task>, Failure> {
    let size = first_set(&["SLURM_STEP_NUM_TASKS"]).unwrap_or("SLURM_NTASKS");
    let Some(of_job) = share("SLURM_PROCID", size)? else { return Ok(None) };
    let hosts = hosts(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"])?;
    let (own_host, of_host) = match (number("SLURM_NODEID")?, hosts.len()) {
        (_, 0) => (None, None),
        (_, 1) => (Some(0), Some(of_job)),
        (Some(node), count) if node >= count => {
            return Err(wrong("SLURM_NODEID", &format!("the node list has only {count} hosts")));
        }
        (node, count) if count == of_job.count => (node.or(Some(of_job.index)), Some(Share::WHOLE)),
        (Some(node), _) => (Some(node), share_of_node(node)?),
        (None, _) => (None, None),
    };
    Ok(Some(Task { scheduler: "Slurm", of_job, of_host, hosts, own_host }))
}

fn share_of_node(node: usize) -> Result<Option<Share>, Failure> {
    let list = first_set(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]);
    let Some((list, index)) = list.zip(number("SLURM_LOCALID")?) else { return Ok(None) };
    let counts = variable(list).and_then(|list| nodelist::tasks(&list));
    match counts.and_then(|counts| counts.get(node).copied()) {
        Some(count) if index < count => Ok(Some(Share { index, count })),
        _ => Err(wrong(list, &format!("it has no task {index} on node {node}"))),
    }
}

fn hosts(names: &[&'static str]) -> Result<Vec<String>, Failure> {
    let Some(name) = first_set(names) else { return Ok(Vec::new()) };
    nodelist::hosts(&variable(name).unwrap_or_default()).map_err(|reason| wrong(name, reason))
}

fn share(index_name: &str, count_name: &str) -> Result<Option<Share>, Failure> {
    let Some(index) = number(index_name)? else { return Ok(None) };
    match number(count_name)? {
        Some(count) if index < count => Ok(Some(Share { index, count })),
        Some(count) => Err(wrong(index_name, &format!("it is not below {count_name}, {count}"))),
        None => Err(wrong(index_name, &format!("{count_name} is not set beside it"))),
    }
}

fn number(name: &str) -> Result<Option<usize>, Failure> {
    let parse = |text: String| text.parse().ok().filter(|&number| number <= MAX_COUNT);
    let refusal = || wrong(name, "it is not a whole number up to 65536");
    variable(name).map(|text| parse(text).ok_or_else(refusal)).transpose()
}

fn first_set(names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| variable(name).is_some())
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn wrong(name: &str, reason: &str) -> Failure {
    let value: String = variable(name).unwrap_or_default().chars().take(60).collect();
    Failure::usage(format_args!(
        "cannot use {name}={value:?}: {reason}; leave it as the scheduler sets it, or unset it"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_on_a_node_is_alone_but_the_tasks_that_it_starts_are_not() {
        let pty_task = format!("SLURM_STEP_ID=0 SLURM_PTY_PORT=9 SLURM_TASK_PID={}", process::id());
        for (variables, has_terminal, is_task) in [
            ("SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=9", false, false),
            ("SLURM_STEP_ID=0 SLURM_PTY_PORT=9 SLURM_TASK_PID=0", true, false),
            ("SLURM_STEP_ID=1 SLURM_PTY_PORT=9 SLURM_TASK_PID=0", false, true),
            (&pty_task, true, true),
            ("ENVIRONMENT=BATCH", false, false),
            ("ENVIRONMENT=BATCH SLURM_STEP_ID=0", false, true),
        ] {
            let variable = |name: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
            };
            assert_eq!(is_under_srun(variable, has_terminal), is_task, "{variables}");
        }
    }
}
