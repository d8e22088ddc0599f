"""Every private name of torch or Numba that the package relies on. These fail if a new release changes one."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module
from torch.utils.flop_counter import FlopCounterMode

from mat_arch.kernels import fusion
from tests.tiny import ROOT


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_kind_of_hook_is_seen(kind):
    layer = nn.Linear(1, 1)
    for register in getattr(layer, f"register_{kind}"), getattr(module, f"register_module_{kind}"):
        assert fusion.kind(layer) == "Linear"
        with register(lambda *_: None):
            assert fusion.kind(layer) is None
    module._global_is_full_backward_hook = None


def test_conv2d_computes_through_conv_forward():
    layer = nn.Conv2d(1, 1, 1)
    layer._conv_forward = lambda *_: "called"
    assert layer(torch.ones(1, 1, 1, 1)) == "called"


def test_the_level_of_forward_mode_is_negative_only_outside_it():
    with forward_ad.dual_level():
        assert forward_ad._current_level >= 0
    assert forward_ad._current_level < 0


def test_transforms_and_batched_gradients_are_seen():
    def look(x):
        seen.append((torch._C._are_functorch_transforms_active(), torch._C._functorch.is_legacy_batchedtensor(x)))
        return x

    seen, x = [], torch.ones(1, requires_grad=True)
    torch.vmap(look)(look(x))
    x.register_hook(look)
    torch.autograd.grad(2 * x, x, torch.ones(3, 1), is_grads_batched=True)
    assert seen[:2] == [(False, False), (True, False)] and any(seen[2])


def test_a_dispatch_mode_is_seen():
    with FlopCounterMode(display=False):
        assert torch._C._len_torch_dispatch_stack()
    assert not torch._C._len_torch_dispatch_stack()


def test_a_layer_lists_its_own_parameters():
    assert nn.Linear(1, 1)._parameters.keys() == {"weight", "bias"}


def test_the_compiler_marks_a_constant_function_as_we_do():
    assert torch.compiler.assume_constant_result(lambda: 1)._dynamo_marked_constant is True


def test_an_optimizer_notes_its_first_step_as_we_do():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert optimizer._opt_called is True


def test_foreach_operations_work_in_place():
    values = [torch.tensor(2.0)]
    torch._foreach_mul_(values, 3)
    torch._foreach_add_(values, [torch.tensor(1.0)], alpha=2)
    torch._foreach_div_(values, torch.tensor(4.0))
    torch._foreach_lerp_(values, [torch.tensor(4.0)], 0.5)
    assert values == [3]


def test_a_state_dict_keeps_its_metadata_through_a_safe_load(tmp_path):
    state = nn.Linear(1, 1).state_dict()
    state._metadata[""]["ours"] = "kept"
    torch.save(state, tmp_path / "a.pth")
    seen, layer = [], nn.Linear(1, 1)
    layer._load_from_state_dict = lambda *arguments: seen.extend(arguments)
    layer.load_state_dict(torch.load(tmp_path / "a.pth", weights_only=True))
    assert seen[2]["ours"] == "kept" and len(seen) == 7


GELU = """
import torch
from mat_arch.kernels.numba import activation, memory, precision
x = memory.new_planes(torch.ones(1, 1, 2, 2), 1).fill_(1)
assert abs(activation.forward(x, precision.FP32)[0][0, 0, 0, 0] - 0.841345) < 1e-5
"""


def test_kernels_are_cached_and_a_damaged_cache_is_compiled_again(tmp_path):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        done = subprocess.run([sys.executable, "-c", GELU], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return "compiled" if "data saved" in done.stdout else "cached"

    assert run() == "compiled"
    for suffix in "nbc", "nbi":
        (file,) = tmp_path.rglob(f"*.{suffix}")
        os.truncate(file, 0)
        assert run() == "compiled"
    assert run() == "cached"
