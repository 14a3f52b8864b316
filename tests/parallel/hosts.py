"""Two hosts on one machine: network namespaces joined by a cable, or else loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile

from tests.interpreters import environment
from tests.parallel.ranks import LOOPBACK, TIMEOUT

# Reserved for documentation. They exist only inside the two namespaces, which have no other route.
ADDRESSES = ("192.0.2.1", "192.0.2.2")


class Hosts:
    def __init__(self, prefixes, address, port, variables):
        self.prefixes, self.address, self.port, self.variables = prefixes, address, port, variables

    def torchrun(self, script, *args, cwd):
        """Run one rank on each host, and return what each printed."""
        env = environment({**self.variables, "OMP_NUM_THREADS": 1})
        with contextlib.ExitStack() as stack:
            launched = []
            for rank, prefix in enumerate(self.prefixes):
                command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
                command += ["--node-rank", rank, "--master-addr", self.address]
                command += ["--master-port", self.port, script, *args]
                log = stack.enter_context(tempfile.TemporaryFile("w+"))
                process = subprocess.Popen(
                    map(str, command), env=env, cwd=cwd, stdout=log, stderr=log
                )
                stack.enter_context(process)
                stack.callback(process.terminate)  # torchrun then ends its rank.
                launched.append((process, log))
            outputs = []
            for process, log in launched:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TIMEOUT)
                log.seek(0)
                outputs.append(log.read())
                assert process.returncode == 0, outputs[-1]
            return outputs


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        try:
            prefixes = _make_namespaces(stack)
        except (OSError, subprocess.CalledProcessError):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                hosts = Hosts([[], []], *probe.getsockname(), LOOPBACK)
        else:
            hosts = Hosts(prefixes, ADDRESSES[0], 29500, {"GLOO_SOCKET_IFNAME": "cable"})
        yield hosts


def _make_namespaces(stack):
    """They have no names, and vanish with the processes that hold them, which end with this one."""
    holders = []
    for _ in ADDRESSES:
        command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holders.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        if not holders[-1].stdout.readline():
            raise OSError("network namespaces are not permitted here")
    prefixes = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]

    def ip(host, arguments):
        subprocess.run([*prefixes[host], "ip", *arguments.split()], check=True, capture_output=True)

    ip(0, f"link add cable type veth peer name cable netns {holders[1].pid}")
    for host, address in enumerate(ADDRESSES):
        ip(host, f"address add {address}/30 dev cable")
        ip(host, "link set cable up")
        ip(host, "link set lo up")
    return prefixes
