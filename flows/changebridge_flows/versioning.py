"""Versions a flow's outputs with DVC, if they are inside a DVC repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from changebridge.errors import InputError


def find_dvc_root(directory: Path) -> Path | None:
    """Return the root of the DVC repository that contains `directory`, if there is one."""
    resolved = directory.resolve()
    return next((parent for parent in (resolved, *resolved.parents) if (parent / ".dvc").is_dir()), None)


def _get_pointer_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.dvc")


def _is_tracked_by_git(path: Path) -> bool:
    if not shutil.which("git"):
        return False
    return bool(subprocess.run(["git", "ls-files", "--", path.name], cwd=path.parent, capture_output=True).stdout)


def _run_dvc(subcommand: str, paths: list[Path], directory: Path) -> None:
    # In a child process, because DVC changes the working directory and the logging configuration.
    command = [sys.executable, "-m", "dvc", subcommand, *(path.name for path in paths)]
    result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        reason = " ".join(result.stderr.split())
        raise InputError(f"{directory}: the outputs are written, but `dvc {subcommand}` failed: {reason}")


def version_with_dvc(directory: Path, output_status: dict[Path, bool]) -> dict[Path, str]:
    """Add the current outputs to DVC, and remove the pointer files of the others.

    This does nothing outside a DVC repository, or inside a stage of `dvc repro`, which versions its own outputs.

    Args:
        directory: The directory that directly contains the outputs.
        output_status: For each output path, whether it belongs to the new version.

    Returns:
        The DVC hash of each added path. A path that git already tracks is left to git.

    Raises:
        InputError: If DVC fails, for example because git ignores `directory`.
    """
    if find_dvc_root(directory) is None or "DVC_STAGE" in os.environ:
        return {}
    obsolete_pointers = [_get_pointer_file(path) for path, is_current in output_status.items() if not is_current]
    if existing_pointers := list(filter(Path.exists, obsolete_pointers)):
        _run_dvc("remove", existing_pointers, directory)
    paths = [path for path, is_current in output_status.items() if is_current and not _is_tracked_by_git(path)]
    if paths:
        _run_dvc("add", paths, directory)
    return {path: yaml.safe_load(_get_pointer_file(path).read_bytes())["outs"][0]["md5"] for path in paths}
