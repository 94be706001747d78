"""The flags that spread training over devices and processes."""

import dataclasses
import signal
import sys

import jax
from jax.sharding import Mesh

from dflash_jax import checks

_LOOPBACK = "localhost", "127.0.0.1", "[::1]"


@dataclasses.dataclass(frozen=True)
class ClusterFlags:
    """For several hosts, run the same command on each, with its own --process-id and an --out that they share."""

    devices: int | None = None
    """Divide each step among this many devices in all. Default: one, or all that several processes have."""
    coordinator_address: str | None = None
    """HOST:PORT, where process 0 listens."""
    num_processes: int | None = None
    """How many train together."""
    process_id: int | None = None
    """This one's number, from 0."""

    def join(self) -> None:
        """Waits for any other processes. It must come before JAX looks for devices."""
        given = self.coordinator_address, self.num_processes, self.process_id
        if given == (None, None, None):
            return
        if None in given:
            raise ValueError("--coordinator-address, --num-processes and --process-id go together")
        host, _, port = str(self.coordinator_address).rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"--coordinator-address must be HOST:PORT, not {self.coordinator_address!r}")
        checks.integer("--process-id", self.process_id, 0, checks.integer("--num-processes", self.num_processes, 1) - 1)
        # By default JAX listens on every interface, and asks cloud services for the settings that it is not given.
        listening = self.coordinator_address if host in _LOOPBACK else None
        if sys.stderr.isatty():
            print(f"Waiting for {self.num_processes} processes at {self.coordinator_address}.", file=sys.stderr)
        before = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler cannot end this wait.
        try:
            jax.distributed.initialize(
                *given, cluster_detection_method="deactivate", coordinator_bind_address=listening
            )
        finally:
            signal.signal(signal.SIGINT, before)

    def mesh(self) -> Mesh | None:
        processes, devices = jax.process_count(), jax.devices()
        if self.devices is None:
            return None if processes == 1 else Mesh(devices, ("data",))
        each, rest = divmod(checks.integer("--devices", self.devices, 1, len(devices)), processes)
        chosen = [device for process in range(processes) for device in jax.local_devices(process)[:each]]
        if rest or len(chosen) < self.devices:
            raise ValueError(f"--devices {self.devices} cannot be taken equally from {processes} processes")
        return Mesh(chosen, ("data",))
