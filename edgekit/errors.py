"""The exceptions for user errors, and helpers that format their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EdgekitError(ValueError):
    """An error that the user can fix. The message names the file or key, the cause and the fix.

    The command line prints the message without a traceback and exits with status 2.
    """


class MissingPackageError(EdgekitError, ModuleNotFoundError):
    """A feature needs a package that this install omits."""


_ONLY_IN_FULL_INSTALL = {
    "cloudpickle",
    "filelock",
    "lightning",
    "networkx",
    "onnx",
    "onnxscript",
    "skimage",
    "timm",
    "torch",
    "torchmetrics",
    "wandb",
}
_IN_GEO_EXTRA = {"rasterio", "shapely"}
_NEEDS_PYTHON_BELOW_3_15 = {"albumentations", "onnxruntime"}


@contextmanager
def explain_missing_packages() -> Iterator[None]:
    """Convert the import error of a package that some installs omit into `MissingPackageError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in _ONLY_IN_FULL_INSTALL:
            advice = (
                "edgekit's light install only scores, and predicts on the CPU with a shipped model "
                "or an exported ONNX file. Install the full edgekit-vision: `pip install .` in a "
                "checkout, or its git URL without `#subdirectory=light`."
            )
        elif package in _IN_GEO_EXTRA:
            advice = (
                "Geospatial files need edgekit's `geo` extra: run `pip install rasterio shapely`."
            )
        elif package == "av":
            advice = "Clips need PyAV, which is edgekit's `video` extra: run `pip install av`."
        elif package in _NEEDS_PYTHON_BELOW_3_15:
            advice = (
                f"Run `pip install {package}`, or use edgekit's full install on Python 3.12 to "
                "3.14, which includes it."
            )
        else:
            raise
        raise MissingPackageError(
            f"This needs {package}, which is not installed. {advice}"
        ) from None


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence with the entry of `choices` closest to `name`, or else with all of them.

    >>> suggest_name("pidnet", ["pidinet", "ranked"])
    "Did you mean 'pidinet'?"
    """
    names = sorted(choices)
    if matches := get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def format_bullet_list(items: Iterable[object], max_count: int = 20) -> str:
    """Format `items` as indented lines that follow a colon. Excess items are only counted."""
    lines = [str(item) for item in items]
    if len(lines) > max_count:
        lines[max_count:] = [f"... and {len(lines) - max_count} more"]
    return "".join(f"\n  {line}" for line in lines)
