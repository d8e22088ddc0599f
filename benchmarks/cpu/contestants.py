"""Times each network in its own process, so that it shares no memory or libraries with the others."""

import io
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.cpu import onnx_files

OLD_NATTEN = Path(__file__).parents[2] / "build" / "natten-0.17.5"
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

MAT, MAT_BF16, MAT_TORCH, PUBLISHED = "MAT", "MAT, bf16", "MAT, torch back end", "MAT on NATTEN 0.17.5"
SWINIR, SWINIR_COMPILED, SWINIR_ONNX = "SwinIR-light", "SwinIR-light, compiled", "SwinIR-light, ONNX Runtime"
MAT_ONNX, MAT_OPENVINO = "MAT, ONNX Runtime", "MAT, ONNX file in OpenVINO"
SRFORMER = "SRFormer-light"
OPENVINO = tuple(f"{name}, OpenVINO" for name in (SWINIR, "Compact", "SPAN"))
OPENVINO_BF16 = tuple(f"{name}, bf16" for name in OPENVINO)
PEERS = {SWINIR: "swinir_light", SRFORMER: "srformer_light", "Compact": "compact", "SPAN": "span"}  # In peers.py.


class Case(NamedTuple):
    """One benchmark: an input size, the networks to compare, and how to run them."""

    width: int
    height: int
    contestants: tuple[str, ...]
    batch: int = 1
    train: bool = False
    classical: bool = False
    threads: int = 2
    avx2: bool = False

    def __str__(self) -> str:
        notes = {"batch of " + str(self.batch): self.batch > 1, "1 thread": self.threads == 1, "AVX2": self.avx2}
        parts = ["MAT" if self.classical else "MAT-light", "training" if self.train else "inference"]
        return ", ".join([*parts, f"{self.width} × {self.height}", *(note for note in notes if notes[note])])


def onnx_file(name: str, case: Case) -> str | None:
    """Export the file that the contestant `name` runs, if it runs one."""
    if name == SWINIR_ONNX:
        return onnx_files.swinir(case.batch, case.height, case.width)
    return onnx_files.mat() if name in (MAT_ONNX, MAT_OPENVINO) else None


def open_onnx(name: str, case: Case, path: str) -> Callable[[], object]:
    """Return a function that runs the file once, with the runtime's default settings for memory."""
    x = np.random.default_rng(0).random((case.batch, 3, case.height, case.width), np.float32)
    if name == MAT_OPENVINO:
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": case.threads}
        request = openvino.compile_model(path, "CPU", settings).create_infer_request()
        return lambda: request.infer(x, share_inputs=True, share_outputs=True)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"input": x})


def build(name: str, case: Case) -> Callable[[], object]:
    """Return a function that runs one inference or one complete training step."""
    if name == PUBLISHED:
        if not OLD_NATTEN.exists():
            raise ImportError("build it with benchmarks/build_natten.sh")
        sys.path.insert(0, str(OLD_NATTEN))
    import torch

    import mat_arch
    from benchmarks import peers
    from mat_arch.kernels.numba import HAS_BF16

    if name.endswith("bf16") and not HAS_BF16:
        raise NotImplementedError("this CPU has no bf16 instructions")
    torch.set_num_threads(case.threads)
    torch.manual_seed(0)
    if name.startswith(MAT):
        backend = {MAT_TORCH: "torch", PUBLISHED: "natten"}.get(name, "auto")
        net = mat_arch.MAT(**(peers.CLASSICAL if case.classical else {}), upscale=4, backend=backend)
    else:
        net = getattr(peers, PEERS[name.partition(",")[0]])(case.height, case.width)
    net.train(case.train)
    x = torch.rand(case.batch, 3, case.height, case.width)

    if name in OPENVINO + OPENVINO_BF16:
        import openvino

        precision = "bf16" if name in OPENVINO_BF16 else "f32"
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": case.threads}
        with torch.no_grad():
            torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False)
        request = openvino.compile_model(openvino.convert_model(file), "CPU", settings).create_infer_request()
        return lambda: request.infer(x.numpy(), share_inputs=True, share_outputs=True)
    if name == SWINIR_COMPILED:
        net.compile()
    forward = torch.autocast("cpu", torch.bfloat16, enabled=name == MAT_BF16)(net)
    if not case.train:
        return torch.no_grad()(lambda: forward(x))

    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    truth = torch.rand(case.batch, 3, 4 * case.height, 4 * case.width)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.l1_loss(forward(x), truth).backward()
        optimizer.step()

    return step


def serve(name: str, case: Case, path: str | None, pipe) -> None:
    """Run one call for each message on `pipe`, and reply with its seconds, the added memory and the peak memory."""
    os.environ.update(AVX2 if case.avx2 else {})
    warnings.simplefilter("ignore")
    try:
        call = open_onnx(name, case, path) if path else build(name, case)
    except (ImportError, NotImplementedError) as error:
        return pipe.send(str(error))
    before = psutil.Process().memory_info().rss
    pipe.send(None)
    while pipe.recv():
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((seconds, peak - before, peak))


class Contestant:
    """A network that runs in a worker process, with the times and memory measured so far."""

    def __init__(self, name: str, case: Case, path: str | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.seconds = name, []
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(name, case, path, theirs))
        self.process.start()
        theirs.close()

    def warm_up(self) -> str | None:
        """Make the first call. Return why the network cannot run, if it cannot."""
        try:
            if not (missing := self.pipe.recv()):
                self.call()
                self.seconds.clear()
        except EOFError:  # OpenVINO 2026.4 and 2026.5 crash when they are limited to AVX2. 2026.2.1 does not.
            return "its process crashed"
        return missing

    def call(self) -> None:
        self.pipe.send(True)
        seconds, self.added, self.peak = self.pipe.recv()
        self.seconds.append(seconds)


def time_case(case: Case, rounds: int, budget: float) -> list[Contestant]:
    """Time the networks in alternation, after one warm-up call each. Each stops once it has used `budget` seconds."""
    paths = {name: onnx_file(name, case) for name in case.contestants}
    started, running = [Contestant(name, case, path) for name, path in paths.items()], []
    try:
        for contestant in started:
            if missing := contestant.warm_up():
                print(f"skipped {contestant.name}: {missing}")
            else:
                running.append(contestant)
        for _ in range(rounds):
            for contestant in running:
                if sum(contestant.seconds) < budget:
                    contestant.call()
    finally:
        for contestant in started:
            contestant.process.kill()
    return running
