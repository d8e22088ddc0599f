"""Train a network with BasicSR. The run is saved in experiments/<name> under the working directory.

For several GPUs, start it with `torchrun --nproc_per_node N -m mat_arch.train`.
"""

from mat_arch.errors import exit_on_input_error
from mat_arch.runner.arguments import parse_arguments

_EXAMPLES = (
    "-opt options/train/MAT_light_x2.yml --auto_resume",
    "-opt options/train/MAT_light_x2.yml --force_yml train:effective_batch=64 train:precision=bf16",
)


def main() -> None:
    arguments = parse_arguments("train", __doc__, *_EXAMPLES)
    with exit_on_input_error():
        from mat_arch.runner.pipelines import train

        if table := train(arguments):
            print(table)


if __name__ == "__main__":
    main()
