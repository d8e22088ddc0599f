"""Evaluate weights on benchmarks with BasicSR. The results go to results/<name> under the working directory."""

from mat_arch.errors import exit_on_input_error
from mat_arch.runner.arguments import parse_arguments

_EXAMPLES = (
    "-opt options/test/MAT_light_x4_shipped.yml",
    "-opt options/test/MAT_light_x2.yml --force_yml path:pretrain_network_g=weights.pth",
)


def main() -> None:
    arguments = parse_arguments("test", __doc__, *_EXAMPLES)
    with exit_on_input_error():
        from mat_arch.runner.pipelines import test

        if table := test(arguments):
            print(table)


if __name__ == "__main__":
    main()
