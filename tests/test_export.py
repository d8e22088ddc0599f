"""Tests of the export command, which read its files with the libraries that users would."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from mat_arch import MAT, load
from mat_arch.export import main
from mat_arch.studies.variant import MATVariant
from mat_arch.weights.checkpoints import write_checkpoint
from tests.tiny import TINY


def checkpoint(path, **changes):
    """Write a checkpoint and return its EMA network, whose position biases are large enough to matter."""
    torch.manual_seed(0)
    plain, ema = (MAT(**TINY | changes, upscale=3, backend="torch").eval() for _ in range(2))
    for name, parameter in ema.named_parameters():
        if ".rpb." in name:
            torch.nn.init.normal_(parameter)
    write_checkpoint(path, {"params": plain.state_dict(), "params_ema": ema.state_dict()}, ema.config)
    return ema


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_onnx_file_of_standard_operators_serves_every_size():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    net = checkpoint("a.pth", depth=3, dw_sizes=[1, 3, 7], qkv_bias=False)
    main(["a.pth", "-o", "a.onnx"])
    model = onnx.load("a.onnx")
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert sum(node.op_type == "Loop" for node in model.graph.node) == 6  # They bound the attention's memory.
    assert b".py" not in Path("a.onnx").read_bytes()  # no installation paths
    session = runtime.InferenceSession("a.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    for batch, height, width in [(1, 1, 1), (1, 9, 20), (3, 50, 40), (1, 64, 64), (2, 101, 67), (1, 180, 320)]:
        x = torch.rand(batch, 3, height, width)
        with torch.no_grad():
            np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], net(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("options", "dtype"), [([], torch.float32), (["--half"], torch.float16)])
def test_safetensors_holds_the_ema_and_its_configuration(options, dtype):
    net = checkpoint("a.pth")
    main(["a.pth", "-o", "a.safetensors", *options])
    expected = {key: value.to(dtype) for key, value in net.state_dict().items()}
    del (tensors := safetensors.torch.load_file("a.safetensors"))["mat_arch"]  # Its dilations are not the paper's.
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    loaded = load("a.safetensors")
    assert loaded.config == net.config and loaded.fea_conv.weight.dtype == torch.float32


def test_pth_is_the_authors_layout():
    checkpoint("a.pth", dilations=[[1, 1], [21, 12]])
    main(["a.pth", "-o", "b.pth", "--key", "params"])
    state = torch.load("a.pth")["params"]
    torch.testing.assert_close(torch.load("b.pth"), {"params": state, "params_ema": state}, rtol=0, atol=0)


@pytest.mark.parametrize("changes", [{}, {"rel_pos_bias": False}])
def test_pth_keeps_a_configuration_that_its_shapes_would_lose(changes):
    net = checkpoint("a.pth", **changes)
    main(["a.pth", "-o", "b.pth"])
    assert load("b.pth").config == net.config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o b.pt", "suffix"),
        ("-o b.onnx --half", "--half"),
        ("-o a.pth --overwrite", "being exported"),
        ("-o old.pth", "exists"),
    ],
)
def test_refusals_change_nothing(arguments, message):
    checkpoint("a.pth")
    Path("old.pth").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=message):
        main(["a.pth", *arguments.split()])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_layers_that_were_changed_keep_their_change_in_onnx():
    from mat_arch.export.onnx_model import write_onnx

    net, x = checkpoint("a.pth", depth=1, kernel_sizes=[3], dilations=[[1], [1]]), torch.rand(1, 3, 70, 66)
    net.body[0].lab.net[1] = torch.nn.GELU("tanh")
    net.body[0].lab.net[0].weight.data *= 20  # Far enough from 0 for the two GELUs to differ.
    for layer in net.body[0].mabs[0].attn.qkv, net.body[0].mabs[0].ffn.fc1:
        layer.register_forward_hook(lambda layer, x, y: 2 * y)
    expected = net(x).detach()
    write_onnx(net, Path("a.onnx"))
    (found,) = pytest.importorskip("onnxruntime").InferenceSession("a.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-6)


def test_a_variant_without_ma_layers_exports_to_onnx():
    net = MATVariant(**TINY, attention=["WindowAttention", "WindowAttention"], upscale=2).eval()
    write_checkpoint("a.pth", {"params": net.state_dict()}, net.config)
    main(["a.pth", "-o", "a.onnx"])
    x = torch.rand(1, 3, 70, 66)
    (found,) = pytest.importorskip("onnxruntime").InferenceSession("a.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), net(x).detach(), rtol=1e-4, atol=1e-4)
