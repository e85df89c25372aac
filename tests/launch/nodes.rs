//! Jobs of two nodes. `ci/mpi` and `ci/slurm` run the real schedulers.

use std::fs;

use crate::job::{Job, Node, count, end_all};
use crate::watched::{Watched, eventually, outrigger};

fn from_hostfile(job: &Job, node: usize, flags: &str) -> Node {
    job.start(&format!("--hostfile hosts --node_rank {node} {flags}"))
}

/// Runs two nodes with the flags from `line`, checks that each took its rank from `source`, and
/// returns what each printed.
#[track_caller]
fn assert_placed(job: &Job, source: &str, line: impl Fn(usize) -> String) -> [String; 2] {
    let endings = end_all([0, 1].map(|node| job.start(&line(node))));
    for (node, ending) in endings.iter().enumerate() {
        let place = format!("node {node} of 2 by {source} runs pserver {node}, trainer {node};");
        assert_eq!(ending.status, Some(0), "{:?}", ending.log.last());
        assert_eq!(count(ending, &place), 1, "{:?}", &ending.log[..3]);
        assert_eq!(count(ending, &format!("listening on {}:7164", job.hosts[node])), 1);
    }
    assert_eq!(endings[0].json()["samples"], 4000);
    job.assert_same_bits();
    endings.map(|ending| ending.stdout)
}

#[test]
fn open_mpi_places_the_nodes_and_only_one_prints() {
    let job = Job::new();
    let [_, second] = assert_placed(&job, "Open MPI", |node| {
        format!(
            "OMPI_COMM_WORLD_RANK={node} OMPI_COMM_WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=9 \
             --pservers {}",
            job.hosts.join(",")
        )
    });
    assert_eq!(second, "");
}

#[test]
fn slurm_places_the_nodes_and_names_the_hosts() {
    let job = Job::new();
    let [(stem, first), (_, second)] = job.hosts.each_ref().map(|it| it.rsplit_once('.').unwrap());
    assert_placed(&job, "Slurm", |node| {
        format!("SLURM_PROCID={node} SLURM_NTASKS=2 SLURM_JOB_NODELIST={stem}.[{first},{second}]")
    });
}

#[test]
fn tasks_that_share_a_host_share_out_its_pservers() {
    let job = Job::new();
    let start = |task: usize| {
        job.start(&format!(
            "SLURM_PROCID={task} SLURM_NTASKS=4 SLURM_NODEID={} SLURM_LOCALID={} \
             SLURM_TASKS_PER_NODE=2(x2) SLURM_JOB_NODELIST={} --num_trainers 2",
            task / 2,
            task % 2,
            job.hosts.join(",")
        ))
    };
    let expected = [
        ("pserver 0, trainer 0", 0, 7164),
        ("pserver 2, trainer 1", 0, 7165),
        ("pserver 1", 1, 7164),
        ("pserver 3", 1, 7165),
    ];
    for (ending, (own, host, port)) in end_all([0, 1, 2, 3].map(start)).iter().zip(expected) {
        assert_eq!(ending.status, Some(0), "{:?}", ending.log.last());
        assert_eq!(count(ending, &format!(" runs {own};")), 1, "{}", ending.log[0]);
        assert_eq!(count(ending, &format!("listening on {}:{port}", job.hosts[host])), 1);
    }
    job.assert_same_bits();
}

/// Starts one of two tasks of mpirun, each alone on its host, in a Slurm job on `allocation`.
fn in_allocation(job: &Job, task: usize, allocation: &[&str]) -> Node {
    job.start(&format!(
        "OMPI_COMM_WORLD_RANK={task} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 \
         OMPI_COMM_WORLD_LOCAL_SIZE=1 SLURM_JOB_NODELIST={}",
        allocation.join(",")
    ))
}

#[test]
fn mpirun_that_leaves_out_the_first_host_of_its_allocation_is_refused() {
    let job = Job::new();
    // The first address is reserved for documentation. Nothing dials it, as nothing starts.
    let ending = in_allocation(&job, 0, &["203.0.113.1", &job.hosts[0], &job.hosts[1]]).end();
    ending.assert_failed(2, "pserver 0 is placed on 203.0.113.1");
    ending.assert_failed(2, "give --hostfile");
    assert_eq!(count(&ending, "started "), 0);
}

#[test]
fn mpirun_may_use_the_first_hosts_of_its_allocation() {
    let job = Job::new();
    let allocation = [&*job.hosts[0], &job.hosts[1], "127.0.0.1"];
    for ending in end_all([0, 1].map(|task| in_allocation(&job, task, &allocation))) {
        assert_eq!(ending.status, Some(0), "{:?}", ending.log.last());
    }
    job.assert_same_bits();
}

#[test]
fn a_pserver_that_missed_a_goodbye_does_not_hold_up_the_end() {
    let job = Job::new();
    let flags = "--batch_size 100";
    end_all([0, 1].map(|node| from_hostfile(&job, node, flags)))[0].json();

    let first = from_hostfile(&job, 0, flags);
    first.await_line(|line| line.contains("this job has already finished"));
    eventually("trainer 0 to exit", || job.processes("--trainer_id=0").is_empty().then_some(()));
    let [first, second] = end_all([first, from_hostfile(&job, 1, flags)]);
    assert_eq!([&first.json()["steps"], &second.json()["steps"]], [20, 20]);
    assert_eq!(count(&second, "] the job has finished"), 0, "pserver 1 was meant to be stopped");
}

