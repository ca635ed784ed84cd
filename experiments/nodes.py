"""A cluster on one machine: three nodes, each in a network namespace, with Slurm and its accounting, or with Dask.

It needs root, and Debian's slurmctld, slurmd, slurmdbd, munge, mariadb-server and iproute2. All runs in private
namespaces: no packet leaves them, and no process outlives the experiment. The nodes share the machine's disk.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

NODES = ("n1", "n2", "n3")
HEAD = "10.77.0.1"


def enter_namespaces() -> None:
    """Start this program again below the first process of new namespaces, which reaps orphans."""
    if "NAGO_IN_NAMESPACES" not in os.environ:
        unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*unshare, "bash", "-c", '"$@"; exit', "bash", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"NAGO_IN_NAMESPACES": "1"})


def run(line: str) -> str:
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {seconds} s.")
        time.sleep(0.5)


def _succeeds(line: str) -> bool:
    return subprocess.run(line.split(), capture_output=True).returncode == 0


def _address(node: str) -> str:
    return f"10.77.0.{10 + NODES.index(node)}"


class Nodes:
    """The network. `folder` holds the daemons' files and logs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.chmod(0o755)
        run("mount -t tmpfs none /run")
        for line in "link set lo up", "link add head type bridge", f"addr add {HEAD}/24 dev head", "link set head up":
            run(f"ip {line}")
        for node in NODES:
            run(f"ip netns add {node}")
            run(f"ip link add to-{node} master head type veth peer name eth0 netns {node}")
            for line in "link set lo up", f"addr add {_address(node)}/24 dev eth0", "link set eth0 up":
                run(f"ip -n {node} {line}")
            self.plug(node, is_in=True)

    def plug(self, node: str, is_in: bool) -> None:
        run(f"ip link set to-{node} {'up' if is_in else 'down'}")

    def start(self, name: str, *command: str, node: str | None = None) -> subprocess.Popen[bytes]:
        inside = ["nsenter", f"--net=/run/netns/{node}"] if node else []
        with (self.folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen([*inside, *command], stdout=log, stderr=log)


class SlurmNodes(Nodes):
    """Two cores a node. Slurm's waits are cut short, so that it finds a dead node within half a minute."""

    def __init__(self, folder: Path, submit_limit: int) -> None:
        super().__init__(folder)
        host = socket.gethostname().partition(".")[0]
        munge = f"socket={folder}/munge.sock"
        self._write(
            "slurm.conf",
            f"""ClusterName=test SlurmctldHost={host}({HEAD}) SlurmUser=root AuthInfo={munge},cred_expire=20
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n SlurmctldPidFile={folder}/ctld.pid
            SlurmdPidFile={folder}/%n.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            MailProg=/bin/true SelectType=select/cons_tres SelectTypeParameters=CR_Core ReturnToService=2
            SlurmdParameters=config_overrides SlurmdTimeout=20 MessageTimeout=5 AccountingStorageEnforce=limits
            AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost={HEAD}
            AccountingStoragePass={folder}/munge.sock""".split()
            + [f"NodeName={node} NodeAddr={_address(node)} CPUs=2 RealMemory=4000" for node in NODES]
            + ["PartitionName=all Nodes=ALL Default=YES State=UP"],
        )
        self._write(
            "slurmdbd.conf",
            f"""AuthInfo={munge} DbdHost={host} DbdAddr={HEAD} SlurmUser=root PidFile={folder}/dbd.pid
            StorageType=accounting_storage/mysql StorageHost=127.0.0.1 StorageUser=root""".split(),
        )
        (folder / "slurmdbd.conf").chmod(0o600)
        self._write("cgroup.conf", ["CgroupPlugin=cgroup/v1"])
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        self._start_accounting(submit_limit)
        self.start_controller()
        for node in NODES:
            self.start(node, "slurmd", "-D", "-N", node, node=node)
        wait_for(lambda: _succeeds("sinfo") and run("sinfo -h -N -o %t").split() == ["idle"] * len(NODES))

    def _write(self, name: str, lines: list[str]) -> None:
        (self.folder / name).write_text("\n".join(lines) + "\n")

    def _start_accounting(self, submit_limit: int) -> None:
        folder = self.folder
        run(f"mungekey --create --keyfile {folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("munge", "munged", "--foreground", f"--socket={folder}/munge.sock", *files)
        database = "--no-defaults", "--user=root", f"--datadir={folder}/db"
        run(f"mariadb-install-db {' '.join(database)} --auth-root-authentication-method=normal")
        self.start("db", "mariadbd", *database, "--bind-address=127.0.0.1", f"--socket={folder}/db.sock")
        wait_for((folder / "db.sock").exists)
        self.start("dbd", "slurmdbd", "-D")
        wait_for(lambda: _succeeds("sacctmgr -i add cluster test"))
        run(f"sacctmgr -i modify user root set MaxSubmitJobs={submit_limit}")

    def start_controller(self) -> None:
        self.controller = self.start("controller", "slurmctld", "-D")


class DaskNodes(Nodes):
    """One worker a node, over TLS. As under a service manager, a worker that ends is started again."""

    def __init__(self, folder: Path) -> None:
        import distributed

        super().__init__(folder)
        security = distributed.Security.temporary()
        texts = {
            "tls_ca": security.tls_ca_file,
            "tls_cert": security.tls_client_cert,
            "tls_key": security.tls_client_key,
        }
        for name, text in texts.items():
            (folder / name).write_text(text)
        self.settings = {"address": f"tls://{HEAD}:8786"} | {name: str(folder / name) for name in texts}
        self._tls = [f"--tls-ca-file={folder}/tls_ca", f"--tls-cert={folder}/tls_cert", f"--tls-key={folder}/tls_key"]
        os.environ["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = "15s"
        self.start_controller()
        for node in NODES:
            worker = [sys.executable, "-m", "dask", "worker", self.settings["address"], f"--host={_address(node)}"]
            worker += ["--nthreads=2", "--no-dashboard", f"--local-directory={folder}/{node}", *self._tls]
            self.start(node, "bash", "-c", 'while true; do "$@"; sleep 1; done', "bash", *worker, node=node)
        wait_for(lambda: all("Registered to" in (folder / f"{node}.log").read_text() for node in NODES))

    def start_controller(self) -> None:
        listening = "--protocol=tls", f"--host={HEAD}", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        self.controller = self.start("controller", sys.executable, "-m", "dask", "scheduler", *listening, *self._tls)
