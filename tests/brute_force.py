"""Multi-range attention one pixel at a time, from the paper's description and sharing no code with the package."""

import torch


def window(position, length, size, dilation):
    """The keys of a position, and their offsets from it in steps of the sub-grid."""
    grid = list(range(position % dilation, length, dilation))
    index = grid.index(position)
    start = min(max(index - size // 2, 0), len(grid) - size)
    return torch.tensor(grid[start : start + size]), torch.arange(start, start + size) - index


def attention(qkv, biases, sizes, dilations, heads, scale):
    batch, height, width, _ = qkv.shape
    ranges = qkv.reshape(batch, height, width, len(sizes), 3, heads // len(sizes), -1)
    results = []
    for r, (size, dilation) in enumerate(zip(sizes, dilations, strict=True)):
        q, k, v = ranges[:, :, :, r].unbind(3)
        pixels = []
        for y in range(height):
            rows, dy = window(y, height, size, dilation)
            q_row, k_rows, v_rows = q[:, y], k[:, rows], v[:, rows]
            for x in range(width):
                columns, dx = window(x, width, size, dilation)
                logits = scale * torch.einsum("bhd,byxhd->bhyx", q_row[:, x], k_rows[:, :, columns])
                if biases:
                    logits = logits + biases[r][:, dy[:, None] + size - 1, dx + size - 1]
                weights = logits.flatten(2).softmax(2).view_as(logits)
                pixels.append(torch.einsum("bhyx,byxhd->bhd", weights, v_rows[:, :, columns]).flatten(1))
        results.append(torch.stack(pixels, 1).view(batch, height, width, -1))
    return torch.cat(results, 3)
