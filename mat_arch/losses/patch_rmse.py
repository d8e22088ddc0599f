"""A loss for the fast recipe, beside BasicSR's."""

from torch import Tensor, nn

_FLOOR = 1e-6  # About the mean squared error of rounding to 8 bits. It keeps a perfect patch's gradient finite.


class PatchRMSELoss(nn.Module):
    """The mean of the patches' root mean square errors.

    Within a patch it weighs pixels as PSNR does. Between patches it is as even as L1, so a hard one does not drown
    the rest of a small batch.
    """

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * ((output - target).square().flatten(1).mean(1) + _FLOOR).sqrt().mean()
