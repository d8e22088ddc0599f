"""One training run, as the parts that BasicSR's `train_pipeline` asks for."""

import random
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from basicsr.data import build_dataloader, build_dataset
from basicsr.utils import get_root_logger
from torch import nn

from mat_arch.errors import InputError
from mat_arch.models.choice import build_model
from mat_arch.models.mat_model import MATModel
from mat_arch.models.weights import fitted_weights
from mat_arch.plugin.batches import Plan, batches
from mat_arch.plugin.launch import from_first_rank
from mat_arch.plugin.option_files import Options
from mat_arch.plugin.progress import Progress
from mat_arch.plugin.runs import check_state, read_state, state_to_resume, weights_of
from mat_arch.plugin.stopping import StopRequest


class Training:
    """To BasicSR's loop this is the loader and sampler of one epoch that lasts exactly to `total_iter`.

    The loop asks for a batch when an iteration is logged, saved and validated, so that is where a run can stop.
    Making one finds the state to resume from, and checks the weights to start from against `net`.
    """

    def __init__(self, opt: Options, net: nn.Module, notes: list[str], cleanup: ExitStack) -> None:
        self.opt, self._notes, self._cleanup = opt, notes, cleanup
        self.state = self._find_state()
        self._check_weights(net)
        self.start = self.state["iter"] if self.state else 0
        if "manual_seed" not in opt:
            opt["manual_seed"] = from_first_rank((self.state or {}).get("seed", random.randint(1, 10000)))
        self.plan = Plan.of(opt)
        opt["train"]["effective_batch"] = self.plan.batch
        if (before := (self.state or {}).get("effective_batch")) not in (None, self.plan.batch):
            notes.append(f"The effective batch was {before} until now. To keep it, set train.effective_batch.")
        self.progress = Progress(opt, self.start, self._epoch_at)
        self.stop = StopRequest()

    def _find_state(self) -> dict[str, Any] | None:
        opt = self.opt
        path = from_first_rank(state_to_resume(opt, opt["auto_resume"], self._notes) if opt["rank"] == 0 else None)
        if path is None:
            return None
        state = read_state(path)
        check_state(path, state, opt)
        for network in [key for key in opt if key.startswith("network_")]:
            if network not in opt["path"].get("ignore_resume_networks", ()):
                letter = network.removeprefix("network_")
                opt["path"] |= {
                    f"pretrain_{network}": str(weights_of(path, state["iter"], letter)),
                    f"param_key_{letter}": "params",
                    f"strict_load_{letter}": True,
                }
        opt["path"]["resume_state"] = str(path)
        return state

    def _check_weights(self, net: nn.Module) -> None:
        paths = self.opt["path"]
        if "pretrain_network_g" not in paths:
            return
        weights = Path(paths["pretrain_network_g"])
        fitted, _ = fitted_weights(
            net, weights, paths.get("param_key_g", "params"), paths["strict_load_g"], resuming=bool(self.state)
        )
        paths["param_key_g"] = fitted.key  # BasicSR's own models need an entry that exists.
        if not self.state and weights.resolve().is_relative_to(Path(paths["experiments_root"]).resolve()):
            raise InputError(
                f"path.pretrain_network_g is {weights}, in the folder that this run would archive. Give the run "
                "another `name`."
            )

    def loaders(self, opt: Options, logger: Any) -> tuple["Training", "Training", list[Any], int, int]:
        """In place of `create_train_val_dataloader`."""
        self._dataset = build_dataset(opt["datasets"]["train"])
        if not len(self._dataset):
            raise InputError("datasets.train holds no images. Check its paths.")
        benchmarks = [options for key, options in opt["datasets"].items() if key != "train"]
        self._val_loaders = [build_dataloader(build_dataset(options), options) for options in benchmarks]
        plan, total = self.plan, opt["train"]["total_iter"]
        passes = -(-plan.batch // (plan.at_once * plan.world_size))
        logger.info(
            f"{total:,} iterations on {len(self._dataset):,} images. Effective batch: {plan.batch} (devices: "
            f"{plan.world_size * max(opt['num_gpu'], 1)} {'GPU' if opt['num_gpu'] else 'CPU'}, accumulated passes: "
            f"{passes}, batch_size_per_gpu: {opt['datasets']['train']['batch_size_per_gpu']})."
        )
        epoch = self._epoch_at(self.start)
        if self.state:
            self.state["epoch"] = epoch  # The loop runs from there to the epoch returned here: once.
        return self, self, self._val_loaders, epoch, total

    def _epoch_at(self, iteration: int) -> int:
        return iteration * self.plan.batch // len(self._dataset)

    def build_model(self, opt: Options) -> Any:
        self.model = self._model = build_model(opt)
        if isinstance(self._model, MATModel):
            self._model.interrupted = lambda: bool(self.stop.number)
        return self._model

    def set_epoch(self, epoch: int) -> None:
        """The sampler's one duty, which `batches` has no need of."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._cleanup.enter_context(closing(self._iterations()))

    def _iterations(self) -> Generator[dict[str, Any], None, None]:
        opt, model = self.opt, self._model
        self._cleanup.enter_context(self.stop.listening())
        if self.state and (self.start % opt["val"]["val_freq"] == 0 or self.start == self.state.get("total_iter")):
            # BasicSR saves and then validates, so a state never knows its own scores.
            for loader in self._val_loaders:
                model.validation(loader, self.start, self.progress.board, opt["val"]["save_img"])
        iterations = range(self.start + 1, opt["train"]["total_iter"] + 1)
        with closing(batches(self._dataset, self.plan, iterations, opt)) as stream, self.progress.bar() as bar:
            for iteration in iterations:
                try:
                    batch = next(stream)
                except InputError:
                    self._save(iteration - 1)
                    raise
                self.plan.seed_step(iteration)
                yield batch
                if bar.update() and isinstance(model, MATModel):
                    bar.set_postfix(loss=f"{model.last_loss:.4g}")
                if number := self.stop.agreed(iteration):
                    self._save(iteration)
                    from_first_rank(None)  # A launcher may kill every rank as soon as one has ended.
                    sys.exit(128 + number)

    def _save(self, iteration: int) -> None:
        if iteration > self.start:
            self._model.save(self._epoch_at(iteration), iteration)
            get_root_logger().info(f"Stopped and saved at iteration {iteration:,}. Continue with --auto_resume.")
