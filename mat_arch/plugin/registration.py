"""Making BasicSR importable and giving it our networks, model and loss, without importing it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _FunctionalTensor(ModuleType):
    """Stands in for a module that torchvision has removed, and from which BasicSR 1.4.2 imports one function."""

    def __getattr__(self, name: str) -> Any:
        if name != "rgb_to_grayscale":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return import_module("torchvision.transforms.functional").rgb_to_grayscale


def register_with_basicsr() -> None:
    """Register now if BasicSR is imported, or else when it is."""
    try:
        import wrapt
    except ImportError:  # A bare checkout, in which the network and its kernels run without BasicSR.
        return
    removed = "torchvision.transforms.functional_tensor"
    sys.modules.setdefault(removed, _FunctionalTensor(removed))
    # Not `basicsr` itself: a fork's arch file may import us when that has hardly begun to load.
    wrapt.register_post_import_hook(_register, "basicsr.models")


def _register(_: ModuleType) -> None:
    from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, MODEL_REGISTRY

    from mat_arch.archs.mat_arch import MAT
    from mat_arch.data.degraded_dataset import MATDegradedDataset
    from mat_arch.data.paired_dataset import MATPairedDataset
    from mat_arch.models.losses import PatchRMSELoss
    from mat_arch.models.mat_model import MATModel
    from mat_arch.studies.variant import MATVariant

    homes = {MAT: ARCH_REGISTRY, MATVariant: ARCH_REGISTRY, MATModel: MODEL_REGISTRY, PatchRMSELoss: LOSS_REGISTRY}
    homes |= {MATPairedDataset: DATASET_REGISTRY, MATDegradedDataset: DATASET_REGISTRY}
    for ours, registry in homes.items():
        if ours.__name__ not in registry:  # A fork's own copy wins.
            registry.register(ours)
