"""Train a network with BasicSR. The run is saved in experiments/<name> under the working directory.

For several GPUs, start it with `torchrun --nproc_per_node N -m mat_arch.train`.
"""

from mat_arch.runner.cli import run_command

_EXAMPLES = (
    "-opt options/train/MAT_light_x2.yml --auto_resume",
    "-opt options/train/MAT_light_x2.yml --force_yml train:effective_batch=64 train:precision=bf16",
)


def main() -> None:
    run_command("train", __doc__, *_EXAMPLES)


if __name__ == "__main__":
    main()
