"""Reading the HR images that a dataset is made from, and processing them on all cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from mat_arch.errors import InputError
from mat_arch.images.reading import read_bgr


def read_source(file: Path, min_side: int) -> np.ndarray:
    """Read a grey or BGR image. Raise InputError if a side is shorter than `min_side`."""
    image = read_bgr(file.read_bytes(), file, is_source=True)
    if min(image.shape[:2]) < min_side:
        raise InputError(f"{file} has a side of fewer than {min_side} pixels. Remove it.")
    return image


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """Yield `function(item)` in order, with a progress bar. Threads suffice: OpenCV and NumPy release the GIL."""
    threads = cv2.getNumberOfCPUs()  # Unlike os.cpu_count, this respects a container's share.
    pending: deque[Future[Result]] = deque()  # Kept short, so that few results wait in memory.
    with ThreadPoolExecutor(threads) as pool, tqdm(total=len(items), desc=label, unit="image") as progress:
        for count, item in enumerate(items, 1):
            pending.append(pool.submit(function, item))
            while len(pending) > (threads if count < len(items) else 0):
                yield pending.popleft().result()
                progress.update()
