//! Finds a process's rank and hosts in the variables that torchrun, Paddle, MPI or Slurm have set.

use std::fs::File;
use std::process;

use super::environment::variable;
use super::nodelist;
pub use super::nodelist::MAX_COUNT;
use crate::Failure;

/// The step of the shell that `salloc` opens on a node.
const INTERACTIVE_STEP: &str = "4294967290";
const OPEN_MPI_RANK: &str = "OMPI_COMM_WORLD_RANK";
const OPEN_MPI_SIZE: &str = "OMPI_COMM_WORLD_SIZE";
const OPEN_MPI_LOCAL_SIZE: &str = "OMPI_COMM_WORLD_LOCAL_SIZE";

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
    /// The scheduler's name, for messages.
    pub scheduler: &'static str,
    /// This task's rank among all tasks.
    pub rank_in_job: Share,
    /// This task's rank among the tasks on its host, if known.
    pub rank_on_host: Option<Share>,
    /// The job's hosts. Empty if unknown, since Open MPI exports no list.
    pub hosts: Vec<String>,
    /// The index of this task's host in `hosts`, if known.
    pub own_host: Option<usize>,
}

/// A trainer's rank, as whatever started the process gives it.
#[derive(Debug, PartialEq)]
pub struct LaunchedRank {
    pub rank_in_job: Share,
    /// If all ranks are known to share this host, a name that tells their job from others there.
    pub single_host_job: Option<String>,
}

/// The names of the variables in which one launcher describes a process.
struct RankVariables {
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host, and a variable that differs between jobs on one host.
    local: Option<(&'static str, &'static str)>,
}

/// The rank of a trainer that the user started without `launch`. With no launcher it is alone.
///
/// The innermost launcher decides: torchrun may run under srun, and mpirun in an allocation.
pub fn launched_rank() -> Result<LaunchedRank, Failure> {
    for RankVariables { rank, size, local } in launchers() {
        let Some(rank_in_job) = share(rank, size)? else { continue };
        let mut single_host_job = None;
        if let Some((local_size, job)) = local
            && variable(local_size) == Some(rank_in_job.count.to_string())
        {
            single_host_job = variable(job).map(|value| format!("{job}={value}"));
        }
        return Ok(LaunchedRank { rank_in_job, single_host_job });
    }
    Ok(LaunchedRank { rank_in_job: Share::WHOLE, single_host_job: None })
}

/// The launchers that may have started this process, the innermost first.
fn launchers() -> Vec<RankVariables> {
    let launcher = |rank, size, local| RankVariables { rank, size, local };
    let mut launchers = vec![
        launcher("RANK", "WORLD_SIZE", Some(("LOCAL_WORLD_SIZE", "MASTER_PORT"))),
        launcher("PADDLE_INIT_TRAINER_ID", "PADDLE_INIT_NUM_GRADIENT_SERVERS", None),
        launcher("PADDLE_TRAINER_ID", "PADDLE_NUM_GRADIENT_SERVERS", None),
        launcher(OPEN_MPI_RANK, OPEN_MPI_SIZE, Some((OPEN_MPI_LOCAL_SIZE, "PMIX_NAMESPACE"))),
    ];
    // `srun --mpi=pmi2` sets the PMI variables too, but Slurm's own say more.
    let is_pmi_from_slurm = variable("PMI_RANK") == variable("SLURM_PROCID")
        && variable("PMI_SIZE") == variable("SLURM_STEP_NUM_TASKS");
    if !is_pmi_from_slurm {
        launchers.push(launcher("PMI_RANK", "PMI_SIZE", None));
    }
    if is_under_srun(variable, has_terminal()) {
        let local = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_SRUN_COMM_PORT");
        launchers.push(launcher("SLURM_PROCID", slurm_size_variable(), Some(local)));
    }
    launchers
}

