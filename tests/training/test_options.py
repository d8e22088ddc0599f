import json
from argparse import Namespace

import pytest

from mat_arch.config.options import checked_options
from mat_arch.config.reading import read_options
from mat_arch.errors import InputError
from tests.tiny import ROOT
from tests.training.harness import assert_same_weights, run


def check(file, *overrides, is_train=True):
    return checked_options(Namespace(opt=file, force_yml=overrides, debug=False), is_train)[0]


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(("stem", "rates"), [("MAT_light", [5e-4, 5e-4, 2e-4]), ("MAT", [2e-4, 1e-4, 1e-4])])
def test_our_files_describe_the_published_runs(stem, rates, scale):
    name = f"{stem}_x{scale}"
    published = json.loads((ROOT / "tests/reference/layouts.json").read_text())[name]["config"]
    train = check(ROOT / f"options/train/{name}.yml")
    assert train["network_g"].items() >= published.items()
    assert train["datasets"]["train"]["gt_size"] == 64 * scale
    assert train["train"]["optim_g"]["lr"] == rates[scale - 2]
    assert train["train"]["total_iter"] == (500_000 if scale == 2 else 250_000)
    start = None if scale == 2 else f"experiments/{stem}_x2/models/net_g_latest.pth"
    assert train["path"].get("pretrain_network_g") == start
    for variant, more in ((name, {}), (f"{stem}_plus_x{scale}", {"self_ensemble": True})):
        test = check(ROOT / f"options/test/{variant}.yml", is_train=False)
        assert test["network_g"] == train["network_g"] | more
        assert list(test["datasets"].values()) == list(train["datasets"].values())[1:]
        assert test["val"]["metrics"]["psnr"]["crop_border"] == scale


def test_without_data_it_names_the_prepare_command_and_makes_nothing(tmp_path):
    run(tmp_path, ROOT / "options/train/MAT_light_x2.yml", command="train").refused("mat_arch.prepare train", "DIV2K")
    assert not (tmp_path / "experiments").exists()


def test_a_file_from_windows_with_scientific_numbers_gives_the_same_run(tmp_path, train_file, whole):
    text = (
        train_file.read_text().replace("0.002", "2e-3").replace("- 8", "- 0.8e1").replace("name: run", "name: 实验 é")
    )
    file = tmp_path / "données/train.yml"
    file.parent.mkdir()
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same_weights(run(file.parent, file).succeeded().checkpoint(name="实验 é"), whole.checkpoint())


def test_a_mistyped_key_stops_the_command(tmp_path, train_file):
    run(tmp_path, train_file, "train:ema_decy=0.9").refused("train.yml", "train.ema_decy", "train.ema_decay?")
    assert not (tmp_path / "experiments").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mannual_seed=1", "Did you mean manual_seed"),
        ("ema_decay=0.9", "Did you mean train.ema_decay"),
        ("path:pretrain_netwrk_g=~", "Did you mean path.pretrain_network_g"),
        ("network_g:num_heads=2", "Did you mean network_g.num_head"),
        ("network_g:kernel_sizes=[4, 5]", "kernel_sizes"),
        ("network_g:upscale=4", "scale is 2"),
        ("datasets:val:color=y", "datasets.val gives 1-channel"),
        ("network_g:type=mat", "Did you mean MAT"),
        ("datasets:train:use_flip=true", "Did you mean datasets.train.use_hflip"),
        ("datasets:valid={name: A}", "datasets.valid"),
        ("datasets:val_2={name: Val}", "two datasets are named Val"),
        ("datasets:train:batch_size_per_gpu=0", "at least 1"),
        ("val:metrics:psnr:test_y_chanel=true", "Did you mean val.metrics.psnr.test_y_channel"),
        ("val:metrics:psnr:crop_border=~", "crop_border is missing"),
        ("train:optim_g:beta=[0.9, 0.99]", "Did you mean train.optim_g.betas"),
        ("train:optim_g:betas=[0.9, 2.0]", "train.optim_g: Invalid beta"),
        ("train:optim_g:type=Adamw", "Did you mean AdamW"),
        ("train:optim_g:lr=fast", "train.optim_g.lr is 'fast'"),
        ("train:pixel_opt:weight=2", "Did you mean train.pixel_opt.loss_weight"),
        ("train:scheduler:gamma=half", "train.scheduler.gamma is 'half'. Make it a number"),
        ("train:pixel_opt:reduction=avg", "train.pixel_opt: Unsupported reduction"),
        ("train:pixel_opt=~", "no loss"),
        ("train:scheduler:gama=0.5", "Did you mean train.scheduler.gamma"),
        ("train:scheduler:milestones=[250,000, 400,000]", "train.scheduler.milestones"),
        ("train:scheduler={type: CosineAnnealingRestartLR, periods: [5]}", "cover total_iter"),
        ("train:total_iter=500k", "whole number"),
        ("train:precision=half", "fp32, tf32, bf16, fp16"),
        ("name=../elsewhere", "without slashes"),
        ("scale:x=1", "`scale` is a value"),
        ("train:total_iter", "has no `=`"),
    ],
)
def test_a_wrong_option_is_refused_with_its_fix(train_file, override, message):
    with pytest.raises(InputError, match=message):
        check(train_file, override)


