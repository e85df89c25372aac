"""What a relay sees of a job, and ends that disagree about encryption."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import outrigger
from outrigger import SGD, Client, Dense

GRADIENT = np.frombuffer(b"a private gradient, 32 bytes....", np.float32)
TABLES = {"private_table": Dense(GRADIENT.shape, SGD(1), init=0)}


@contextmanager
def recording_relay(address):
    """Yields the relay's address, and the list of the chunks that have passed it."""
    host, port = address.rsplit(":", 1)
    seen = []

    def copy(source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                seen.append(chunk)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as server:
                back = threading.Thread(target=copy, args=(server, self.request))
                back.start()
                copy(self.request, server)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}", seen
        finally:
            relay.shutdown()


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_relay_sees_a_job_only_without_encryption(pserver, encrypt):
    server = pserver("--encrypt", "on" if encrypt else "off", "--job_name", "private job")
    with (
        recording_relay(server.address) as (address, seen),
        Client(TABLES, pservers=address, encrypt=encrypt, job_name="private job") as client,
    ):
        client.push({"private_table": GRADIENT})
        np.testing.assert_array_equal(client.pull("private_table"), -GRADIENT)
    for part in [b"OTRG", b"private job", b"private_table", GRADIENT.tobytes()]:
        assert (part in b"".join(seen)) != encrypt, part


def test_a_client_that_does_not_encrypt_is_refused_by_a_pserver_that_does(pserver):
    with pytest.raises(outrigger.UsageError, match="listener encrypts and the dialler does not"):
        Client(TABLES, pservers=pserver("--encrypt=on").address)
