"""Puts a new model in a folder. A failure leaves the old model whole, and the user's own files are never touched.

The model is written to a hidden subfolder. The manifest then names that subfolder, which is the point of no return:
if the process is killed while the files are renamed into place, the next command to lock the folder finishes the move.
"""

import contextlib
import filecmp
import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath

from fp8cli.errors import Fp8Error, first_and_count
from fp8cli.hf.folder import manifest as manifests
from fp8cli.hf.folder.disk import LOCK_FILE, draft_of, locked, remove_if_empty, sync, sync_entry, write_failure
from fp8cli.hf.folder.manifest import MANIFEST, Manifest, is_model_file, is_under_link, matches, written_files
from fp8cli.hf.folder.run_record import METRICS, RECORD, SAMPLES

log = logging.getLogger(__name__)

# A file's content is its bytes, the path of a file that has them, or None if it is not known yet.
Content = bytes | Path | None

_STAGING_PREFIX = ".saving-"
_STAGING = re.compile(rf"{re.escape(_STAGING_PREFIX)}[a-z0-9_]{{8}}")
_SCRATCH_FILES = (LOCK_FILE, *(draft_of(Path(name)).name for name in (RECORD, METRICS, SAMPLES, MANIFEST)))
# No loader reads these, so the user's own may stand in for the model's.
_DOCUMENTS = ("*.md", "*.pdf", "*.png", "*.jpg", "*.svg", "readme*", "licen[cs]e*", "notice*", ".gitattributes")
# A folder loads as a model only with one of these, so they are the first to go and the last to arrive.
_CONFIGS = ("config.json", "adapter_config.json")


class WriteError(Fp8Error):
    """The system refused a write, as when the disk is full."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}.")
        self.problem = problem


def contents_of(folder: Path) -> set[str]:
    """Return the names in a folder, without the temporary files of a command that is running or was killed."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    return {name for name in names if name not in _SCRATCH_FILES and not _STAGING.fullmatch(name)}


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Lock a folder, and clear up after a command that was killed in it."""
    with locked(folder):
        _complete_move(folder)
        for path in folder.iterdir():
            if _STAGING.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
        yield


def require_empty(folder: Path, overwrite: bool) -> None:
    if contents_of(folder) and not overwrite:
        raise Fp8Error(f"{folder} is not empty. Choose another -o, or add --overwrite.")


def require_replaceable(folder: Path, new: Mapping[str, Content], also_ours: Collection[str] = ()) -> set[str]:
    """Fail if writing `new` would replace a file that is not ours, or leave one that loaders would mix with it.

    Returns the names in `new` that need no writing: the user has the same file already, or a document of that name.
    """
    ours = {*written_files(folder), *also_ours}
    present = {name for name in new if (folder / name).exists() or (folder / name).is_symlink()}
    theirs = (present | set(filter(is_model_file, contents_of(folder)))) - ours
    kept = {name for name in theirs & present if _is_document(name) or _has_content(folder / name, new[name])}
    blocked = {name for name in new.keys() - kept if is_under_link(folder, name) or _is_under_file(folder, name)}
    if in_the_way := sorted((theirs - kept) | blocked):
        raise Fp8Error(
            f"{folder} holds {first_and_count(in_the_way)}, which fp8 has no record of writing, and will not replace. "
            "Move what is yours away, or choose another -o."
        )
    return kept


@contextlib.contextmanager
def replacing_model(folder: Path, also_ours: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to write the model in, and then move it into `folder`, which must be locked."""
    with scratch_folder(folder) as staging:
        try:
            yield staging
            _commit(staging, folder, also_ours)
        finally:
            _complete_move(folder)


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden subfolder of a locked folder. If the process is killed, the next command removes it."""
    scratch = None
    try:
        scratch = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder))
        yield scratch
    except Exception as error:
        if cause := write_failure(error):
            remedy = "Free some space there, or choose another -o, and run the command again"
            raise WriteError(f"Cannot write the model to {folder}: {cause}", remedy) from error
        raise
    finally:
        manifest = manifests.read_manifest(folder)
        if scratch and not (manifest and manifest.staging == scratch.name):  # A committed model may still be in it.
            shutil.rmtree(scratch, ignore_errors=True)


def _commit(staging: Path, folder: Path, also_ours: Collection[str]) -> None:
    new = {path.relative_to(staging).as_posix(): path for path in sorted(staging.rglob("*")) if path.is_file()}
    for name in sorted(require_replaceable(folder, new, also_ours)):
        if not _has_content(folder / name, new.pop(name)):
            log.warning("Your own %s stays, in place of the model's.", folder / name)
    sync(staging)
    stale = sorted(name for name in written_files(folder) if name not in new)
    Manifest({name: manifests.entry_for(staging, name) for name in new}, staging.name, tuple(stale)).save(folder)


def _complete_move(folder: Path) -> None:
    """Rename the files of a committed model into place. It is safe to run again after a kill at any point."""
    manifest = manifests.read_manifest(folder)
    if not manifest or not manifest.staging or not _STAGING.fullmatch(manifest.staging):
        return
    staging = folder / manifest.staging
    waiting = [name for name in manifest.files if (staging / name).is_file()]
    for name in (*(name for name in _CONFIGS if name in waiting), *manifest.stale):
        if not is_under_link(folder, name):
            (folder / name).unlink(missing_ok=True)
            remove_if_empty(*(folder / parent for parent in PurePath(name).parents[:-1]))
    for name in sorted(waiting, key=lambda name: (name == RECORD, name in _CONFIGS)):
        if not is_under_link(folder, name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
    sync_entry(folder)
    Manifest(manifest.files).save(folder)


def _is_document(name: str) -> bool:
    return matches(PurePath(name).name.lower(), _DOCUMENTS)


def _is_under_file(folder: Path, name: str) -> bool:
    return any((folder / parent).is_file() for parent in PurePath(name).parents)


def _has_content(path: Path, content: Content) -> bool:
    if content is None or not path.is_file():
        return False
    if isinstance(content, Path):
        return filecmp.cmp(path, content, shallow=False)
    return path.stat().st_size == len(content) and path.read_bytes() == content
