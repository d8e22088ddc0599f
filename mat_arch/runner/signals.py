"""Turn SIGINT (Ctrl-C), SIGTERM and SIGHUP into a stop request that training checks between iterations."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 2  # A second Ctrl-C within this time is ignored: a launcher may have forwarded the first.
_GPU_POLL_INTERVAL = 10  # Iterations between polls of the other ranks. Each poll makes the CPU wait for the GPU.


def ignore_stop_signals(worker: int) -> None:
    """Make a DataLoader worker ignore signals to the process group, so that the main process can save first."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class StopRequest:
    """Records a request to stop. `signal_number` is the first stop signal that this process received, or 0."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._received_at = 0.0

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Catch the stop signals within this context, except those that are already ignored, as under nohup."""
        caught = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._on_signal) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        if not self.signal_number:
            self.signal_number, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._received_at + _REPEAT_SECONDS:
            raise KeyboardInterrupt

    def poll_all_ranks(self, iteration: int) -> int:
        """Return the signal that any rank received, or 0. All ranks must call this, and get the same result."""
        if not dist.is_initialized():
            return self.signal_number
        on_gpu = dist.get_backend() == "nccl"
        if on_gpu and iteration % _GPU_POLL_INTERVAL:
            return 0
        number = torch.tensor([self.signal_number], device="cuda" if on_gpu else "cpu")
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)
