"""Where a process's rank and options come from."""

import pytest

import outrigger
from outrigger import SGD, Client, Dense
from outrigger._options import READERS, Options, resolve

TABLES = {"w": Dense((), SGD(1), init=5)}
TORCHRUN = "RANK=1 WORLD_SIZE=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3"
SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=4"


@pytest.fixture
def export(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*it.split("=")) for it in variables.split()]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1)),
        (f"{TORCHRUN} {OPEN_MPI} {SRUN}", (1, 2)),
        (f"{OPEN_MPI} {SRUN}", (2, 3)),
        (f"PMI_RANK=4 PMI_SIZE=5 {SRUN}", (4, 5)),
        (SRUN, (3, 4)),
        ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        ("PADDLE_TRAINER_ID=5 PADDLE_NUM_GRADIENT_SERVERS=6", (5, 6)),
        ("PADDLE_INIT_TRAINER_ID=6 PADDLE_INIT_NUM_GRADIENT_SERVERS=7 PADDLE_TRAINER_ID=0", (6, 7)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(export, pserver, variables, place):
    export(variables)
    with Client(TABLES, pservers=pserver().address) as client:
        assert (client.rank, client.world_size) == place


def test_ranks_share_a_host_also_where_srun_sets_the_variables_of_pmi(export):
    export(f"{SRUN} PMI_RANK=3 PMI_SIZE=4 SLURM_STEP_TASKS_PER_NODE=4 SLURM_SRUN_COMM_PORT=9")
    found = resolve({})
    assert (found.rank, found.world_size, found.single_host_job) == (3, 4, "SLURM_SRUN_COMM_PORT=9")


def test_an_argument_comes_before_our_variable_and_that_before_paddles(export):
    export(f"{TORCHRUN} OUTRIGGER_SEED=1 OUTRIGGER_PORT=2 PADDLE_INIT_PORT=3 PADDLE_SPIN_US=4")
    export("PADDLE_INIT_PORTS_NUM=5 PADDLE_PORTS_NUM=6 PADDLE_PSERVERS=a,b:7")
    export("OUTRIGGER_REPLAY_MEMORY=2KiB")
    found = resolve({"seed": 0, "port": None, "rank": 8, "world_size": 9})
    assert (found.seed, found.port, found.ports_num, found.spin_us) == (0, 2, 5, 500)
    assert (found.pservers, found.rank, found.replay_memory) == (["a", "b:7"], 8, 2048)
    assert READERS.keys() == Options.__annotations__.keys()


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ("RANK=1", {}, "WORLD_SIZE is not set beside it"),
        ("RANK=2 WORLD_SIZE=2", {}, 'RANK="2": it is not below WORLD_SIZE, 2'),
        ("OUTRIGGER_PORT=http", {}, "OUTRIGGER_PORT='http': give a whole number"),
        ("OUTRIGGER_TOKEN=", {}, "the token in OUTRIGGER_TOKEN is empty"),
        (OPEN_MPI, {}, "3 ranks that may be on several hosts need pservers"),
        ("", {"rank": 0}, "give both, or neither"),
        (
            "",
            {"rank": 2, "world_size": 2, "pservers": "localhost"},
            "rank 2 is not below world_size 2",
        ),
        ("", {"seed": -1}, "seed=-1"),
        ("", {"replay_memory": "much"}, "whole number of bytes"),
        ("", {"reconnect_timeout": float("inf")}, "a number of seconds"),
        ("", {"pservers": 7164}, "give HOST or HOST:PORT"),
        ("", {"pservers": "localhost:70000"}, "the port is not a number up to 65535"),
        (
            "",
            {"pservers": "localhost:0"},
            "nothing listens at localhost:0; check pservers and port",
        ),
        ("", {"pservers": "localhost,localhost"}, "is listed as two shards"),
        ("", {"rdma_tcp": "udp"}, "choose tcp, rdma or shm"),
        ("OUTRIGGER_ENCRYPT=maybe", {}, 'encrypt="maybe": choose on, off or auto'),
        ("", {"encrypt": True, "rdma_tcp": "shm"}, "shm cannot be encrypted"),
        ("", {"rdma_devices": "mlx5_0,mlx5_1:x"}, 'rdma_devices="mlx5_1:x": write NAME'),
        ("", {"rdma_strict_ordering": "perhaps"}, "give True or False"),
        ("", {"io_threads": 0}, "a whole number from 1"),
        ("", {"token_file": "absent"}, "check token_file"),
    ],
)
def test_a_wrong_option_is_named(export, variables, options, words):
    export(variables)
    with pytest.raises(outrigger.UsageError, match=words):
        Client(TABLES, **options)


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="no option 'pserver'"):
        Client(TABLES, pserver="localhost")
