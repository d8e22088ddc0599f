"""torch's own ways of recording a graph, which must be right at other sizes than the example's."""

import importlib.util
import sys

import pytest
import torch
from torch.export import Dim

from mat_arch.archs import mat_arch as arch
from tests.network.compare import error, image, lively

pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
CONFIG = {"kernel_sizes": [5], "dilations": [[1], [3]]}
SIZES = [(1, 1, 1), (3, 4, 14), (1, 64, 64), (2, 33, 90), (1, 101, 67)]  # The first two are smaller than a window.
AXES = {0: "batch", 2: "height", 3: "width"}
DYNAMIC = ({axis: Dim(name) for axis, name in AXES.items()},)


def traced(net, x, folder):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    torch.jit.trace(net, x).save(folder / "net.pt")
    return torch.jit.load(folder / "net.pt")


def exported(net, x, folder):
    return torch.export.export(net, (x,), dynamic_shapes=DYNAMIC).module()


def older_onnx(net, x, folder):
    return in_onnx_runtime(net, x, folder, dynamo=False, dynamic_axes={"input": AXES}, opset_version=17)


def newer_onnx(net, x, folder):
    return in_onnx_runtime(net, x, folder, dynamo=True, dynamic_shapes=DYNAMIC)


def in_onnx_runtime(net, x, folder, **settings):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(net, (x,), folder / "net.onnx", input_names=["input"], **settings)
    session = runtime.InferenceSession(folder / "net.onnx")
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def assert_right_at_every_size(graph, **config):
    kernels = lively("numba", **CONFIG, **config).eval()
    for batch, height, width in SIZES:
        x = image(batch, 3, height, width)
        with torch.no_grad():
            assert error(graph(x), kernels(x)) < 2e-5


@pytest.mark.parametrize("record", [traced, exported, older_onnx, newer_onnx])
def test_the_package_from_a_large_example(record, tmp_path):
    assert_right_at_every_size(record(lively("auto", **CONFIG).eval(), image(2, 3, 70, 81), tmp_path))


@pytest.mark.parametrize("record", [traced, exported, older_onnx])
def test_the_file_alone_from_an_example_that_is_padded(record, tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("mat_arch.alone", arch.__file__)  # A name that registers nothing.
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mat_arch.kernels", None)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        net = lively("auto", module.MAT, **CONFIG).eval()
    assert type(net.ops) is module.Operations
    assert_right_at_every_size(record(net, image(2, 3, 32, 32), tmp_path))


def test_the_self_ensemble(tmp_path):
    net = lively("auto", **CONFIG, self_ensemble=True).eval()
    assert_right_at_every_size(older_onnx(net, image(1, 3, 64, 64), tmp_path), self_ensemble=True)
