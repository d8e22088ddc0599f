"""Install BasicSR beside this package, on any Python, and without the libraries that it asks for and does not need."""

from mat_arch.errors import reported
from mat_arch.parsers import command_parser
from mat_arch.plugin.installing import install_basicsr


def main() -> None:
    command_parser("install_basicsr", __doc__, "").parse_args()
    with reported():
        install_basicsr()


if __name__ == "__main__":
    main()
