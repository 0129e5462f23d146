"""Trains on two hosts, cuts the network between them, and resumes with the same command.

The hosts are network namespaces that this makes, joined by a virtual cable to nothing else, and
each runs torchrun. The cut loses packets silently, as a failed switch does. It needs root.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence

from benchmarks.support.arguments import SKIPPED, Parser
from ipu_lm.training.checkpoints import latest_checkpoint

ADDRESSES, CABLE = ("192.0.2.1", "192.0.2.2"), "cable"  # from a range that no network uses
_NOBODY = "02:00:00:00:00:00"
_PATIENCE_SECONDS = 900
_ROOT = str(Path(__file__).resolve().parents[1])


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@contextmanager
def two_hosts() -> Iterator[Sequence[str]]:
    hosts = [f"ipu-lm-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", CABLE, "type", "veth", "peer", CABLE, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES):
            ip("-n", host, "address", "add", f"{address}/24", "dev", CABLE)
            for device in "lo", CABLE:
                ip("-n", host, "link", "set", device, "up")
        yield hosts


@contextmanager
def partition(hosts: Sequence[str]) -> Iterator[None]:
    """Each host addresses the other's packets to a card that doesn't exist."""
    ends = list(zip(hosts, reversed(ADDRESSES)))
    for host, other in ends:
        ip("-n", host, "neighbour", "replace", other, "lladdr", _NOBODY, "dev", CABLE)
    yield
    for host, other in ends:
        ip("-n", host, "neighbour", "delete", other, "dev", CABLE)


@contextmanager
def started(hosts: Sequence[str], flags: Sequence[str], output: Path) -> Iterator[list]:
    """torchrun on each host, with two processes between them. Any still running are then ended."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"], launchers = _ROOT, []
    for index, host in enumerate(hosts):
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"]
        torchrun += [f"--nproc_per_node={2 // len(hosts)}", f"--node_rank={index}"]
        torchrun += [f"--master_addr={ADDRESSES[0]}", "--master_port=29500"]
        task = ["-m", "ipu_lm", "squad", *flags, "--output_dir", str(output)]
        with output.with_suffix(f".host{index}").open("w") as log:
            command = ["ip", "netns", "exec", host, *torchrun, *task]
            launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    try:
        yield launchers
    finally:
        for launcher in launchers:
            launcher.send_signal(signal.SIGTERM)  # which torchrun passes on
            launcher.wait()


def train(hosts: Sequence[str], flags: Sequence[str], output: Path) -> list[bytes]:
    """The files of the weights with which the run ends."""
    with started(hosts, flags, output) as launchers:
        if any(launcher.wait(_PATIENCE_SECONDS) for launcher in launchers):
            logs = sorted(output.parent.glob(f"{output.name}.host*"))
            raise SystemExit("".join(log.read_text() for log in logs))
    checkpoint = latest_checkpoint(output / "checkpoints")
    assert checkpoint is not None
    return [file.read_bytes() for file in sorted(checkpoint.path.glob("weights*"))]


def cut_off(hosts: Sequence[str], flags: Sequence[str], output: Path) -> bool:
    """Cut the network once there is a checkpoint. Return whether both hosts failed in a minute."""
    with started(hosts, flags, output) as launchers:
        while not any(output.glob("checkpoints/step-*[0-9]")) and launchers[0].poll() is None:
            time.sleep(0.01)
        ended: dict[int, float] = {}
        with partition(hosts):
            began = time.monotonic()
            while len(ended) < len(hosts) and time.monotonic() < began + _PATIENCE_SECONDS:
                for index, launcher in enumerate(launchers):
                    with suppress(subprocess.TimeoutExpired):
                        launcher.wait(0.1)
                        ended.setdefault(index, time.monotonic() - began)
        for index, seconds in sorted(ended.items()):
            status = launchers[index].returncode
            lines = output.with_suffix(f".host{index}").read_text().splitlines()
            said = next((line for line in lines if line.startswith("error: ")), "no message")
            print(f"Host {index} exited with {status}, {seconds:.0f} s after the cut: {said}")
        return all(ended.get(i, 60) < 60 and each.returncode for i, each in enumerate(launchers))


def main() -> int:
    parser = Parser(__doc__)
    parser.option("steps", 60, "of the demo preset", quick=20)
    parser.option("split", "--pipeline_stages 2 --pipeline_order zero_bubble", "the run's flags")
    arguments = parser.parse()
    flags = f"--config demo --backend cpu --do_eval False --save_steps 5 {arguments.split}".split()
    flags += ["--steps", str(arguments.steps), "--wandb", "False"]
    with ExitStack() as stack:
        if not (sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip")):
            print("Skipped: making network namespaces needs Linux, root and iproute2's `ip`")
            return SKIPPED
        try:
            hosts = stack.enter_context(two_hosts())
        except subprocess.CalledProcessError as error:
            print(f"Skipped: this system makes no network namespaces: {error.stderr.strip()}")
            return SKIPPED
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        expected = train(hosts[:1], flags, folder / "one")
        is_same = train(hosts, flags, folder / "two") == expected
        print(f"Two hosts end with the weights of one: {is_same}", flush=True)
        has_exited = cut_off(hosts, flags, folder / "cut")
        is_resumed = train(hosts, flags, folder / "cut") == expected
        is_resumed &= "Resuming from" in (folder / "cut.host0").read_text()
        print(f"The same command resumes, and ends with those weights: {is_resumed}")
    return 0 if is_same and has_exited and is_resumed else 1


if __name__ == "__main__":
    sys.exit(main())
