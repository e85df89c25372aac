"""The PEP 517 build backend: maturin's, with the `outrigger` command added to the wheel.

maturin packages either an extension or a binary, and never both. So it runs once for each, with the
same `build-args` and the same target folder, and the binary is moved into the extension's wheel.

The setting `command=FILE` takes a binary that is already built, in place of building one.
"""

import base64
import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import maturin

Settings = Mapping[str, Any] | None

COMMAND = "outrigger"
CHECKOUT = Path(__file__).resolve().parents[2]

# maturin would warn that it is not the backend itself.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
get_requires_for_build_editable = maturin.get_requires_for_build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable


class UnsupportedOperation(Exception):
    """PEP 517's name for the error of a backend that cannot make a source distribution."""


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(maturin.build_wheel, wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(maturin.build_editable, wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    raise UnsupportedOperation(
        "a source distribution would lack the command's crates; build a wheel from the checkout"
    )


def _build(
    build_extension: Callable[[str, Settings, str | None], str],
    wheel_directory: str,
    settings: Settings,
    metadata_directory: str | None,
) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        name = build_extension(scratch, settings, metadata_directory)
        if settings and "command" in settings:
            command = Path(settings["command"]).read_bytes()
        else:
            command = _build_command(scratch, settings, _platform_tag(name))
        _copy_with_command(Path(scratch, name), command, Path(wheel_directory, name))
    return name


def _build_command(scratch: str, settings: Settings, platform_tag: str) -> bytes:
    """Builds the checkout's binary, which maturin must find fit for `platform_tag`."""
    arguments = ["--bindings", "bin", *maturin.get_maturin_pep517_args(settings)]
    with contextlib.chdir(CHECKOUT):
        # Unless it is given an interpreter, maturin wants a pyproject.toml in this folder.
        name = maturin.build_wheel(scratch, {"build-args": ["-i", sys.executable, *arguments]})
    if _platform_tag(name) != platform_tag:
        raise RuntimeError(
            f"the extension is for {platform_tag} and the command for {_platform_tag(name)}; "
            "name one tag with --compatibility in build-args"
        )
    with ZipFile(Path(scratch, name)) as wheel:
        return wheel.read(_command_path(name))


def _copy_with_command(source: Path, command: bytes, destination: Path) -> None:
    """Copies a wheel, and adds `command` to its scripts and to its RECORD."""
    entry = ZipInfo(_command_path(source.name))
    entry.compress_type = ZIP_DEFLATED
    entry.external_attr = (stat.S_IFREG | 0o755) << 16
    digest = base64.urlsafe_b64encode(hashlib.sha256(command).digest()).rstrip(b"=").decode()
    record_line = f"{entry.filename},sha256={digest},{len(command)}\n".encode()
    with ZipFile(source) as old, ZipFile(destination, "w") as new:
        new.writestr(entry, command)
        for member in old.infolist():
            content = old.read(member)
            if member.filename.endswith(".dist-info/RECORD"):
                content = record_line + content
            new.writestr(member, content)


def _command_path(wheel_name: str) -> str:
    """The path in a wheel from which installers copy the command to their folder of scripts."""
    distribution, version, *_ = wheel_name.split("-")
    return f"{distribution}-{version}.data/scripts/{COMMAND}"


def _platform_tag(wheel_name: str) -> str:
    return wheel_name.removesuffix(".whl").rsplit("-", 1)[1]