/// This process as a task of mpirun or srun, if it is one.
///
/// Open MPI comes first: inside an allocation mpirun passes on Slurm's variables, which then
/// describe mpirun's own daemons.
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
    let Some(rank_in_job) = share(OPEN_MPI_RANK, OPEN_MPI_SIZE)? else {
        return Ok(None);
    };
    let rank_on_host = match variable(OPEN_MPI_LOCAL_SIZE) {
        Some(_) => share("OMPI_COMM_WORLD_LOCAL_RANK", OPEN_MPI_LOCAL_SIZE)?,
        None => None,
    };
    Ok(Some(Task {
        scheduler: "Open MPI",
        rank_in_job,
        rank_on_host,
        hosts: allocation()?,
        own_host: None,
    }))
}

/// Whether srun started this process as a task. A batch script and an interactive shell have a
/// `SLURM_PROCID` too, but are not tasks.
fn is_under_srun(variable: impl Fn(&str) -> Option<String>, has_terminal: bool) -> bool {
    // Tasks that are started from an interactive shell inherit `SLURM_PTY_PORT`, but not the terminal.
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

fn slurm_size_variable() -> &'static str {
    first_set(&["SLURM_STEP_NUM_TASKS"]).unwrap_or("SLURM_NTASKS")
}

fn slurm() -> Result<Option<Task>, Failure> {
    let Some(rank_in_job) = share("SLURM_PROCID", slurm_size_variable())? else { return Ok(None) };
    let hosts = hosts(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"])?;
    let (own_host, rank_on_host) = match (number("SLURM_NODEID")?, hosts.len()) {
        (_, 0) => (None, None),
        (_, 1) => (Some(0), Some(rank_in_job)),
        (Some(node), count) if node >= count => {
            return Err(bad_variable(
                "SLURM_NODEID",
                &format!("the node list has only {count} hosts"),
            ));
        }
        (node, count) if count == rank_in_job.count => {
            (node.or(Some(rank_in_job.index)), Some(Share::WHOLE))
        }
        (Some(node), _) => (Some(node), share_of_node(node)?),
        (None, _) => (None, None),
    };
    Ok(Some(Task { scheduler: "Slurm", rank_in_job, rank_on_host, hosts, own_host }))
}

/// This task's rank among the Slurm tasks on node number `node`, if Slurm gives it.
fn share_of_node(node: usize) -> Result<Option<Share>, Failure> {
    let list = first_set(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]);
    let Some((list, index)) = list.zip(number("SLURM_LOCALID")?) else { return Ok(None) };
    let counts = variable(list).and_then(|list| nodelist::tasks(&list));
    match counts.and_then(|counts| counts.get(node).copied()) {
        Some(count) if index < count => Ok(Some(Share { index, count })),
        _ => Err(bad_variable(list, &format!("it has no task {index} on node {node}"))),
    }
}

/// Expands the node list in the first of these variables that is set.
fn hosts(names: &[&'static str]) -> Result<Vec<String>, Failure> {
    let Some(name) = first_set(names) else { return Ok(Vec::new()) };
    nodelist::hosts(&variable(name).unwrap_or_default())
        .map_err(|reason| bad_variable(name, reason))
}

/// Reads a rank and a count from two variables. Returns `None` if the rank's variable is unset.
fn share(index_name: &str, count_name: &str) -> Result<Option<Share>, Failure> {
    let Some(index) = number(index_name)? else { return Ok(None) };
    match number(count_name)? {
        Some(count) if index < count => Ok(Some(Share { index, count })),
        Some(count) => {
            Err(bad_variable(index_name, &format!("it is not below {count_name}, {count}")))
        }
        None => Err(bad_variable(index_name, &format!("{count_name} is not set beside it"))),
    }
}

/// Reads a variable that holds a whole number, if it is set.
fn number(name: &str) -> Result<Option<usize>, Failure> {
    let parse = |text: String| text.parse().ok().filter(|&number| number <= MAX_COUNT);
    let refusal = || bad_variable(name, "it is not a whole number up to 65536");
    variable(name).map(|text| parse(text).ok_or_else(refusal)).transpose()
}

/// The first of these variables that is set.
fn first_set(names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| variable(name).is_some())
}

fn bad_variable(name: &str, reason: &str) -> Failure {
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
