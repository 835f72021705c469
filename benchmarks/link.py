"""Two hosts on one machine: network namespaces, joined by a link that delays every packet.

It needs root and iproute2, and vde-wirefilter where the kernel lacks netem. It changes nothing outside the
namespaces, and removes those again. wirefilter spends CPU time on every 2 kB, so it also slows large
messages. Run as a script, this file is a relay that does the same job in packets of 64 kB.
"""

from __future__ import annotations

import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

INTERFACES = ("wire0", "wire1")
MTU = {"veth": 1500, "netem": 1500, "wirefilter": 2000, "relay": 65000}
# So that a message costs its latency, and not several round trips more while TCP's window opens again.
TCP = {
    "tcp_slow_start_after_idle": "0",
    "tcp_congestion_control": "reno",
    "tcp_rmem": "4096 33554432 33554432",
    "tcp_wmem": "4096 33554432 33554432",
}


@contextmanager
def hosts(round_trip: float, relay: bool = False) -> Iterator[tuple[list[list[str]], str]]:
    """For each host, the start of a command that runs on it; and what makes the delay, which is in ms."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        sys.exit("error: making network namespaces needs Linux, root and iproute2")
    with ExitStack() as undo:
        spaces = [f"fxembed-{os.getpid()}-{rank}" for rank in range(2)]
        for space in spaces:
            _run(f"ip netns add {space}")
            undo.callback(_run, f"ip netns delete {space}")
            for key, value in TCP.items():
                _run(f"ip netns exec {space} tee /proc/sys/net/ipv4/{key}", value)
        if not round_trip or (not relay and _has_netem(spaces[0])):
            means = "netem" if round_trip else "veth"
            _run(f"ip -n {spaces[0]} link add name {INTERFACES[0]} type veth peer name {INTERFACES[1]}")
        else:
            means = "relay" if relay else "wirefilter"
            undo.enter_context(_carrier(spaces[0], round_trip / 2, relay))
        _run(f"ip -n {spaces[0]} link set {INTERFACES[1]} netns {spaces[1]}")
        for rank, (space, interface) in enumerate(zip(spaces, INTERFACES)):
            _run(f"ip -n {space} address add 10.0.0.{rank + 1}/24 dev {interface}")
            _run(f"ip -n {space} link set {interface} mtu {MTU[means]} txqueuelen 30000 up")
            _run(f"ip -n {space} link set lo up")
            if means == "netem":
                _run(
                    f"tc -n {space} qdisc add dev {interface} root netem delay {round_trip / 2}ms limit 30000"
                )
        starts = zip(spaces, INTERFACES)
        yield (
            [f"ip netns exec {space} env GLOO_SOCKET_IFNAME={name}".split() for space, name in starts],
            means,
        )


def _has_netem(space: str) -> bool:
    add, delete = (f"tc -n {space} qdisc {verb} dev lo root netem" for verb in ("add", "delete"))
    if found := subprocess.run(add.split(), capture_output=True).returncode == 0:
        _run(delete)
    return found


@contextmanager
def _carrier(space: str, delay: float, relay: bool) -> Iterator[None]:
    """Both interfaces, in one namespace, with a process that carries packets between them."""
    if not relay and not shutil.which("wirefilter"):
        sys.exit("error: this kernel lacks netem, so install vde-wirefilter")
    with tempfile.TemporaryDirectory() as folder:
        for interface in INTERFACES:
            Path(folder, interface).write_text(f"tap://{interface}\n")  # -v takes no address with a colon
        ends = ":".join(f"{folder}/{interface}" for interface in INTERFACES)
        program = [sys.executable, __file__] if relay else ["wirefilter", "-v", ends, "-d"]
        command = ["ip", "netns", "exec", space, *program, str(delay)]
        with subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, text=True) as process:
            try:
                if "starting" not in (line := process.stderr.readline()):  # once it has made the interfaces
                    sys.exit(f"error: cannot make the link: {line}")
                yield
            finally:
                process.kill()


def _run(command: str, text: str = "") -> None:
    subprocess.run(command.split(), input=text, text=True, stdout=DEVNULL, check=True)


def _relay(delay: float) -> None:
    taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in INTERFACES]
    for tap, interface in zip(taps, INTERFACES):
        fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH", interface.encode(), 0x1002))  # TUNSETIFF: a bare tap
    print("starting", file=sys.stderr, flush=True)
    packets: deque[tuple[float, int, bytes]] = deque()  # when each is due, and where
    while True:
        wait = max(packets[0][0] - time.monotonic(), 0) if packets else None
        for tap in select.select(taps, [], [], wait)[0]:
            packets.append((time.monotonic() + delay / 1e3, taps[tap == taps[0]], os.read(tap, 1 << 16)))
        while packets and packets[0][0] <= time.monotonic():
            with suppress(OSError):  # the other interface is not up yet
                os.write(*packets.popleft()[1:])


if __name__ == "__main__":
    _relay(float(sys.argv[1]))
