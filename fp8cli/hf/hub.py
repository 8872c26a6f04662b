"""Uploads a model's folder to the Hub, for `--push-to-hub`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from fp8cli.errors import Fp8Error, UsageError, first_line
from fp8cli.hf.folder.manifest import is_model_file, read_manifest, written_files
from fp8cli.hf.folder.run_record import RECORD, SAMPLES, record_in
from fp8cli.hf.model_card import CARD

log = logging.getLogger(__name__)

_LOG_IN = "Run hf auth login with a token that may write, or set HF_TOKEN"


class HubRepo:
    """A repository that the user's token may write to. Building one checks the name and the token."""

    def __init__(self, name: str, is_public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UsageError(f"--push-to-hub takes a repository such as owner/name, not '{name}'.") from error
        if not get_token():
            raise Fp8Error(f"--push-to-hub needs a token, and there is none. {_LOG_IN}.")
        self._api, self._is_public = HfApi(), is_public
        self.name = self.given_name = name
        with self._explaining():
            user = self._api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise Fp8Error(f"--push-to-hub cannot use this token, which may only read. {_LOG_IN}.")
        self.name = name if "/" in name else f"{user['name']}/{name}"

    def create(self) -> None:
        """Create the repository, or check the one that exists. Only this proves that a token's scopes cover it."""
        with self._explaining():
            self._api.create_repo(self.name, private=not self._is_public, exist_ok=True)
            with _ignoring_404():  # A mirror of the Hub may lack these routes.
                self._api.auth_check(self.name, write=True)
            with _ignoring_404():
                if self._api.model_info(self.name).private is False and not self._is_public:
                    raise Fp8Error(f"{self.name} is public. Add --public to upload there, or name another repository.")

    def upload(self, folder: Path) -> str:
        """Upload the model in one commit, which also removes an earlier model's files. Return the repository's URL."""
        names, remote = _files_to_upload(folder), []
        log.info("Uploading %d files to %s.", len(names), self.name)
        with self._explaining():
            with _ignoring_404():
                remote = [file.rfilename for file in self._api.model_info(self.name).siblings or ()]
            stale = [CommitOperationDelete(name) for name in remote if is_model_file(name) and name not in names]
            added = [CommitOperationAdd(name, folder / name) for name in names]
            self._api.create_commit(self.name, [*stale, *added], commit_message="Upload with fp8")
        return f"{self._api.endpoint}/{self.name}"

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Fp8Error:
            raise
        except Exception as error:
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status in (401, 403):
                raise Fp8Error(f"The Hub does not let this token write to {self.name}. {_LOG_IN}.") from error
            raise Fp8Error(f"Cannot push to {self.name}: {first_line(error)}. Check the connection.") from error


@contextlib.contextmanager
def _ignoring_404() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise


def _files_to_upload(folder: Path) -> list[str]:
    """Return the files that we wrote, and the card even if it is the user's. Checkpoints and the user's files stay.

    So do the samples, and run.json, which has local paths, unless it alone knows the classes of an adapter.
    """
    manifest, record = read_manifest(folder), record_in(folder)
    needs_record = "classes" in record and record["config"].get("lora")
    names = {*(manifest.files if manifest else written_files(folder)), CARD} - {SAMPLES, ".gitattributes"}
    return sorted(name for name in names if (folder / name).is_file() and (name != RECORD or needs_record))
