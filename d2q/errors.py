"""The error that commands show as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Invalid input or configuration. The message names the cause and, where possible, a fix."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any `UserError` with `source`, such as a file path."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


DETECTRON2_INSTALL_HINT = (
    "Detectron2 is not on PyPI. Run `make environment` in a clone of d2q, or install it with "
    "`conda install -c conda-forge detectron2 cxx-compiler` or "
    "`pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git`."
)
