"""Importing this module adds MAT to spandrel's registry. `import mat_arch` does so once spandrel is imported."""

from spandrel import MAIN_REGISTRY, Architecture, ArchSupport, ImageModelDescriptor, StateDict, UnsupportedModelError

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.weights.checkpoints import extract_weights
from mat_arch.weights.fitting import build_network

_KEYS = "fea_conv.weight", "conv_afterbody.weight", "body.0.mabs.0.norm1.weight"  # Every variant of MAT has these.
_SOURCE = "the file given to spandrel"  # For messages: spandrel does not pass on the path.


def is_mat(state: StateDict) -> bool:
    """Return whether `state` has MAT's keys, under any prefix, such as that of torch.compile."""
    return all(any(str(name).endswith(key) for name in state) for key in _KEYS)


class MATArchitecture(Architecture[MAT]):
    """The Multi-Range Attention Transformer. The ID `MAT` belongs to spandrel's Mask-Aware Transformer."""

    def __init__(self) -> None:
        super().__init__(id="MultiRangeAttentionTransformer", name="MAT (Multi-Range Attention)", detect=is_mat)

    def load(self, state_dict: StateDict) -> ImageModelDescriptor[MAT]:
        """Build the network as `mat_arch.load` does. It pads by itself, so it has no size requirements."""
        try:
            net = build_network(_SOURCE, extract_weights(_SOURCE, state_dict), {})
        except InputError as error:
            raise UnsupportedModelError(str(error)) from None
        return ImageModelDescriptor(
            net,
            net.state_dict(),
            architecture=self,
            purpose="Restoration" if net.upscale == 1 else "SR",
            tags=[f"{net.config['num_feat']}nf", f"{net.config['num_block']}nb"],
            supports_half=True,
            supports_bfloat16=True,
            scale=net.upscale,
            input_channels=net.config["num_in_ch"],
            output_channels=net.config["num_out_ch"],
        )


MAIN_REGISTRY.add(ArchSupport.from_architecture(MATArchitecture()))
