import pytest

from tests.training.harness import run, write_options


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return write_options(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="session")
def train_file(files):
    return files / "train.yml"


@pytest.fixture(scope="session")
def whole(train_file, tmp_path_factory):
    """The run of train.yml, never interrupted."""
    return run(tmp_path_factory.mktemp("whole"), train_file, "logger:use_tb_logger=true").succeeded()


@pytest.fixture(scope="session")
def weights(whole):
    return whole.root / "experiments/run/models/net_g_latest.pth"
