"""The versions of the code that determines a model: libraries, and daskstack's own source."""

import platform
import sys
import sysconfig
from functools import cache
from importlib import metadata, util
from pathlib import Path

import xxhash

_LIBRARIES = ("daskstack", "lightgbm", "numpy", "pandas", "scikit-learn", "scipy")
_OPTIONAL_LIBRARIES = ("catboost", "dask-ml", "xgboost", "xgboost-cpu")
# These cannot affect a base model. `io` can, but only through the checksum of the data.
_NON_TRAINING_PACKAGES = {"cli", "cluster", "io", "reporting", "templates"}

_get_distributions_by_package = cache(metadata.packages_distributions)


def compute_source_revision(package_directory: Path) -> str:
    """Hash the training code. Unlike a version number, the hash changes with every edit."""
    digest = xxhash.xxh3_64()
    for path in sorted(package_directory.rglob("[!.]*.py")):
        if path.relative_to(package_directory).parts[0] not in _NON_TRAINING_PACKAGES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed on import, so that it describes the running code even if the files change later.
TRAINING_CODE_REVISION = compute_source_revision(Path(__file__).parents[1])


@cache
def get_library_versions(include_optional: bool = False) -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in _LIBRARIES + _OPTIONAL_LIBRARIES * include_optional:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def get_library_version(module_name: object) -> str | None:
    """Return the version of the library that contains a module, or None for user code.

    An editable install counts as user code, since it changes without a new version.
    """
    package = module_name.partition(".")[0] if isinstance(module_name, str) else ""
    if package in ("", "__main__", "__mp_main__"):
        return None
    module = sys.modules.get(package)
    location = getattr(module, "__file__", None)
    spec = getattr(module, "__spec__", None) if module else util.find_spec(package)
    if not location and spec:
        location = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return _get_package_version(package, location) if location else None


@cache
def _get_package_version(package: str, location: str) -> str | None:
    path = Path(location)
    if package == "daskstack" or {"site-packages", "dist-packages"}.intersection(path.parts):
        try:
            return metadata.version("scikit-learn" if package == "sklearn" else package)
        except metadata.PackageNotFoundError:
            # Only as a fallback, because this mapping takes a second to build.
            names = sorted(set(_get_distributions_by_package().get(package, ())))
            return " ".join(map(metadata.version, names)) or None
    is_stdlib = package in sys.stdlib_module_names
    is_stdlib = is_stdlib and path.is_relative_to(sysconfig.get_path("stdlib"))
    return platform.python_version() if is_stdlib or location in ("built-in", "frozen") else None
