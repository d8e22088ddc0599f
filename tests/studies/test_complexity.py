import csv
import multiprocessing.context
import time

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from mat_arch.analyze import main
from mat_arch.analyze.counting import count_multi_adds, count_parameters
from mat_arch.analyze.models import AnalyzedModel, build_untrained
from mat_arch.analyze.timing import resident_peak
from mat_arch.config.reading import read_options
from tests.tiny import ROOT, TINY

# The paper prints these in thousands, and Table 6 only says that they are equal.
PARAMETERS = {
    "table4_row1_baseline": 669_576,
    "table4_row2_dependencies": 708_756,
    "table4_row3_msconvstar": 693_396,
    "table5_row1_ffn": 709_780,
    "table5_row2_convffn": 759_700,
    "table5_row3_convstar": 702_100,
    "table6_row3_no_local": 694_420 - 4 * 9_795 + 16 * 2_446,  # Less the LABs, and 22 more channels in each FFN.
    "figure7_ra_sga": 693_396,
    "figure7_wa_swa": 693_396 - 16 * 6 * (17**2 - 15**2),  # Only the position biases differ.
    "figure7_da_sa": 693_396 - 16 * 6 * (17**2 - 15**2),
}


def model_from(name):
    path = ROOT / f"options/{name}.yml"
    return build_untrained(path, read_options(path))


def test_every_ablation_has_the_papers_parameters():
    names = [file.stem for file in (ROOT / "options/ablation").glob("*.yml")]
    counts = {name: count_parameters(model_from(f"ablation/{name}")) for name in names}
    assert len(counts) == 20
    assert counts == dict.fromkeys(names, 694_420) | PARAMETERS


@pytest.mark.parametrize(
    ("name", "output", "parameters", "multi_adds", "products"),
    [
        ("MAT_light_x2", (720, 1280), 694_420, 189.6, 185.5),
        ("MAT_light_x3", (720, 1280), 702_535, 85.0, 83.2),
        ("MAT_light_x4", (720, 1280), 713_896, 48.5, 47.5),
        ("MAT_x2", (256, 256), 9_595_967, 187.0, None),
        ("MAT_x3", (256, 256), 9_780_607, 83.9, None),
        ("MAT_x4", (256, 256), 9_743_679, 49.2, None),
    ],
)
def test_the_published_models_cost_what_the_paper_says(name, output, parameters, multi_adds, products):
    net = model_from(f"test/{name}")
    count = count_multi_adds(net, *(side // net.scale for side in output))
    assert count_parameters(net) == parameters
    assert count.total / 1e9 == pytest.approx(multi_adds, abs=0.1)
    assert products is None or count.products / 1e9 == pytest.approx(products, abs=0.05)


@pytest.mark.parametrize("reads_values", [False, True])
def test_fused_attention_is_counted_in_any_network(reads_values):
    class Net(nn.Conv2d):
        def forward(self, x):
            x = super().forward(x)
            tokens = (x * float(x.max()) if reads_values else x).flatten(2).mT[:, None].contiguous()
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.view_as(x)

    products = 20 * 3 * 8 + 2 * 20**2 * 8
    assert count_multi_adds(AnalyzedModel("net", Net(3, 8, 1), 1), 4, 5) == (products, products + 20**2)


def test_memory_that_is_freed_again_counts_in_the_peak():
    def work():
        block = np.ones(100 << 20, np.uint8)
        time.sleep(0.5)
        del block

    assert resident_peak(work) == pytest.approx(100 << 20, rel=0.1)


def test_the_command_compares_mat_with_swinir(tmp_path, capsys, monkeypatch):
    # The training tests share the fork server, and have chosen what it imports.
    monkeypatch.setattr(multiprocessing.context.BaseContext, "set_forkserver_preload", lambda *_: None)
    swinir = {"type": "SwinIR", "upscale": 2, "window_size": 8, "depths": [2], "num_heads": [2], "embed_dim": 8}
    networks = {"mat": {"type": "MAT", **TINY}, "swinir": swinir | {"upsampler": "pixelshuffledirect"}}
    for name, network in networks.items():
        (tmp_path / f"{name}.yml").write_text(yaml.safe_dump({"scale": 2, "network_g": network}))
    files = [str(tmp_path / f"{name}.yml") for name in networks]
    main(["complexity", "-opt", *files, "--sizes", "300x202", "--runs", "1", "-o", str(tmp_path / "cost.pdf")])
    rows = list(csv.DictReader((tmp_path / "cost.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == ["mat", "swinir"]
    assert all(float(row["latency_ms"]) > 0 and float(row["peak_mib"]) > 0 for row in rows)
    theirs = build_untrained(tmp_path, read_options(tmp_path / "swinir.yml")).net
    pixels = 152 * 104  # whole windows
    convolutions = 9 * (3 * 8 + 8 * 8 + 8 * 8 + 8 * 12)
    blocks = 2 * (4 * 8 * 8 + 2 * 8 * 32 + 2 * 64 * 8)
    assert float(rows[1]["products_only_g"]) == round(pixels * (convolutions + blocks) / 1e9, 3)
    assert f"{len(torch.nn.utils.parameters_to_vector(theirs.parameters())):,}" in capsys.readouterr().out
    assert (tmp_path / "cost.pdf").read_bytes().startswith(b"%PDF")
