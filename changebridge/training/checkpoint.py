"""The checkpoint from which an interrupted training run resumes."""

import io
import logging
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from changebridge.utils.filesystem import write_atomically

FORMAT_VERSION = 2
# The interval between checkpoints grows so that writing them takes at most this fraction of it.
MAX_WRITE_FRACTION = 0.05

logger = logging.getLogger(__name__)


class Checkpoint:
    """One checkpoint file, and the time at which it is next due.

    Args:
        path: The file. It may not exist yet.
        interval_seconds: Minimum time between two writes.
    """

    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path = path
        self.interval_seconds = interval_seconds
        self.due_time = time.monotonic() + interval_seconds

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_time

    def save(self, state: dict[str, Any]) -> None:
        """Write `state`, which may contain tensors and built-in containers, atomically."""
        start_time = time.monotonic()
        buffer = io.BytesIO()  # Given a path, torch.save reports a full disk as an internal error.
        torch.save({"format_version": FORMAT_VERSION, "state": state}, buffer)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        end_time = time.monotonic()
        write_interval = (end_time - start_time) / MAX_WRITE_FRACTION if self.interval_seconds > 0 else 0
        self.due_time = end_time + max(self.interval_seconds, write_interval)

    def load(self) -> dict[str, Any] | None:
        """Return the saved state on the CPU, or None if the file is absent, corrupt or of another format version."""
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load does not verify the CRCs that torch.save writes.
                if archive.testzip():
                    raise zipfile.BadZipFile
            document = torch.load(self.path, map_location="cpu", weights_only=True)
        except RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile:
            logger.warning(f"{self.path}: checkpoint is corrupt; training restarts at step 0")
            return None
        if document.get("format_version") != FORMAT_VERSION:
            logger.warning(
                f"{self.path}: checkpoint format is not version {FORMAT_VERSION}; training restarts at step 0"
            )
            return None
        return document["state"]
