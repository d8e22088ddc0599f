"""Train through BasicSR. The run goes to experiments/<name> under the working directory.

examples:
  python -m mat_arch.train -opt options/train/MAT_light_x2.yml --auto_resume
  python -m mat_arch.train -opt options/train/MAT_light_x2.yml --force_yml train:effective_batch=64 train:precision=bf16
  torchrun --nproc_per_node 8 -m mat_arch.train -opt options/train/MAT_light_x2.yml
"""

from mat_arch.errors import reported
from mat_arch.plugin.arguments import parse_arguments
from mat_arch.plugin.registration import import_basicsr


def main() -> None:
    arguments = parse_arguments("train", __doc__)
    with reported():
        import_basicsr()
        from mat_arch.plugin.pipelines import train

        train(arguments)


if __name__ == "__main__":
    main()
