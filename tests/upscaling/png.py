"""A small, slow PNG reader and writer that follows the specification and shares no code with Pillow or OpenCV."""

import struct
import zlib

import numpy as np

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def chunks(path):
    data, position, found = path.read_bytes(), 8, {}
    while position < len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        end = position + 8 + length
        assert zlib.crc32(data[position + 4 : end]) == int.from_bytes(data[end : end + 4])
        found[name] = found.get(name, b"") + data[position + 8 : end]
        position = end + 4
    return found


def write(path, pixels, depth=None, size=None, interlaced=False, **extra):
    """Write (H, W, C) `pixels`. With a `depth` below 8 they are already packed, and `size` is (width, height)."""
    height, width, channels = pixels.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">2I5B", *(size or (width, height)), depth or 8 * pixels.itemsize, kind, 0, 0, interlaced)
    passes = [pixels[top::down, left::across] for top, left, down, across in ADAM7] if interlaced else [pixels]
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for part in passes for row in part)
    parts = {"IHDR": header, **extra, "IDAT": zlib.compress(rows), "IEND": b""}
    bodies = [name.encode() + data for name, data in parts.items()]
    body = b"".join((len(b) - 4).to_bytes(4) + b + zlib.crc32(b).to_bytes(4) for b in bodies)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def read(path):
    """Return (H, W, C) pixels in 8 or 16 bits, with palettes looked up and tRNS converted to alpha."""
    found = chunks(path)
    width, height, depth, kind, _, _, interlaced = struct.unpack(">2I5B", found[b"IHDR"])
    data = iter(zlib.decompress(found[b"IDAT"]))
    pixels = np.zeros((height, width, CHANNELS[kind]), int)
    for top, left, down, across in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        part = pixels[top::down, left::across]
        if part.size:
            rows = unfilter(data, len(part), -(-part[0].size * depth // 8), max(CHANNELS[kind] * depth // 8, 1))
            bits = np.unpackbits(rows, axis=1)[:, : part[0].size * depth].reshape(*part.shape, depth)
            part[:] = bits @ 2 ** np.arange(depth)[::-1]
    key = found.get(b"tRNS")
    if kind == 3:
        palette = np.frombuffer(found[b"PLTE"], np.uint8).reshape(-1, 3)
        if key:
            palette = np.column_stack([palette, np.frombuffer(key.ljust(len(palette), b"\xff"), np.uint8)])
        return palette[pixels[..., 0]]
    if key:
        pixels = np.dstack([pixels, (pixels != np.frombuffer(key, ">u2")).any(axis=2) * (2**depth - 1)])
    return pixels.astype(np.uint16) if depth == 16 else (pixels * 255 // (2**depth - 1)).astype(np.uint8)


def unfilter(data, count, length, step):
    rows = [[0] * (step + length)]
    for _ in range(count):
        method, row = next(data), [0] * step
        for i in range(length):
            a, b, c = row[i], rows[-1][i + step], rows[-1][i]
            paeth = min((abs(b - c), 0, a), (abs(a - c), 1, b), (abs(a + b - 2 * c), 2, c))[2]
            row.append((next(data) + (0, a, b, (a + b) // 2, paeth)[method]) % 256)
        rows.append(row)
    return np.array(rows, np.uint8)[1:, step:]
