"""Runs a function as each client of a job, on the loopback interface."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

# The clients are forks of one process, which pays for the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.export", "pytest", "tickwise.dtensor"])


def _client(function, args, environment, rendezvous, rank, count, timeout):
    faulthandler.enable()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", rendezvous, timedelta(seconds=timeout), world_size=count, rank=rank
    )
    function(*args)
    sys.stdout.flush()
    dist.destroy_process_group()


def run_clients(count, function, *args, timeout=120, deadline=400):
    """The exit codes. A client waits `timeout` seconds for another, and is killed at `deadline`."""
    with tempfile.TemporaryDirectory() as folder:
        shared = function, args, dict(os.environ), f"file://{folder}/rendezvous"
        clients = [
            CONTEXT.Process(target=_client, args=(*shared, rank, count, timeout))
            for rank in range(count)
        ]
        end = time.monotonic() + deadline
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
