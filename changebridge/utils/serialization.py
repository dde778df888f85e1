"""Models on disk: safetensors files and a config.json, which is written last. Nothing is a pickle."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError

import safetensors.torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from changebridge.errors import InputError, WeightsUnavailableError
from changebridge.utils.filesystem import has_checksum, hash_file, read_document
from changebridge.utils.output_directory import is_complete_output
from changebridge.utils.outputs import remove_output, write_output_bytes, write_output_json
from changebridge.utils.provenance import SCORE_CACHE_PATTERNS, matches_any, read_checksums

FORMAT_VERSION = 3
CONFIG_FILENAME = "config.json"
DOWNLOAD_ERRORS = (ConnectionError, TimeoutError, URLError, HfHubHTTPError, LocalEntryNotFoundError)


class ModelConfig(BaseModel):
    """The base class of config.json. A subclass gives `type` a default, and migrates older formats in validators.

    Attributes:
        type: The model type, such as "detector".
        format: The format version that the file was written in.
        files: The SHA-256 of each safetensors file by name. `write_model` sets it.
    """

    model_config = ConfigDict(frozen=True)

    type: str
    format: int = FORMAT_VERSION
    files: dict[str, str] = {}


def is_complete(directory: Path) -> bool:
    """Return whether `directory` contains a config.json and all files that it lists, none of them damaged."""
    return is_complete_output(directory, "detector")  # Detectors and generators share this layout.


def _write_tensors(directory: Path, parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, str]:
    remove_output(directory / CONFIG_FILENAME)
    for name in read_checksums(directory):
        if matches_any(name, SCORE_CACHE_PATTERNS):  # They were measured with the previous weights.
            remove_output(directory / name)
    checksums = {}
    for part, tensors in parts.items():
        path = directory / f"{part}.safetensors"
        cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        write_output_bytes(path, safetensors.torch.save(cpu_tensors))
        checksums[path.name] = hash_file(path)
    return checksums


def write_model(directory: Path, config: ModelConfig, **parts: Mapping[str, Tensor]) -> None:
    """Write each state dict in `parts` to `<name>.safetensors`, and then `config` with their checksums."""
    update = {"files": _write_tensors(directory, parts), "format": FORMAT_VERSION}
    write_output_json(directory / CONFIG_FILENAME, config.model_copy(update=update))


def read_model_config[Config: ModelConfig](directory: Path, config_class: type[Config]) -> Config:
    """Read a model's config.json, and raise `InputError` if it is missing, damaged, newer or of another type."""
    return read_document(directory / CONFIG_FILENAME, config_class)


def read_model_tensors(directory: Path, config: ModelConfig, part: str) -> dict[str, Tensor]:
    """Read the state dict in `<part>.safetensors` to the CPU, and raise `InputError` if its checksum is wrong."""
    path = directory / f"{part}.safetensors"
    if not has_checksum(path, config.files.get(path.name)):
        raise InputError(f"{path}: missing or damaged; rerun the command that trained it")
    return safetensors.torch.load_file(path)


def hash_state_dict(state_dict: Mapping[str, Tensor]) -> str:
    """Compute the SHA-256 of the tensors' bytes, in order. Names and shapes do not enter it."""
    digest = hashlib.sha256()
    for tensor in state_dict.values():
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _is_download_error(error: BaseException | None) -> bool:
    """Search the exception chain, because model libraries wrap the errors of their HTTP clients."""
    if error is None:
        return False
    return isinstance(error, DOWNLOAD_ERRORS) or _is_download_error(error.__cause__ or error.__context__)


@contextmanager
def translate_download_errors(name: str, hint: str) -> Iterator[None]:
    """Report a failure to load the pretrained model `name` in one line.

    Raises:
        WeightsUnavailableError: The download failed. The message ends with `hint`.
        InputError: Loading failed for another reason, such as an unknown name or a corrupt file.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        error_type = type(error).__name__
        if _is_download_error(error):
            message = f"{name}: its weights could not be downloaded ({error_type}); {hint}"
            raise WeightsUnavailableError(message) from error
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: could not be loaded ({error_type}: {first_line:.200})") from error
