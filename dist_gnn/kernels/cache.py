"""Where the images keep compiled kernels. They name this class in `NUMBA_CACHE_LOCATOR_CLASSES`."""

from pathlib import Path

from numba.core.caching import UserProvidedCacheLocator

_PACKAGE = Path(__file__).parents[1]


class SharedByCopies(UserProvidedCacheLocator):
    """One cache in `NUMBA_CACHE_DIR` for the installed package, and for each copy that a job uploads.

    Numba checks a hash of the source file, so a copy that differs compiles its own kernels.
    """

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        if Path(py_file).is_relative_to(_PACKAGE):
            return str(Path(py_file).parent.relative_to(_PACKAGE.parent))
        return super().get_suitable_cache_subpath(py_file)
