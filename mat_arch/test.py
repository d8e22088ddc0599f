"""Score weights on benchmarks through BasicSR. Images and scores.csv go to results/<name> under the working directory.

examples:
  python -m mat_arch.test -opt options/test/MAT_light_x2.yml
  python -m mat_arch.test -opt options/test/MAT_light_x2.yml --force_yml path:pretrain_network_g=weights.pth
"""

from mat_arch.errors import reported
from mat_arch.plugin.arguments import parse_arguments
from mat_arch.plugin.registration import import_basicsr


def main() -> None:
    arguments = parse_arguments("test", __doc__)
    with reported():
        import_basicsr()
        from mat_arch.plugin.pipelines import test

        if table := test(arguments):
            print(table)


if __name__ == "__main__":
    main()