def test_other_components_keep_their_keys(tmp_path, train_file):
    run(
        tmp_path,
        train_file,
        "train:total_iter=2",
        "train:pixel_opt={type: CharbonnierLoss, eps: 1e-9}",
        "train:scheduler={type: CosineAnnealingRestartLR, periods: [2e1], eta_min: 1e-7}",
        "train:optim_g={type: RMSprop, lr: 1e-3, centered: true}",
        "network_g={type: MSRResNet, num_feat: 4, num_block: 1, upscale: 2}",
    ).succeeded()
    foreign = "datasets:train:type=RealESRGANDataset", "datasets:train:sinc_prob=0.1"
    assert check(train_file, *foreign)["datasets"]["train"]["sinc_prob"] == 0.1


def test_a_test_that_would_give_nothing_is_refused(files):
    with pytest.raises(InputError, match="neither scores nor images"):
        check(files / "test.yml", "val:metrics=~", is_train=False)
    assert check(files / "test.yml", "val={save_img: true}", is_train=False)["val"]["save_img"]


def test_only_the_debug_flag_changes_the_frequencies(tmp_path, train_file):
    rare = "logger:save_checkpoint_freq=100", "train:total_iter=9", "logger:use_tb_logger=true", "datasets:val=~"
    run(tmp_path, train_file, *rare, "name=debugged").succeeded()
    run(tmp_path, train_file, *rare, "--debug").succeeded()
    states = {f"{path.parts[-3]}/{path.stem}" for path in tmp_path.glob("experiments/*/training_states/*")}
    assert states == {"debugged/9", "debug_run/8", "debug_run/9"}
    assert list(tmp_path.glob("tb_logger/debugged/events*"))


def test_neither_yaml_nor_overrides_run_code(tmp_path, train_file):
    made = tmp_path / "made"
    call = f"!!python/object/apply:os.mkdir ['{made}']"
    (tmp_path / "a.yml").write_text(f"scale: {call}")
    with pytest.raises(InputError, match=r"a\.yml, line 1"):
        read_options(tmp_path / "a.yml")
    for value in (call, f"[__import__('os').mkdir('{made}')]"):
        with pytest.raises(InputError):
            check(train_file, f"scale={value}")
    assert not made.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3: `a` is given twice"),
        (b"a:\n\tb: 1", "line 2.*spaces"),
        (b"a: caf\xe9", "UTF-8"),
        (b"", "holds no"),
        (b"base: a.yml", "leads back"),
        (b"base: b.yml", r"b\.yml: no such option file"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "a.yml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_options(tmp_path / "a.yml")


def test_overrides_are_read_as_people_type_them(tmp_path):
    (tmp_path / "a.yml").write_text("one: &shared {a: 1}\ntwo: *shared")
    typed = "one:a=2.5e5", "name=007", "b=None", "c=True", "d=C:/a #1/b=c.pth", "e={}x2", "f={}", "g.h='-1'"
    assert read_options(tmp_path / "a.yml", typed) == {
        "one": {"a": 250000},
        "two": {"a": 1},
        "name": "007",
        "b": None,
        "c": True,
        "d": "C:/a #1/b=c.pth",
        "e": "{}x2",
        "f": "{}",
        "g": {"h": "-1"},
    }


def test_a_file_inherits_from_its_base(tmp_path, train_file):
    changes = "network_g: {depth: 4}\ntrain: {scheduler: {type: LinearDecayLR}, optim_g: {lr: 1e-4}}"
    (tmp_path / "a.yml").write_text(f"base: {train_file}\n{changes}")
    opt = check(tmp_path / "a.yml")
    assert (opt["network_g"]["depth"], opt["network_g"]["num_feat"]) == (4, 20)
    assert opt["train"]["scheduler"] == {"type": "LinearDecayLR"}
    assert opt["train"]["optim_g"] == {"type": "Adam", "lr": 1e-4}


def test_numbers_are_decimal_and_quoted_text_stays_text(tmp_path):
    (tmp_path / "a.yml").write_text("a: [010, 08, 1_000, 0x10, -007]\nb: ['no', '1:30', 1:30, '010']\nsuffix: no")
    expected = {"a": [10, 8, 1000, 16, -7], "b": ["no", "1:30", "1:30", "010"], "suffix": "no", "name": "on"}
    assert read_options(tmp_path / "a.yml", ["name='on'"]) == expected


def test_a_quoted_number_is_a_number_where_one_is_wanted(train_file):
    quoted = "train:total_iter='2e1'", "train:optim_g={type: Adam, lr: '1e-3', betas: ['0.5', '0.9']}"
    opt = check(train_file, *quoted, "network_g:depth='3'", "val:metrics:psnr:test_y_channel='false'", "scale='2'")
    assert (opt["train"]["total_iter"], opt["network_g"]["depth"], opt["scale"]) == (20, 3, 2)
    assert opt["train"]["optim_g"] == {"type": "Adam", "lr": 0.001, "betas": [0.5, 0.9]}
    assert opt["val"]["metrics"]["psnr"]["test_y_channel"] is False


@pytest.mark.parametrize(
    "level", ["[{0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}]}}", "1 #" + "x" * 30_000], ids=["lists", "merges", "bytes"]
)
def test_a_file_past_the_limit_is_refused_at_once(tmp_path, level):
    lines = ["a0: &a0 {b: 1}", *(f"a{i + 1}: &a{i + 1} {level.format(f'*a{i}')}" for i in range(40))]
    (tmp_path / "a.yml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="limit of 1,000,000 bytes"):
        read_options(tmp_path / "a.yml")
