import os
import re
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.training.harness import after_iteration, run


def test_logs_have_plain_lines(whole):
    (log,) = whole.root.glob("experiments/run/*.log")
    line = r"iter: 12/12, lr: \S+\] \[eta: 0:00:00, time \(data\): \S+ \S+\] l_pix: \d"
    for text in (log.read_text(), whole.output):
        assert re.search(line, text) and "Effective batch: 2" in text
        assert "%|" not in text


def on_terminal(name):
    os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), 2)
    after_iteration(2, lambda _: time.sleep(0.6))()  # The bar is drawn twice a second.


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(tmp_path, train_file):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    shown = []

    def read():
        with suppress(OSError):  # How Linux says that the other end is closed.
            while chunk := os.read(screen, 4096):
                shown.append(chunk)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    run(tmp_path, train_file, "train:total_iter=4", before=partial(on_terminal, os.ttyname(terminal))).succeeded()
    os.close(terminal)
    reader.join()
    assert re.search(
        r"%\|.*\| [23]/4 \[\d\d:\d\d<\d\d:\d\d, +[\d.]+(it/s|s/it), loss=0\.\d+\]", b"".join(shown).decode()
    )


def test_tensorboard_has_curves_and_sample_images(whole):
    folder = str(whole.root / "tb_logger/run")
    events = EventAccumulator(folder).Reload()
    assert [event.step for event in events.Scalars("losses/l_pix")] == list(range(1, 13))
    assert [event.step for event in events.Scalars("metrics/Val/psnr")] == [4, 8, 12]
    assert [(image.step, image.width) for image in events.Images("samples/Val")] == [(4, 96), (8, 96), (12, 96)]
    command = [sys.executable, "-m", "tensorboard.main", "--inspect", "--logdir", folder]
    assert "samples/Val" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def note_memory(model):
    if model._iteration % 100 == 0:
        main = psutil.Process()
        with Path("memory.txt").open("a") as file:
            print(sum(process.memory_info().rss for process in [main, *main.children()]), file=file)


def test_memory_stays_flat_over_2000_iterations(tmp_path, train_file):
    settings = "train:total_iter=2000", "datasets:train:batch_size_per_gpu=1", "datasets:train:num_worker_per_gpu=1"
    rare = "logger={print_freq: 50, save_checkpoint_freq: 100, use_tb_logger: true}", "val:val_freq=100"
    settings += ("network_g:depth=1",)
    run(tmp_path, train_file, *settings, *rare, before=after_iteration(None, note_memory)).succeeded()
    used = [int(line) for line in (tmp_path / "memory.txt").read_text().split()]
    assert len(used) == 20
    assert min(used[-4:]) - max(used[2:6]) < 4e6  # Keeping each 15 kB batch would add 20 MB.
