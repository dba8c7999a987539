"""A cluster's TLS. Only OpenSSL 3.4 and later, as in conda-forge's Python, have the fault."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpurail.dask import keys


def connected(security):
    near, far = socket.socketpair()
    with ThreadPoolExecutor() as pool:
        listening = security.get_listen_args("scheduler")["ssl_context"]
        server = pool.submit(listening.wrap_socket, near, server_side=True)
        client = security.get_connection_args("worker")["ssl_context"].wrap_socket(far)
        return server.result(), client


def test_a_broken_connection_leaves_the_others_alone():
    for name, data in zip(("certificate", "key"), keys.fresh_key(), strict=True):
        Path(name).write_bytes(data)
    security = keys.security(("certificate", "key"))
    (broken, gone), (healthy, peer) = connected(security), connected(security)
    with broken, healthy, peer:
        gone.close()
        with pytest.raises(OSError):
            broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
