"""Finding and reading the HR images that a set is made from, on all cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from tqdm import tqdm

from mat_arch.errors import InputError
from mat_arch.images.reading import read_bgr

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_source(file: Path, least: int) -> np.ndarray:
    """A grey or BGR image with at least `least` pixels on each side."""
    image = read_bgr(file.read_bytes(), file, keep_grey=True)
    if min(image.shape[:2]) < least:
        raise InputError(f"{file} has a side of fewer than {least} pixels. Remove it.")
    return image


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], label: str) -> Iterator[Result]:
    """`map` with a progress bar and few results waiting. Threads suffice: OpenCV and NumPy release the GIL."""
    threads = cv2.getNumberOfCPUs()  # Unlike os.cpu_count, this respects a container's share.
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool, tqdm(total=len(items), desc=label, unit="image") as progress:
        for count, item in enumerate(items, 1):
            pending.append(pool.submit(work, item))
            while len(pending) > (threads if count < len(items) else 0):
                yield pending.popleft().result()
                progress.update()
