"""Which class runs a `model_type`."""

import inspect
from copy import deepcopy
from typing import Any

from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import MODEL_REGISTRY

from mat_arch.models.mat_model import MATModel

_TRAINING_METHODS = {"init_training_settings", "setup_optimizers", "optimize_parameters", "save"}


def uses_our_model(opt: dict[str, Any]) -> bool:
    """Also true of an SRModel that differs only in its `test`, as SwinIRModel does, or in what a test never calls."""
    model = MODEL_REGISTRY.get(opt["model_type"])
    if issubclass(model, MATModel) or not issubclass(model, SRModel):
        return issubclass(model, MATModel)
    methods = inspect.getmembers(SRModel, inspect.isfunction)
    changed = {name for name, method in methods if getattr(model, name) is not method} - {"test"}
    return not (changed if "train" in opt else changed - _TRAINING_METHODS)


def build_model(opt: dict[str, Any]) -> Any:
    """In place of BasicSR's. MATModel goes between such a model and SRModel."""
    model = MODEL_REGISTRY.get(opt["model_type"])
    if uses_our_model(opt) and not issubclass(model, MATModel):
        model = type(model.__name__, (model, MATModel), {})
    return model(deepcopy(opt))