#[test]
fn paddles_variables_place_the_nodes() {
    let job = Job::new();
    assert_placed(&job, "--trainer_id", |node| {
        let pservers = job.hosts.join(",");
        format!("PADDLE_TRAINER_ID={node} PADDLE_NUM_GRADIENT_SERVERS=2 PADDLE_PSERVERS={pservers}")
    });
}

#[test]
fn a_node_finds_its_own_line_in_a_hostfile() {
    let job = Job::new();
    assert_placed(&job, "its address in --hostfile", |node| {
        format!("--hostfile hosts --host {}", job.hosts[node])
    });
}

#[test]
fn every_node_ends_with_the_first_cause() {
    let job = Job::new();
    let nodes = [from_hostfile(&job, 0, ""), from_hostfile(&job, 1, "--train_data absent.csv")];
    for ending in end_all(nodes) {
        ending.assert_failed(2, &format!("error: trainer 1 on {}: ", job.hosts[1]));
        ending.assert_failed(2, "absent.csv");
    }
}

#[test]
fn a_lost_node_is_named_before_those_that_gave_up_on_it() {
    let job = Job::new();
    let [first, mut second] = [0, 1].map(|node| from_hostfile(&job, node, "--reconnect_timeout 5"));
    second.release();
    first.await_hold();
    second.signal("KILL");
    first.end().assert_failed(1, &format!("error: node 1 on {} was lost", job.hosts[1]));
}

#[test]
fn either_node_may_be_killed_and_started_again() {
    for lost in [0, 1] {
        let job = Job::new();
        let mut nodes = [0, 1].map(|node| from_hostfile(&job, node, ""));
        nodes[1 - lost].release();
        nodes[lost].await_hold();
        let [first, second] = nodes;
        let (killed, kept) = if lost == 0 { (first, second) } else { (second, first) };
        drop(killed);
        let rank = format!("--trainer_id={lost}");
        let folder = format!("pserver-{lost}");
        eventually("its children to die", || {
            (job.processes(&rank).is_empty() && job.processes(&folder).is_empty()).then_some(())
        });
        for ending in end_all([from_hostfile(&job, lost, ""), kept]) {
            assert_eq!(ending.json()["process_restarts"], 0);
        }
        job.assert_same_bits();
    }
}

#[test]
fn either_host_may_be_replaced_by_one_with_an_empty_disk() {
    for lost in [0, 1] {
        let job = Job::new();
        let disks = ["out", "out-1"].map(|name| job.path(name));
        let start = |node: usize| {
            from_hostfile(&job, node, &format!("--save_dir {}", disks[node].display()))
        };
        let [mut kept, killed] = [1 - lost, lost].map(start);
        kept.release();
        killed.await_hold();
        drop(killed);
        let (rank, folder) = (format!("--trainer_id={lost}"), format!("pserver-{lost}"));
        eventually("its children to die", || {
            (job.processes(&rank).is_empty() && job.processes(&folder).is_empty()).then_some(())
        });
        fs::remove_dir_all(&disks[lost]).unwrap();

        let endings = end_all([start(lost), kept]);
        for ending in &endings {
            assert_eq!(ending.json()["process_restarts"], 0);
        }
        assert_eq!(count(&endings[0], "step=1 "), 0, "it began again from zero");
        job.assert_same_bits();
    }
}

#[test]
fn a_node_that_is_running_already_or_has_other_flags_harms_nobody() {
    let job = Job::new();
    let flags = "--num_pservers 1";
    let mut nodes = [0, 1].map(|node| from_hostfile(&job, node, flags));
    nodes[1].release();
    nodes[0].await_hold();
    from_hostfile(&job, 1, flags).end().assert_failed(2, "is running already");
    from_hostfile(&job, 1, "--num_pservers 1 --num_trainers 4")
        .end()
        .assert_failed(2, "give every node the same flags");
    for ending in end_all(nodes) {
        assert_eq!(ending.json()["process_restarts"], 0);
    }
    job.assert_same_bits();
}

#[test]
fn a_node_does_not_trust_an_open_listener_where_it_expects_a_pserver_of_its_job() {
    let job = Job::new();
    let flags = format!("pserver --insecure --host {} --save_dir open", job.hosts[0]);
    let mut open = outrigger(&flags);
    open.current_dir(job.path("")).env("OUTRIGGER_TOKEN_DIR", job.path("another-user"));
    let _open = Watched::start(&mut open);
    from_hostfile(&job, 1, "--num_pservers 1").end().assert_failed(2, "the token is wrong");
}

#[test]
fn a_place_that_makes_no_sense_is_refused_before_anything_starts() {
    let job = Job::new();
    job.write("bad", "127.0.0.1\n127.0.0.2 slots=two\n");
    for (line, words) in [
        ("--hostfile bad", "bad:2: for slots"),
        ("--hostfile hosts", "are all this host"),
        ("--hostfile hosts --node_rank 2", "the job has 2 node(s)"),
        ("--num_trainers 2 --num_gradient_servers 3", "give only one"),
        ("--num_pservers 3 --pservers 127.0.0.1", "--pservers names 1"),
        ("--pservers 127.0.0.1:9000,127.0.0.1:9001 --ports_num 2", "two shards at 127.0.0.1:9001"),
        ("--num_pservers 2 --port 65535", "check --port"),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "names no hosts"),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=\"2\""),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PADDLE_TRAINER_ID=0", "rank 1"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_NODELIST=n[1-", "not closed"),
        ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_JOB_NODELIST=127.0.0.[1-2]", "srun outrigger"),
    ] {
        let ending = job.run(line);
        ending.assert_failed(2, words);
        assert_eq!(count(&ending, "started "), 0, "{line}");
    }
}
