"""Splitting one set of images into a part to train on and a part to validate on."""

import zlib
from collections import defaultdict

from mat_arch.images.lmdb_layout import source_of

HELD_OUT = "HeldOut"  # The name of the validation set.
MIN_SOURCES = 5  # At most one image in this many is held out.
MAX_CROPS = 8  # Crops of a held-out image that are scored. A phone's photograph has about 200.


def split_names(names: list[str], count: int) -> tuple[list[str], list[str]]:
    """Return the names to train on, and those to validate on, which come from at most `count` source images.

    Crops of one image (`<name>_s001`, …) overlap, so they all go to the same side. The names alone decide which.
    """
    crops = defaultdict(list)
    for name in names:
        crops[source_of(name)].append(name)
    sources = sorted(crops, key=lambda source: zlib.crc32(source.encode(errors="replace")))
    held_out = [crops[source] for source in sources[: min(count, len(sources) // MIN_SOURCES)]]
    excluded = {name for group in held_out for name in group}
    scored = [name for group in held_out for name in group[:: -(-len(group) // MAX_CROPS)]]
    return [name for name in names if name not in excluded], sorted(scored)
