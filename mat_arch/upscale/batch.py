"""Upscaling many files. While the network runs, threads read the next file and write the previous ones."""

import json
import sys
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from tqdm import tqdm

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.images import reading, writing
from mat_arch.images.picture import Picture, has_alpha
from mat_arch.images.provenance import Origin, digest, read_origin
from mat_arch.upscale import alpha, memory
from mat_arch.upscale.frames import peak_pixels, upscale_picture
from mat_arch.upscale.jobs import Job
from mat_arch.upscale.sizes import OutputSize
from mat_arch.upscale.upscaler import Upscaler
from mat_arch.utils.files import remove_abandoned

WRITERS = 4  # A GPU makes images faster than one core compresses them.
WRITE_COPIES = 3  # Writing holds a result three times: the array, the encoder's copy and the compressed bytes.
_FILE_ERRORS = (ValueError, OSError, MemoryError, cv2.error)  # These fail one file. Any other error stops the run.


class Batch:
    """Runs jobs, and continues after printing a file's error. `run` counts them as "upscaled", "kept" or "failed"."""

    def __init__(
        self,
        nets: Sequence[MAT],
        size: OutputSize,
        tile: int | None,
        precision: str | None,
        overwrite: bool,
        keep_metadata: bool,
    ) -> None:
        """Each image goes through the one of `nets` whose scale suits the `size` asked for."""
        self.upscalers = {net.upscale: Upscaler(net, tile, precision) for net in nets}
        self.size, self.overwrite, self.keep_metadata = size, overwrite, keep_metadata
        # A network's own scale is in its config.
        parts = [] if size.factor in self.upscalers else [repr(size).encode()]
        for net in nets:
            config = getattr(net, "network_g", net.config)  # A user's own network has the first.
            parts.append(
                json.dumps([config, net.self_ensemble, tile, precision, keep_metadata], sort_keys=True).encode()
            )
            parts.extend(each.cpu().numpy().tobytes() for each in net.state_dict().values())
        self.settings = digest(*parts)
        self.free_bytes = memory.free_memory(torch.device("cpu"))  # Measured before the network allocates any.
        self.counts: Counter[str] = Counter()
        self.writes: deque[tuple[Job, Future[None], int]] = deque()

    def run(self, jobs: Sequence[Job], show_progress: bool = True) -> Counter[str]:
        for folder in {job.targets[0].parent for job in jobs}:
            remove_abandoned(folder)
        layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
        with (
            warnings.catch_warnings(),
            tqdm(total=len(jobs), bar_format=layout, smoothing=0, disable=not show_progress) as bar,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(WRITERS) as writers,
        ):
            warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow warns of large images and broken EXIF.
            reads = deque(reader.submit(self._read, job) for job in jobs[:1])
            for index, job in enumerate(jobs):
                reads.extend(reader.submit(self._read, following) for following in jobs[index + 1 : index + 2])
                bar.set_description_str(f"{index + 1}/{len(jobs)} images")
                for upscaler in self.upscalers.values():
                    upscaler.on_message = partial(_print_message, job)
                    upscaler.on_progress = partial(_advance_bar, bar, index + 1)
                self._upscale(job, reads.popleft(), writers)
                _advance_bar(bar, index + 1, 1)
                self._wait_for_writes(max_pending=WRITERS)
            self._wait_for_writes(max_pending=0)
        return self.counts

    def _upscale(self, job: Job, read: Future[tuple[Picture, Origin] | None], writers: ThreadPoolExecutor) -> None:
        try:
            if (source := read.result()) is None:
                self.counts["kept"] += 1
                return
            picture = source[0]
            if picture.notice:
                _print_message(job, picture.notice)
            height, width = picture.pixels.shape[:2]
            if self.size.distorts(width, height):
                _print_message(job, f"stretching {width} × {height}. To keep its shape, give only --width or --height.")
            upscaler = self.upscalers[self.size.network_scale(width, height, self.upscalers)]
            result = upscale_picture(picture, upscaler, self.size.of(width, height))
            held = result.pixels.nbytes * len(result.frames) * WRITE_COPIES
            self.writes.append((job, writers.submit(self._write, job, *source, result), held))
        except _FILE_ERRORS as error:
            self._fail(job, error)

    def _wait_for_writes(self, max_pending: int) -> None:
        """Wait until at most `max_pending` writes remain, and they hold no more than a tenth of the free memory."""
        budget = self.free_bytes / 10
        while self.writes and (
            len(self.writes) > max_pending or self.writes[0][1].done() or sum(w[2] for w in self.writes) > budget
        ):
            job, write, _ = self.writes.popleft()
            try:
                write.result()
                self.counts["upscaled"] += 1
            except _FILE_ERRORS as error:
                self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        cause = "out of memory. Close other programs, or cut it into parts." if type(error) is MemoryError else error
        _print_message(job, str(cause), "error: ")
        self.counts["failed"] += 1

    def _read(self, job: Job) -> tuple[Picture, Origin] | None:
        """Check and decode the job's input. Return None if an earlier run already wrote its outputs."""
        if job.error:
            raise InputError(job.error)
        content = job.source.read_bytes()
        origin = Origin(digest(content), self.settings)
        if all([self._is_done(target, origin) for target in job.targets]):  # noqa: C419 (each target is checked)
            return None
        with reading.open_image(content) as image:
            counts = reading.estimate_layout(image)
            # The header does not always tell which side is the width, once the image is upright.
            needed = min(self._bytes_needed(job, *sides, *counts) for sides in (image.size, image.size[::-1]))
            memory.require(needed, self.free_bytes)
            picture = reading.decode(image, content)
        height, width = picture.pixels.shape[:2]
        counts = picture.pixels[0, 0].nbytes, len(picture.frames)  # A palette or 16-bit image is larger once decoded.
        memory.require(self._bytes_needed(job, width, height, *counts), self.free_bytes)
        picture = picture if self.keep_metadata else picture.without_private_data()
        writing.check_format(picture, job.targets[0], self.size.of(width, height))
        return picture, origin

    def _is_done(self, target: Path, origin: Origin) -> bool:
        """Return whether `target` is already this result. Raise InputError if it is anything else that must be kept."""
        if self.overwrite or not target.exists():
            return False
        if (found := read_origin(target)) == origin:
            return True
        if found and found.source == origin.source:
            raise InputError(f"{target} was made with other weights, size or settings. Give --overwrite or another -o.")
        cause = "it is from another input" if found else "it has been changed, or has no record of its origin"
        raise InputError(
            f"{target} exists, and is not this image at {self.size}: {cause}. Give --overwrite or another -o."
        )

    def _bytes_needed(self, job: Job, width: int, height: int, pixel_bytes: int, frames: int) -> int:
        scale = self.size.network_scale(width, height, self.upscalers)
        copies = WRITE_COPIES * (2 * len(job.targets) - 1)  # A comparison is twice as wide as the result.
        return pixel_bytes * peak_pixels((width, height), scale, self.size.of(width, height), frames, copies)

    def _write(self, job: Job, picture: Picture, origin: Origin, result: Picture) -> None:
        for index, target in enumerate(job.targets):
            if not self._is_done(target, origin):
                writing.write_picture(_comparison(picture, result) if index else result, target, origin, self.overwrite)


def _comparison(picture: Picture, result: Picture) -> Picture:
    originals = iter(picture.frames)
    return result.map_frames(lambda frame: beside_bicubic(next(originals), frame))


def beside_bicubic(pixels: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Return one image with the bicubic upscaling of `pixels` on the left and `result` on the right."""
    if has_alpha(pixels):
        opacity = np.ascontiguousarray(pixels[..., -1])
        pixels = np.dstack([alpha.fill_hidden(pixels[..., :-1], opacity), opacity])
    bicubic = cv2.resize(pixels, result.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return np.hstack([bicubic.reshape(result.shape), result])


def _print_message(job: Job, message: str, label: str = "") -> None:
    tqdm.write(f"{label}{job.source}: {message}", file=sys.stderr)


def _advance_bar(bar: tqdm, end: int, fraction: float) -> None:
    """Advance `bar`, but not past `end`: after an out-of-memory error, part of an image is computed twice."""
    bar.update(min(fraction, end - bar.n))
