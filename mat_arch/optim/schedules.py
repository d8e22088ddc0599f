"""Build the learning-rate scheduler that an option file names, and apply a linear warm-up on top of it."""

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
    name: factory
    for name, factory in vars(lr_scheduler).items()  # This includes schedulers added by a fork of BasicSR.
    if isinstance(factory, type) and issubclass(factory, LRScheduler) and not name.startswith("_")
} | {"MultiStepLR": lr_scheduler.MultiStepRestartLR, "LinearDecayLR": linear_decay}


def build_scheduler(optimizer: Optimizer, train: dict[str, Any]) -> LRScheduler:
    """Return the scheduler that `train.scheduler` describes."""
    options = dict(train["scheduler"])
    factory = SCHEDULERS[options.pop("type")]
    if factory is linear_decay:
        return linear_decay(optimizer, int(train["total_iter"]), train.get("warmup_iter", -1), **options)
    return factory(optimizer, **options)


def set_learning_rates(scheduler: LRScheduler, iteration: int, warmup_iter: int) -> None:
    """Step the scheduler up to `iteration` (counted from 1) and set the optimizer's learning rates, with warm-up."""

    def set_scaled_lr(factor: float) -> None:
        for group, lr in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = lr * factor

    set_scaled_lr(1)  # Undo the warm-up first: MultiStepLR computes the next value from the optimizer's current one.
    scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]  # Avoids torch's warning on resume.
    while scheduler.last_epoch < iteration - 1:
        scheduler.step()
    if iteration < warmup_iter:
        set_scaled_lr(iteration / warmup_iter)
