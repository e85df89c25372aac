"""Forks in each way in which a child can end, in mid-training. It needs only NumPy."""

import gc
import os
import signal
import sys

import outrigger

client = outrigger.Client({"count": outrigger.Sparse(20_000, outrigger.SGD(lr=1.0))})


def be_a_child(ending):
    global client, rows
    for call in (lambda: client.pull("count", 1), lambda: client.push({}), client.finish):
        try:
            call()
        except outrigger.UsageError as error:
            if "a forked child cannot use it" in str(error):
                continue
        os._exit(1)
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "close":
        client.close()
        del client, rows
        gc.collect()
    sys.exit(0)


for ending, status in [("exit", 0), ("close", 0), ("kill", -signal.SIGKILL)]:
    rows = client.pull("count", [1, 2])
    client.push({"count": ([1, 2], rows * 0 - 1)})
    if (child := os.fork()) == 0:
        be_a_child(ending)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, ending
client.finish()
assert (client.pull("count", [1, 2]) == 3).all() and client.stats().reconnects == 0
print("the parent is unharmed")
