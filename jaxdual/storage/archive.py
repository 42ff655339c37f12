"""Results on disk: one NumPy `.npz` archive of plain arrays, with their structure beside them as JSON."""

import io
import json
import lzma
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..arguments import require_known
from ..arrays import AnyArray
from ..estimation.result import Estimate
from ..quantities.first_passage import FirstPassage
from ..tracing.equations import is_key
from . import format_1, kinds

FORMAT = 3
Arrays = dict[str, np.ndarray]

_HEADER = "jaxdual"  # the member of the archive that holds the structure
# How an object is rebuilt, by the key under which each format lists it.
_BUILDERS: dict[str, Callable[..., object]] = {"kind": kinds.build, "class": format_1.build}
_SUFFIX = ".npy"  # of each array's member in the archive
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,  # One damaged byte can name another compression.
    EOFError,
    LookupError,
    AttributeError,
    ValueError,
    TypeError,
    OSError,
    RuntimeError,
)


def save(path: str | os.PathLike[str], result: PyTree) -> None:
    """Store a result of any verb but the samplers, alone or in tuples, lists and dicts.

    The file is written under exactly this name, and atomically: a failure leaves any older file as it was. It keeps
    the older file's permissions. An `Estimate` is stored without its model's functions. A
    `FirstPassage` is stored with its mean time, which is solved for if that has not been done.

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
    arrays: Arrays = {}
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


def load(path: str | os.PathLike[str]) -> PyTree:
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


def _encode(item: object, where: str, arrays: Arrays) -> Any:
    """`item` as JSON. Its arrays go into `arrays`, each named for its place in the result."""
    if isinstance(item, jax.Array | np.ndarray | np.generic):
        return _encode_array(item, where, arrays)
    if item is None or isinstance(item, bool | int | float | str):
        return item
    for label, constant in kinds.CONSTANTS.items():
        if type(item) is type(constant) and item == constant:
            return {"constant": label}
    if isinstance(item, Estimate | FirstPassage):
        item = item.without_functions()
    if name := kinds.NAMES.get(type(item)):
        fields = kinds.KINDS[name].fields
        return {"kind": [name, {field: _encode(getattr(item, field), f"{where}.{field}", arrays) for field in fields}]}
    if type(item) is tuple or type(item) is list:
        return {type(item).__name__: [_encode(part, f"{where}.{i}", arrays) for i, part in enumerate(item)]}
    if type(item) is dict:
        pairs = [[_encode(k, f"a key of {where}", arrays), _encode(v, f"{where}.{k}", arrays)] for k, v in item.items()]
        return {"dict": pairs}
    storable = ", ".join(kind.cls.__name__ for kind in kinds.RESULTS.values())
    advice = " A network can be saved only with one of the named activations." if where.endswith(".activation") else ""
    raise TypeError(f"Can't save {where}, a {type(item).__name__}. A file holds {storable} or arrays.{advice}")


def _encode_array(item: AnyArray | np.generic, where: str, arrays: Arrays) -> Any:
    require_known(item, TypeError(f"Can't save {where}, which is traced: call `save` outside `jit` and `vmap`."))
    if is_key(item) or np.asarray(item).dtype.kind not in "biufcU":
        raise TypeError(f"Can't save {where}, an array of dtype {item.dtype}.")
    if np.ma.isMaskedArray(item):
        raise TypeError(f"Can't save {where}, a masked array. Save its `data` and its `mask`.")
    name = where if where not in arrays and _is_plain_name(where) else f"array{len(arrays)}"
    arrays[name] = np.asarray(item)
    return {"jax" if isinstance(item, jax.Array) else "numpy" if isinstance(item, np.ndarray) else "scalar": name}


def _is_plain_name(name: str) -> bool:
    """Whether `np.load` finds this array, and no other, under the name. It takes "a.npy" to mean "a"."""
    return name.isprintable() and "\\" not in name and not name.endswith(_SUFFIX)


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """An array, whose bytes pass their checksum before any of them, its header included, is interpreted."""
    return np.lib.format.read_array(io.BytesIO(archive.read(name + _SUFFIX)), allow_pickle=False)


def _decode(item: Any, archive: zipfile.ZipFile) -> PyTree:
    if not isinstance(item, dict):
        return item
    ((key, content),) = item.items()
    if key in ("jax", "numpy", "scalar"):
        array = _read(archive, content)
        if key == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jax.device_put(array)
        return array[()] if key == "scalar" else array
    if key in ("tuple", "list"):
        return {"tuple": tuple, "list": list}[key](_decode(part, archive) for part in content)
    if key == "dict":
        return {_decode(k, archive): _decode(v, archive) for k, v in content}
    if key == "constant":
        return kinds.CONSTANTS[content]
    *names, fields = content
    return _BUILDERS[key](*names, {field: _decode(value, archive) for field, value in fields.items()})
