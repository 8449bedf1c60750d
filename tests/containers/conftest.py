"""Podman, a wheel server and a one-node Slurm, each on a private socket or port. No other process is stopped."""

import os
import platform
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers import CHECKOUT, run_command

TOOLS_DIRECTORY = Path(os.environ.get("CONTAINER_TOOLS", CHECKOUT / "cache" / "container-tools")).absolute()
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={directory}/munge.socket
SlurmUser=root
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=20000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def wait_until(condition):
    for _ in range(300):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("A service did not start within 30 s")


@contextmanager
def run_in_background(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield
        finally:
            process.terminate()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def tools():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}:{TOOLS_DIRECTORY}/apptainer/bin")
        # Root in a restricted machine lacks a capability that Apptainer would otherwise pass to the container.
        patch.setenv("APPTAINER_NO_PRIVS", "1")
        yield TOOLS_DIRECTORY


@pytest.fixture(scope="session")
def pip_options(tools):
    handler = partial(SimpleHTTPRequestHandler, directory=tools / "wheels")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"--no-index --find-links http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def podman(tools):
    """The address of a Podman service that has the image `localhost/base`."""
    with tempfile.TemporaryDirectory() as directory:
        command = ["podman", f"--root={directory}/root", f"--runroot={directory}/run", f"--tmpdir={directory}/tmp"]
        command += [
            "--runtime=runc",
            "--cgroup-manager=cgroupfs",
            "--storage-opt=overlay.skip_mount_home=true",
            "--storage-driver=overlay",
        ]
        run_command(
            *command, "import", "--change=ENV PATH=/usr/local/bin:/usr/bin:/bin", tools / "base.tar", "localhost/base"
        )
        address = f"unix://{directory}/socket"
        with run_in_background(*command, "system", "service", "--time=0", address):
            wait_until(Path(directory, "socket").exists)
            yield address
        run_command(*command, "rmi", "--all", "--force")


@pytest.fixture
def slurm(monkeypatch):
    """Start a one-node Slurm cluster, and yield the path of the controller's log."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)
        host = platform.node().partition(".")[0]
        config_path = directory / "slurm.conf"
        config_path.write_text(
            SLURM_CONF.format(host=host, directory=directory, ports=[find_free_port(), find_free_port()])
        )
        # Snakemake clears SLURM_CONF before it calls srun.
        (directory / "srun").write_text(f'#!/bin/sh\nSLURM_CONF={config_path} exec {shutil.which("srun")} "$@"\n')
        (directory / "srun").chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_CONF", str(config_path))
        run_command("mungekey", "--create", f"--keyfile={directory}/munge.key")
        file_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        stack.enter_context(
            run_in_background("munged", "--foreground", f"--socket={directory}/munge.socket", *file_options)
        )
        wait_until((directory / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(run_in_background(daemon, "-D", "-f", config_path))
        wait_until(lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True, check=False).stdout)
        stack.callback(run_command, "scancel", "--partition=main")
        yield directory / "slurmctld.log"
