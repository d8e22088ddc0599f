"""Evaluate weights on benchmarks with BasicSR. The results go to results/<name> under the working directory."""

from mat_arch.runner.cli import run_command

_EXAMPLES = (
    "-opt options/test/MAT_light_x4_shipped.yml",
    "-opt options/test/MAT_light_x2.yml --force_yml path:pretrain_network_g=weights.pth",
)


def main() -> None:
    run_command("test", __doc__, *_EXAMPLES)


if __name__ == "__main__":
    main()
