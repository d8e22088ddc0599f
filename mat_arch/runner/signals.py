"""Turning Ctrl-C, SIGTERM and a lost terminal into a request that the run answers between iterations."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE = 2  # Seconds in which a second Ctrl-C is taken for a launcher's echo of the first.
_GPU_POLL = 10  # Iterations between polls of the other ranks, each of which makes the CPU wait for the GPU.


def ignore_stop_signals(worker: int) -> None:
    """Keep a loader's worker alive through a signal to the whole process group, until the main process has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class StopRequest:
    """`number` is the signal that this process received, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._since = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
        before = {number: signal.signal(number, self._note) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + _PATIENCE:
            raise KeyboardInterrupt

    def agreed(self, iteration: int) -> int:
        """The signal that any rank received, or 0. All ranks call this, and get the same answer."""
        if not dist.is_initialized():
            return self.number
        on_gpu = dist.get_backend() == "nccl"
        if on_gpu and iteration % _GPU_POLL:
            return 0
        number = torch.tensor([self.number], device="cuda" if on_gpu else "cpu")
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)
