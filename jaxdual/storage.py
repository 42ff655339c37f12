"""Results on disk: one NumPy `.npz` archive of plain arrays, with their structure beside them as JSON."""

import dataclasses
import importlib
import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .errors import is_traced
from .estimation import Estimate

FORMAT = 1
_HEADER = "jaxdual"
# The results that can be stored, and the sub-package of each. A file can name only dataclasses and named tuples
# that are defined there or in a shared module, and loading calls none of their code.
_HOMES = {
    "Expectation": "dual",
    "Moments": "dual",
    "Network": "embedding",
    "Fit": "embedding",
    "Estimate": "estimation",
    "Estimator": "neural",
}
_PACKAGES = (*_HOMES.values(), "training")
# Fields that a class has gained since it was first stored, with their values for a file that lacks them.
_LATER_FIELDS: dict[str, dict[str, Any]] = {"Estimator": {"familiar": None}}
_SUFFIX = ".npy"  # of each array's member in the archive
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, OSError, RuntimeError)


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Store expectations, moments, networks, fits, estimates or estimators, alone or in tuples, lists and dicts.

    The file is written under exactly this name, and atomically: a failure leaves any older file as it was. It keeps
    the older file's permissions. An `Estimate` is stored without its model's functions.

    Raises:
        TypeError: if `result` holds something else, such as a function, or is traced.

    Example:
        >>> import os, tempfile
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jd.save(os.path.join(folder, "u.npz"), u)
        ...     again = jd.load(os.path.join(folder, "u.npz"))
        >>> bool(again(0.5) == u(0.5))
        True
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`save` takes the path first and then the result, but `path` is a {type(path).__name__}.")
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "result": _encode(result, "result", arrays)}
    arrays[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)  # before there is anything to read in it
            np.savez_compressed(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. It needs no template, and runs no code from the file.

    No array is rounded: one that JAX can't hold, as float64 while that is off, comes back as a NumPy array.

    Raises:
        ValueError: if the file is damaged, is not a jaxdual file, or is in a newer format.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(_read(archive, _HEADER).tobytes())
                if header["format"] <= FORMAT:
                    return _decode(header["result"], archive)
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged, or is not a file from `jd.save` ({error}).") from error
    raise ValueError(f"{path} is in format {header['format']}, but this jaxdual reads up to {FORMAT}: upgrade jaxdual.")


def _encode(item: Any, where: str, arrays: dict[str, Any]) -> Any:
    """`item` as JSON. Its arrays go into `arrays`, each named for its place in the result."""
    if eqx.is_array(item):
        if is_traced(item):
            raise TypeError(f"Can't save {where}, which is traced: call `save` outside `jit` and `vmap`.")
        is_key = isinstance(item, jax.Array) and jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        if is_key or np.asarray(item).dtype.kind not in "biufcU":
            raise TypeError(f"Can't save {where}, an array of dtype {item.dtype}.")
        if np.ma.isMaskedArray(item):
            raise TypeError(f"Can't save {where}, a masked array. Save its `data` and its `mask`.")
        name = where if where not in arrays and _is_plain_name(where) else f"array{len(arrays)}"
        arrays[name] = np.asarray(item)
        return {"jax" if isinstance(item, jax.Array) else "numpy" if isinstance(item, np.ndarray) else "scalar": name}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if type(item) in (tuple, list):
        return {type(item).__name__: [_encode(part, f"{where}.{i}", arrays) for i, part in enumerate(item)]}
    if type(item) is dict:
        pairs = [[_encode(k, f"a key of {where}", arrays), _encode(v, f"{where}.{k}", arrays)] for k, v in item.items()]
        return {"dict": pairs}
    if isinstance(item, Estimate):
        item = item.without_functions()
    if (names := _field_names(type(item))) is not None:
        fields = {name: _encode(getattr(item, name), f"{where}.{name}", arrays) for name in names}
        return {"class": [type(item).__module__, type(item).__name__, fields]}
    advice = " A network can be saved only with one of the named activations." * where.endswith(".activation")
    raise TypeError(f"Can't save {where}, a {type(item).__name__}. A file holds {', '.join(_HOMES)} or arrays.{advice}")


def _is_plain_name(name: str) -> bool:
    """Whether `np.load` finds this array, and no other, under the name. It takes "a.npy" to mean "a"."""
    return name.isprintable() and "\\" not in name and not name.endswith(_SUFFIX)


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """An array, whose bytes pass their checksum before any of them, its header included, is interpreted."""
    return np.lib.format.read_array(io.BytesIO(archive.read(name + _SUFFIX)), allow_pickle=False)


def _decode(item: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind in ("jax", "numpy", "scalar"):
        array = _read(archive, content)
        if kind == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jax.device_put(array)
        return array[()] if kind == "scalar" else array
    if kind in ("tuple", "list"):
        return {"tuple": tuple, "list": list}[kind](_decode(part, archive) for part in content)
    if kind == "dict":
        return {_decode(key, archive): _decode(value, archive) for key, value in content}
    module, name, fields = content
    cls, fields = _find_class(module, name), _LATER_FIELDS.get(name, {}) | fields
    if (names := _field_names(cls)) is None or set(names) != set(fields):
        raise ValueError(f"it holds a {module}.{name} that this version does not know")
    values = {field: _decode(fields[field], archive) for field in names}
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values.values())
    result = object.__new__(cls)
    for field, value in values.items():
        object.__setattr__(result, field, value)
    return result


def _is_storable(module: Any) -> bool:
    parts = str(module).split(".")
    return len(parts) > 1 and parts[0] == __package__ and parts[1] in _PACKAGES


def _find_class(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None) if _is_storable(module) else None
    except ImportError:
        return None


def _field_names(cls: Any) -> list[str] | None:
    """The fields of a class that may be stored, or `None` for anything else."""
    if not isinstance(cls, type) or not _is_storable(cls.__module__):
        return None
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None
