"""Many files through the network, with the next being read and the last being written meanwhile."""

import sys
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.images import reading, writing
from mat_arch.images.picture import Picture, has_alpha
from mat_arch.upscale import alpha, memory
from mat_arch.upscale.jobs import Job
from mat_arch.upscale.upscaler import Upscaler

WRITERS = 4  # A GPU makes images faster than one core compresses them.
COPIES = 3  # Of a result while it is written: itself, the encoder's, and the compressed bytes.
_FAULTS = (ValueError, OSError, MemoryError, cv2.error)  # Of one file. Anything else would fail the next one too.


class Batch:
    """Runs jobs, reports each failure by name and goes on. `run` counts them as "upscaled", "kept" or "failed"."""

    def __init__(self, net: MAT, tile: int | None = None, overwrite: bool = False) -> None:
        self.enlarge = Upscaler(net, tile)
        self.scale, self.overwrite = net.upscale, overwrite
        self.memory = memory.free_memory(torch.device("cpu"))  # Now, while the network holds none.
        self.counts: Counter[str] = Counter()
        self.writes: deque[tuple[Job, Future[None], int]] = deque()

    def run(self, jobs: Sequence[Job], show_progress: bool = True) -> Counter[str]:
        layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
        with (
            warnings.catch_warnings(),
            tqdm(total=len(jobs), bar_format=layout, smoothing=0, disable=not show_progress) as bar,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(WRITERS) as writers,
        ):
            warnings.filterwarnings("ignore", module=r"PIL\.")  # On sizes within our limit, and on broken EXIF.
            reads = deque(reader.submit(self._read, job) for job in jobs[:1])
            for index, job in enumerate(jobs):
                reads.extend(reader.submit(self._read, following) for following in jobs[index + 1 : index + 2])
                bar.set_description_str(f"{index + 1}/{len(jobs)} images")
                self.enlarge.report = partial(_say, job)
                self.enlarge.progress = partial(_advance, bar, index + 1)
                self._upscale(job, reads.popleft(), writers)
                _advance(bar, index + 1, 1)
                self._await_writes(most=WRITERS)
            self._await_writes(most=0)
        return self.counts

    def _upscale(self, job: Job, read: Future[Picture | None], writers: ThreadPoolExecutor) -> None:
        try:
            if (picture := read.result()) is None:
                self.counts["kept"] += 1
                return
            result = self.enlarge(picture.pixels)
            self.writes.append((job, writers.submit(self._write, job, picture, result), result.nbytes * COPIES))
        except _FAULTS as error:
            self._fail(job, error)

    def _await_writes(self, most: int) -> None:
        """Large results are waited for: the next image should have their memory."""
        while self.writes and (
            len(self.writes) > most or self.writes[0][1].done() or sum(w[2] for w in self.writes) > self.memory / 10
        ):
            job, write, _ = self.writes.popleft()
            try:
                write.result()
                self.counts["upscaled"] += 1
            except _FAULTS as error:
                self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        cause = "out of memory. Close other programs, or cut it into parts." if type(error) is MemoryError else error
        _say(job, str(cause), "error: ")
        self.counts["failed"] += 1

    def _read(self, job: Job) -> Picture | None:
        """None if an earlier run did the job."""
        if job.fault:
            raise InputError(job.fault)
        with reading.open_image(job.source) as image:
            if not self.overwrite and job.targets[0].exists():
                self._check_earlier_result(job, image)
                if job.targets[-1].exists():
                    return None
            self._check_memory(job, image.width * image.height * len(image.getbands()))
            picture = reading.decode(image)
        self._check_memory(job, picture.pixels.nbytes)  # Decoding shows palettes and 16 bits for what they are.
        writing.check_format(picture, job.targets[0], self.scale)
        return picture

    def _check_memory(self, job: Job, size: int) -> None:
        needed = size * self.scale**2 * COPIES * (2 * len(job.targets) - 1)
        if needed > self.memory:
            raise InputError(
                f"its result needs {needed / 1e9:.1f} GB of memory to be written, and {self.memory / 1e9:.1f} GB is "
                "free. Cut it into parts, or use a smaller scale."
            )

    def _check_earlier_result(self, job: Job, image: Image.Image) -> None:
        """A file of another size is not this run's result, and must not pass for it."""
        try:
            with Image.open(job.targets[0], formats=reading.FORMATS) as earlier:
                fits = sorted(earlier.size) == sorted(side * self.scale for side in image.size)
        except Image.DecompressionBombError:  # Too large for Pillow to tell, as only a result is likely to be.
            fits = True
        except OSError:
            fits = False
        if not fits:
            raise InputError(
                f"{job.targets[0]} exists, and is not this image at ×{self.scale}. Give --overwrite or another -o."
            )

    def _write(self, job: Job, picture: Picture, result: np.ndarray) -> None:
        for index, target in enumerate(job.targets):
            if self.overwrite or not target.exists():
                pixels = beside_bicubic(picture.pixels, result) if index else result
                writing.write_picture(replace(picture, pixels=pixels), target)


def beside_bicubic(pixels: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Bicubic on the left, `result` on the right."""
    if has_alpha(pixels):
        opacity = np.ascontiguousarray(pixels[..., -1])
        pixels = np.dstack([alpha.fill_hidden(pixels[..., :-1], opacity), opacity])
    bicubic = cv2.resize(pixels, result.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return np.hstack([bicubic.reshape(result.shape), result])


def _say(job: Job, message: str, label: str = "") -> None:
    tqdm.write(f"{label}{job.source}: {message}", file=sys.stderr)


def _advance(bar: tqdm, end: int, share: float) -> None:
    """Never past `end`: after running out of memory, part of an image is done twice."""
    bar.update(min(share, end - bar.n))
