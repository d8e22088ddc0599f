import pytest

from mat_arch.upscale import main
from mat_arch.weights.checkpoints import write_checkpoint
from tests.upscaling.tools import filter_net


@pytest.fixture(scope="session")
def repeating_weights(tmp_path_factory):
    net, path = filter_net(), tmp_path_factory.mktemp("weights") / "repeat.pth"
    write_checkpoint(path, {"params": net.state_dict()}, net.config)
    return path


@pytest.fixture
def upscale(repeating_weights, capsys, tmp_path, monkeypatch):
    """Return a function that upscales in `tmp_path` by repeating pixels, checks the status and returns the output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        status = None
        try:
            main(["--weights", str(repeating_weights), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr()) + (status if isinstance(status, str) else "")
        assert bool(status) == fails, text
        return text

    return run
