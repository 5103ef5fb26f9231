"""Runs a function as each client of a job, as torchrun would, but on loopback only."""

import faulthandler
import multiprocessing
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from tickwise import dtensor

# The clients are forks of one process, which pays for the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.export", "pytest", "tickwise.dtensor"])

DEADLINE_SECONDS = 400


def _client(function, args, environment):
    faulthandler.enable()
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*args)
    dtensor.shutdown_accelerator_system()


def run_clients(count, function, *args):
    """The exit codes, with None for a client that had to be killed at the deadline."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    job = {
        **os.environ,
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
    }
    clients = [
        CONTEXT.Process(target=_client, args=(function, args, {**job, "RANK": str(rank)}))
        for rank in range(count)
    ]
    end = time.monotonic() + DEADLINE_SECONDS
    try:
        for client in clients:
            client.start()
        for client in clients:
            client.join(max(0, end - time.monotonic()))
        return [client.exitcode for client in clients]
    finally:
        for client in clients:
            if client.is_alive():
                client.kill()


def everyones(value):
    values = [None] * dtensor.num_clients()
    dist.all_gather_object(values, value)
    return values


def assert_all_raise(kind, message, call, *args):
    with pytest.raises(kind, match=message) as caught:
        call(*args)
    assert len(set(everyones((caught.type, str(caught.value))))) == 1
