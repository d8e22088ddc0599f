"""What a run shows of itself: a bar on a terminal, plain lines in the log, and curves in TensorBoard."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from basicsr.utils import get_root_logger, init_wandb_logger
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from mat_arch.errors import InputError
from mat_arch.plugin.option_files import Options


class Progress:
    """Takes the place of BasicSR's MessageLogger, which loses the curves of any run with "debug" in its name."""

    def __init__(self, opt: Options, start: int, epoch_at: Callable[[int], int]) -> None:
        self._opt, self._start, self._epoch_at = opt, start, epoch_at
        self._total = opt["train"]["total_iter"]
        self._since = time.monotonic()
        self.board: Any = None

    def open_board(self) -> Any:
        """The TensorBoard writer, if the options ask for one. It hides what a killed run wrote past its last save."""
        logger = self._opt["logger"]
        with_wandb = logger.get("wandb", {}).get("project") is not None
        if with_wandb:
            init_wandb_logger(self._opt)  # It reads the writer's files.
        if self._opt["rank"] == 0 and (logger["use_tb_logger"] or with_wandb):
            from torch.utils.tensorboard import SummaryWriter

            folder = Path("tb_logger", self._opt["name"])
            self.board = SummaryWriter(str(folder), purge_step=self._start + 1, flush_secs=10)
        return self.board

    @contextmanager
    def bar(self) -> Iterator[tqdm]:
        """A bar that shows on a terminal only, and stays below the lines of the log."""
        self.reset_start_time()
        hidden = None if self._opt["rank"] == 0 else True
        bar = tqdm(total=self._total, initial=self._start, disable=hidden, mininterval=0.5, dynamic_ncols=True)
        with bar, logging_redirect_tqdm([get_root_logger()]):
            yield bar

    def reset_start_time(self) -> None:
        self._since = time.monotonic()

    def __call__(self, values: dict[str, Any]) -> None:
        iteration, rates, seconds, waited = (values.pop(key) for key in ("iter", "lrs", "time", "data_time"))
        del values["epoch"]
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:  # Other models go on.
            raise InputError(f"{broken[0]} is not finite at iteration {iteration:,}. Lower the rate, and resume.")
        pace = (time.monotonic() - self._since) / (iteration - self._start)
        get_root_logger().info(
            f"[epoch: {self._epoch_at(iteration)}, iter: {iteration:,}/{self._total:,}, "
            f"lr: {', '.join(f'{rate:.3e}' for rate in rates)}] "
            f"[eta: {timedelta(seconds=round(pace * (self._total - iteration)))}, "
            f"time (data): {seconds:.3f} ({waited:.3f})] "
            + " ".join(f"{name}: {value:.4e}" for name, value in values.items())
        )
        if self.board:
            curves = {f"losses/{name}" if name.startswith("l_") else name: value for name, value in values.items()}
            for name, value in (curves | {"train/lr": rates[0], "train/seconds_per_iteration": seconds}).items():
                self.board.add_scalar(name, value, iteration)
