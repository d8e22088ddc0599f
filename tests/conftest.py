import os

import torch

# Triton reads this when it is first imported, which torchvision and torch.compile may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
