"""MATModel: BasicSR's SRModel, with a step, a validation and saves that can be trusted."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from basicsr.models.sr_model import SRModel
from basicsr.models.swinir_model import SwinIRModel
from basicsr.utils import get_root_logger
from torch import Tensor, nn

from mat_arch.errors import InputError
from mat_arch.metrics.scores import Scores, means
from mat_arch.models.distributed import AutocastDataParallel, distributed
from mat_arch.models.validation import score_dataset
from mat_arch.optim.interpolating_start import resample_upsampler, start_by_interpolating
from mat_arch.optim.optimizers import build_optimizers, restore_optimizer
from mat_arch.optim.schedules import build_scheduler, set_learning_rates
from mat_arch.utils.devices import autocast, cuda_math
from mat_arch.utils.files import atomic_write
from mat_arch.weights.checkpoints import FORMAT_VERSION, read_weights, write_checkpoint
from mat_arch.weights.fitting import fitted_weights


class MATModel(SRModel):
    """It takes SRModel's options and any network. docs/options.md lists the keys that it adds.

    `scores` has the last validation's scores by dataset. A validation is given up as soon as `interrupted` says so.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        self._train, self._val = opt.get("train") or {}, opt.get("val") or {}
        self._layout = torch.channels_last if opt.get("channels_last") else torch.preserve_format
        self.interrupted: Callable[[], bool] = lambda: False
        self.scores: dict[str, Scores] = {}
        self.best_metric_results: dict[str, Any] = {}
        self._scored_at: dict[str, int | str] = {}
        super().__init__(opt)
        self._bare = self.get_bare_model(self.net_g)
        self._scored = getattr(self, "net_g_ema", self._bare)
        if self._val.get("self_ensemble"):
            self._scored.self_ensemble = True
        self._infer = torch.compile(self._scored, dynamic=True) if self._val.get("compile") else self._scored

    # Setting up

    def model_to_device(self, net: nn.Module) -> nn.Module:
        if self.is_train and self._train.get("init") == "interpolate":
            start_by_interpolating(net, self._train.get("init_gain", 1))
        net = self._placed(net)
        if self.is_train and self.opt["dist"]:
            return distributed(net, self.device, self.opt.get("find_unused_parameters", False))
        gpus = range(self.opt["num_gpu"])
        return AutocastDataParallel(net, gpus) if self.is_train and len(gpus) > 1 else net

    def _placed(self, net: Any) -> nn.Module:
        return net.to(self.device, memory_format=self._layout)

    def print_network(self, net: nn.Module) -> None:
        count = sum(param.numel() for param in net.parameters())
        get_root_logger().info(
            f"Network: {self.opt['network_g']['type']}, with {count:,} parameters, on {self.device}."
        )

    def load_network(self, net: nn.Module, load_path: str, strict: bool = True, param_key: str | None = None) -> None:
        is_ema = net is not self.net_g
        net = self.get_bare_model(net)
        if is_ema:  # Layers that the file lacks must start equal in both.
            net.load_state_dict(self.get_bare_model(self.net_g).state_dict())
        elif not self.is_train:  # By default, the weights that validation scored.
            param_key = self.opt["path"].get("param_key_g")
        resuming = self.is_train and bool(self.opt["path"].get("resume_state"))
        weights, differences = fitted_weights(net, Path(load_path), param_key, strict, not self.is_train, resuming)
        net.load_state_dict(weights.state, strict=False)
        get_root_logger().info(f"Loaded {weights.key or 'the weights'} from {load_path}")
        for difference in [] if is_ema else differences:
            get_root_logger().warning(difference)
        interpolating = differences and self.is_train and self._train.get("init") == "interpolate" and not is_ema
        if interpolating and resample_upsampler(net, read_weights(load_path, param_key).state):
            get_root_logger().info("The upsampler starts as the file's, interpolated to this scale.")

    def init_training_settings(self) -> None:
        super().init_training_settings()
        if self.ema_decay > 0:
            self._placed(self.net_g_ema)
        self._precision = self._train.get("precision", "fp32")
        self._forward = torch.compile(self.net_g) if self._train.get("compile") else self.net_g
        self._params = [param for param in self.net_g.parameters() if param.requires_grad]
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._precision == "fp16")
        devices = 1 if self.opt["dist"] else max(self.opt["num_gpu"], 1)
        self._per_pass = self.opt["datasets"]["train"]["batch_size_per_gpu"] * devices
        self._weight = self.opt.get("batch_weight", 1.0)  # Our `train` command sets it, as its sampler fills the batch.
        loaded = self._per_pass * self.opt["world_size"]
        if "batch_weight" not in self.opt and self._train.get("effective_batch") not in (None, loaded):
            raise InputError(
                f"train.effective_batch is {self._train['effective_batch']}, but BasicSR's own loader gives {loaded} "
                "samples. Remove it, or train with `python -m mat_arch.train`."
            )
        self._iteration = self._saved_at = self._logged_at = 0
        self._loss_sums: dict[str, Tensor] = {}  # Since the last line of the log. They stay on the device until then.

    def setup_optimizers(self) -> None:
        self.optimizers = build_optimizers(self.get_bare_model(self.net_g), self._train["optim_g"])
        self.optimizer_g = self.optimizers[0]

    def setup_schedulers(self) -> None:
        self.schedulers = [build_scheduler(optimizer, self._train) for optimizer in self.optimizers]

    # An iteration

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        for scheduler in self.schedulers:
            set_learning_rates(scheduler, current_iter, warmup_iter)

    def get_current_learning_rate(self) -> list[float]:
        return [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups]

    def feed_data(self, data: dict[str, Any]) -> None:
        self.lq = data["lq"].to(self.device, non_blocking=True, memory_format=self._layout)
        if "gt" in data:
            self.gt = data["gt"].to(self.device, non_blocking=True)

    def optimize_parameters(self, current_iter: int) -> None:
        with cuda_math(self._precision, tune=True):
            if isinstance(self.optimizer_g, torch.optim.LBFGS):  # It asks for as many gradients as it likes.
                self.optimizer_g.step(lambda: self._mean_over_ranks(self._compute_gradients()))
            else:
                self._compute_gradients()
                for optimizer in self.optimizers:
                    self._scaler.step(optimizer)
                self._scaler.update()
        if self.ema_decay > 0:
            self.model_ema(self.ema_decay)
        self._iteration = current_iter
        for name, loss in self._losses.items():
            self._loss_sums[name] = self._loss_sums.get(name, 0) + loss

    def _compute_gradients(self) -> Tensor:
        """Backpropagate the batch, in as many passes as `batch_size_per_gpu` calls for, and return its loss."""
        for param in self._params:
            param.grad = None
        self._losses: dict[str, Tensor] = {}
        passes = list(zip(self.lq.split(self._per_pass), self.gt.split(self._per_pass), strict=True))
        for number, (lq, gt) in enumerate(passes, 1):
            with self.net_g.no_sync() if self.opt["dist"] and number < len(passes) else nullcontext():
                losses = self._losses_of(lq, gt, self._weight * len(lq) / len(self.lq))
                self._scaler.scale(torch.stack(list(losses.values())).sum()).backward()
            for name, loss in losses.items():
                self._losses[name] = self._losses.get(name, 0) + loss.detach()
        if limit := self._train.get("grad_clip"):
            for optimizer in self.optimizers:
                self._scaler.unscale_(optimizer)
            norm = nn.utils.get_total_norm([param.grad for param in self._params if param.grad is not None])
            # The scaler skips only the optimizer whose gradients overflowed, so a NaN must not reach the other's.
            nn.utils.clip_grads_with_norm_(self._params, limit, norm.nan_to_num(math.inf, math.inf))
        return torch.stack(list(self._losses.values())).sum()

    def _losses_of(self, lq: Tensor, gt: Tensor, share: float) -> dict[str, Tensor]:
        """The losses of one pass, weighted so that passes add up and ranks average to the whole batch's."""
        with autocast(self.device, self._precision):
            output = self._forward(lq).float()
        if output.shape != gt.shape:
            raise InputError(
                f"network_g gives patches of {list(output.shape[1:])}, but those of datasets.train are "
                f"{list(gt.shape[1:])}. Give the network the data's scale and channels."
            )
        losses = {}
        if self.cri_pix:
            summed = getattr(self.cri_pix, "reduction", None) == "sum"
            losses["l_pix"] = self.cri_pix(output, gt) * (self.opt["world_size"] if summed else share)
        if self.cri_perceptual:
            both = zip(("l_percep", "l_style"), self.cri_perceptual(output, gt), strict=True)
            losses |= {name: loss * share for name, loss in both if loss is not None}
        return losses

    @torch.no_grad()
    def model_ema(self, decay: float = 0.999) -> None:
        if decay == 0:
            self.net_g_ema.load_state_dict(self.get_bare_model(self.net_g).state_dict())
            return
        if not hasattr(self, "_averaged"):  # Walking the modules takes longer than the arithmetic.
            self._averaged = list(self.net_g_ema.parameters()), list(self.net_g.parameters())
            self._copied = list(zip(self.net_g_ema.buffers(), self.net_g.buffers(), strict=True))
        torch._foreach_lerp_(*self._averaged, 1 - decay)
        for target, source in self._copied:
            target.copy_(source)

    @property
    def last_loss(self) -> float:
        return float(sum(self._losses.values()))

    def get_current_log(self) -> dict[str, float]:
        """The mean losses since the last call. All ranks call it, and stop together if one is not finite."""
        sums = self._mean_over_ranks(torch.stack(list(self._loss_sums.values())))
        log = dict(zip(self._loss_sums, (sums / (self._iteration - self._logged_at)).tolist(), strict=True))
        self._require_finite("loss", all(map(math.isfinite, log.values())))
        self._loss_sums, self._logged_at = {}, self._iteration
        return log

    def _mean_over_ranks(self, values: Tensor) -> Tensor:
        if self.opt["dist"]:
            dist.all_reduce(values)
        return values / self.opt["world_size"]

    def _require_finite(self, what: str, finite: bool) -> None:
        if not finite:
            kept = f"The checkpoint of iteration {self._saved_at:,} is intact" if self._saved_at else "Nothing is saved"
            raise InputError(
                f"the {what} is not finite at iteration {self._iteration:,}. {kept}. Lower train.optim_g.lr or set "
                f"train.grad_clip{', or use bf16' if self._precision == 'fp16' else ''}, and go on with --auto_resume."
            )

    def _check_health(self) -> None:
        self._require_finite("loss", all(total.isfinite() for total in self._loss_sums.values()))
        self._require_finite("network", bool(torch.stack([param.isfinite().all() for param in self._params]).all()))

    # Validation

    def _restore(self, item: dict[str, Any]) -> Tensor:
        self.feed_data({"lq": item["lq"][None]})
        precision = self._val.get("precision", "fp32")
        output = self._output_of(self._infer, precision)
        if precision == "fp16" and not output.isfinite().all():  # It overflows at 65,504.
            output = self._output_of(self._scored, "fp32")
        if not output.isfinite().all():
            raise InputError(f"the output for {item['lq_path']} is not finite. Use an earlier checkpoint.")
        return output

    def _output_of(self, net: Any, precision: str) -> Tensor:
        """Through `test`, to which a subclass may add padding. It never gets DDP, which would wait for idle ranks."""
        model = copy(self)
        model.net_g = model.net_g_ema = net
        with torch.no_grad(), cuda_math(precision), autocast(self.device, precision):
            model.test()
        self._bare.train(self.is_train)
        return model.output.float()

    def validation(self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool = False) -> None:
        """Score a dataset. `current_iter` is the run's name when testing."""
        name, metrics = dataloader.dataset.opt["name"], self._val.get("metrics") or {}
        if self._scored_at.get(name) == current_iter:  # BasicSR validates once more after the last iteration.
            return
        if self.is_train:
            self._check_health()

        def image_path(image: str) -> Path:
            tail = current_iter if self.is_train else self._val.get("suffix") or self.opt["name"]
            return Path(self.opt["path"]["visualization"], name, f"{image}_{tail}.png")

        saver = image_path if save_img else None
        result = score_dataset(dataloader.dataset, self._restore, metrics, saver, self.interrupted)
        if result is None:
            return
        self._scored_at[name] = current_iter
        self.scores[name], sample = result
        if tb_logger:
            tb_logger.add_image(f"samples/{name}", sample, current_iter, dataformats="HWC")
        if metrics and self.scores[name]:
            self._record(name, current_iter, tb_logger)

    def _record(self, name: str, current_iter: Any, tb_logger: Any) -> None:
        """Log a dataset's means, and keep the weights if they are the best by the first metric on the first dataset."""
        self.metric_results = means(self.scores[name])
        if not self.is_train:
            values = ", ".join(f"{metric}: {value:.4f}" for metric, value in self.metric_results.items())
            get_root_logger().info(f"{name}: {values}")
            return
        if self.best_metric_results.get(name, {}).keys() != self.metric_results.keys():  # A resume may change them.
            self.best_metric_results.pop(name, None)
            self._initialize_best_metric_results(name)
        for metric, value in self.metric_results.items():
            self._update_best_metric_result(name, metric, value, current_iter)
        self._log_validation_metric_values(current_iter, name, tb_logger)
        judge = next(iter(self.metric_results))
        if name == next(iter(self.scores)) and self.best_metric_results[name][judge]["iter"] == current_iter:
            self._save_weights("best")

    # Saving and resuming

    def save(self, epoch: int, current_iter: int) -> None:
        """Save the weights and then the state, so that every state has its weights. -1 is the end of the run."""
        self._check_health()
        if self._iteration > self._saved_at:
            self._save_weights(self._iteration)
            self.save_training_state(max(epoch, 0), self._iteration)
            self._saved_at = self._iteration
        if current_iter == -1:
            self._save_weights("latest")

    def _save_weights(self, label: int | str) -> None:
        if self.opt["rank"] == 0:
            entries = {"params": self._bare.state_dict()}
            if self.ema_decay > 0:
                entries["params_ema"] = self.net_g_ema.state_dict()
            path = Path(self.opt["path"]["models"], f"net_g_{label}.pth")
            with _saving(path):
                write_checkpoint(path, entries, getattr(self._bare, "config", None))

    def save_training_state(self, epoch: int, current_iter: int) -> None:
        if self.opt["rank"] == 0:
            state = {
                "epoch": epoch,
                "iter": current_iter,
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
                "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
                "format_version": FORMAT_VERSION,
                "optimizer_type": self._train["optim_g"]["type"],
                "total_iter": self._train["total_iter"],
                "effective_batch": self._train.get("effective_batch"),
                "seed": self.opt["manual_seed"],
                "scaler": self._scaler.state_dict(),
                "best": self.best_metric_results,
            }
            path = Path(self.opt["path"]["training_states"], f"{current_iter}.state")
            with _saving(path), atomic_write(path) as file:
                torch.save(state, file)

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        """The schedulers are not restored: they catch up from the options, so that a run can be made longer."""
        for optimizer, saved in zip(self.optimizers, resume_state["optimizers"], strict=True):
            restore_optimizer(optimizer, saved)
        if resume_state.get("scaler"):
            self._scaler.load_state_dict(resume_state["scaler"])
        self.best_metric_results = resume_state.get("best", {})
        self._iteration = self._saved_at = self._logged_at = resume_state["iter"]


class MATSwinIRModel(SwinIRModel, MATModel):
    """MATModel, with SwinIRModel's padding of test images to whole windows."""


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch's archive writer raises the second while it handles the first.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise InputError(
            f"cannot save {path}: {cause}. Earlier checkpoints are intact. Make room, and go on with --auto_resume."
        ) from None
