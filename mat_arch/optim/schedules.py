"""Learning rate schedules by name, and a warm-up that works with each."""

from collections.abc import Callable
from typing import Any

from basicsr.models import lr_scheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler


def linear_decay(optimizer: Optimizer, total_iter: int, warmup_iter: int, decay_iter: int | None = None) -> LRScheduler:
    """Decay the learning rate linearly to zero over the last `decay_iter` iterations, or from the end of the warm-up.

    The learning rate is constant before the decay, so a run can be extended from any checkpoint saved before it.
    """
    length = max(total_iter + 1 - max(warmup_iter, 1), 1)
    if decay_iter is not None:
        if not (isinstance(decay_iter, int | float) and decay_iter >= 1):
            raise ValueError(f"decay_iter is {decay_iter!r}, but must be a number of iterations, at least 1")
        length = min(length, decay_iter)
    return LambdaLR(optimizer, lambda done: min(1, (total_iter - done) / length))


SCHEDULERS: dict[str, Callable[..., LRScheduler]] = {
    name: kind
    for name, kind in vars(lr_scheduler).items()  # With any that a fork has added.
    if isinstance(kind, type) and issubclass(kind, LRScheduler) and not name.startswith("_")
} | {"MultiStepLR": lr_scheduler.MultiStepRestartLR, "LinearDecayLR": linear_decay}


def build_scheduler(optimizer: Optimizer, train: dict[str, Any]) -> LRScheduler:
    """What `train.scheduler` describes."""
    options = dict(train["scheduler"])
    kind = SCHEDULERS[options.pop("type")]
    if kind is linear_decay:
        return linear_decay(optimizer, int(train["total_iter"]), train.get("warmup_iter", -1), **options)
    return kind(optimizer, **options)


def set_learning_rates(scheduler: LRScheduler, iteration: int, warmup_iter: int) -> None:
    """Give the optimizer its rates for an iteration, counted from 1, however far behind the scheduler is."""

    def scale_rates(factor: float) -> None:
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate * factor

    scale_rates(1)  # MultiStepLR goes on from the optimizer's rate, which must not be the warm-up's.
    scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]  # Or torch warns when a resume catches up.
    while scheduler.last_epoch < iteration - 1:
        scheduler.step()
    if iteration < warmup_iter:
        scale_rates(iteration / warmup_iter)
