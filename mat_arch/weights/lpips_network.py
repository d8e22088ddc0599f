"""The LPIPS network of torchmetrics, with its backbone's weights from Hugging Face, torchvision or a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from mat_arch.errors import InputError, command_line
from mat_arch.weights.checkpoints import read_file
from mat_arch.weights.pickles import reading_safely

BACKBONES = {"vgg": "vgg16", "alex": "alexnet", "squeeze": "squeezenet1_1"}  # With torchvision's name for each.
VGG_ON_THE_HUB = "timm/vgg16.tv_in1k", "model.safetensors"  # torchvision's weights, in a format that holds no code.


def lpips_distance(network: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    """Return the mean LPIPS of two batches of RGB or grey images in [0, 1]."""
    return network(first.expand(-1, 3, -1, -1), second.expand(-1, 3, -1, -1), normalize=True).mean()


@cache
def lpips_network(net: str, weights: str | None, device: str = "cpu") -> nn.Module:
    """Return frozen LPIPS 0.1 on the backbone `net`. `weights` is a file of that backbone, or None to download it."""
    if net not in BACKBONES:
        raise InputError(f"LPIPS's net is {net!r}. Make it one of {', '.join(BACKBONES)}.")
    try:
        from huggingface_hub import hf_hub_download
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    except ImportError as error:
        command = command_line(sys.executable, "-m", "pip", "install", "torchmetrics", "huggingface_hub")
        raise InputError(f"LPIPS needs more packages ({error}). Run {command}") from None
    try:
        file = weights or (net == "vgg" and hf_hub_download(*VGG_ON_THE_HUB))
        source = _as_torchvisions_download(BACKBONES[net], Path(file).expanduser()) if file else nullcontext()
        # The backbone starts random, which must not change a run's draws. The heads are in torch's older format.
        with source, torch.random.fork_rng([]), reading_safely():
            network: Any = LearnedPerceptualImagePatchSimilarity(net).net  # type: ignore[arg-type]
    except InputError:
        raise
    except Exception as error:  # Each HTTP library has errors of its own.
        raise InputError(
            f"cannot get {BACKBONES[net]} for LPIPS ({error}). Copy torchvision's weights to this machine, and name "
            "that file as `weights`."
        ) from None
    # The metric's own `forward` refuses values outside [0, 1], waits for the GPU and keeps every score.
    return network.to(device)


@contextmanager
def _as_torchvisions_download(name: str, file: Path) -> Iterator[None]:
    """Make torchvision find the backbone in `file` already downloaded, because torchmetrics takes no weights."""
    from torchvision.models import get_model, get_model_weights

    found = read_file(file)
    with torch.device("meta"):
        expected = get_model(name).state_dict()
    state = {key: torch.zeros(()).expand(like.shape) for key, like in expected.items()}  # The classifier is unused.
    for key in [key for key in expected if key.startswith("features.")]:
        if getattr(found.get(key), "shape", None) != expected[key].shape:
            raise InputError(f"{file} has no {key} that fits {name}. Give torchvision's weights of that network.")
        state[key] = found[key]
    hub = torch.hub.get_dir()
    with TemporaryDirectory() as folder:
        Path(folder, "checkpoints").mkdir()
        torch.save(state, Path(folder, "checkpoints", Path(get_model_weights(name)["DEFAULT"].url).name))
        torch.hub.set_dir(folder)
        try:
            yield
        finally:
            torch.hub.set_dir(hub)
