"""The pixel loss of our own training recipes."""

import torch
from torch import Tensor, nn

_FLOOR = 1e-6  # About the mean squared error of rounding to 8 bits. It keeps a perfect patch's gradient finite.
_PEAK_ORDER = 8  # This norm is close to the largest error, but has a gradient in all four corners at once.


class PatchRMSELoss(nn.Module):
    """The mean of the patches' root mean square errors.

    Within a patch it weighs pixels as PSNR does. Between patches it is as even as L1, so a hard one does not drown
    the rest of a small batch.

    With `flat_weight`, a patch of one colour counts by its peak error instead, times that weight. The convolutions'
    zero padding tints the corners of such a patch, which are too few pixels to show in a mean.
    """

    def __init__(self, loss_weight: float = 1.0, flat_weight: float = 0.0) -> None:
        super().__init__()
        self.loss_weight, self.flat_weight = loss_weight, flat_weight

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        errors = (output - target).flatten(1)
        losses = (errors.square().mean(1) + _FLOOR).sqrt()
        if self.flat_weight:
            is_flat = (target == target[:, :, :1, :1]).flatten(1).all(1)
            peaks = torch.linalg.vector_norm(errors, _PEAK_ORDER, dim=1)
            losses = torch.where(is_flat, self.flat_weight * peaks, losses)
        return self.loss_weight * losses.mean()
