"""What tests in every area share."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"  # Benchmarks and a trained checkpoint, which we may not ship. Tests skip without it.
TINY = {
    "num_feat": 20,
    "num_block": 1,
    "depth": 2,
    "num_head": 2,
    "kernel_sizes": [3, 5],
    "dilations": [[1, 1], [3, 2]],
}
