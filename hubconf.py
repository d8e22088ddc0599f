"""Entry points for `torch.hub.load`: `MAT`, `load`, and the name of each of the weights that ship."""

from mat_arch import MAT, load, weights

dependencies = ["torch", "safetensors"]


def _entry_point(name: str):
    def build(pretrained: bool = True, **options) -> MAT:
        """Return MAT-light with the weights of this name, in eval mode, or untrained without `pretrained`.

        `options` are constructor arguments, such as `backend` and `self_ensemble`.
        """
        file = weights.NAMES[name]
        return load(file, **options) if pretrained else MAT(**load(file).config | options)

    return build


globals().update({name: _entry_point(name) for name in weights.NAMES})
