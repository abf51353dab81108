"""The files of one commit of a repository on the Hugging Face hub."""

import contextlib
import re
from pathlib import Path

from lampjax.io.files import replacing

_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Repository:
    """Downloads files from the hub. The first file fixes the commit that all others come from."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(
                f"{name} is not a folder, and reading it from the hub needs huggingface_hub: "
                "pip install 'lampjax[hub]'."
            ) from None
        self.name, self._revision, self._hub = name, revision, huggingface_hub
        #: The commit's folder in the hub's cache.
        self._snapshot: Path | None = None

    def find(self, name: str) -> Path | None:
        """The file in the cache, or None if the commit is known to have no such file."""
        if self._snapshot is None:
            return self._first_file(name)
        if self._cache_lists_as_absent(name):
            return None
        # huggingface_hub does not cache a mirror's plain 404, so an empty marker file records that
        # the file is absent, for later offline loads.
        marker = self._snapshot.parents[1] / ".lampjax-absent" / self._snapshot.name / name
        try:
            path = self._download(name, self._revision)
        except ConnectionError:
            if marker.exists():
                return None
            raise
        if path is None:
            _write_to_cache(marker, "")
        return path

    def is_cached(self, name: str) -> bool:
        found = self._hub.try_to_load_from_cache(self.name, name, revision=self._revision)
        return isinstance(found, str)

    def _first_file(self, name: str) -> Path | None:
        branch, commit = self._revision or "main", None
        # Resolve the branch to a commit first, because if the branch moved during a download, the
        # cache could file one commit's contents under another. If this request fails, the download
        # below either finds the file in the cache or reports the failure.
        if not _COMMIT.fullmatch(branch):
            with contextlib.suppress(Exception):
                url = self._hub.hf_hub_url(self.name, name, revision=branch)
                commit = self._hub.get_hf_file_metadata(url).commit_hash
        path = self._download(name, commit or self._revision)
        if path and _COMMIT.fullmatch((snapshot := path.parents[name.count("/")]).name):
            self._snapshot, self._revision = snapshot, snapshot.name
            if commit:  # Record the branch's commit, so that offline loads can resolve the branch.
                _write_to_cache(snapshot.parents[1] / "refs" / branch, commit)
        return path

    def _cache_lists_as_absent(self, name: str) -> bool:
        from huggingface_hub import errors

        found = self._hub.try_to_load_from_cache(self.name, name, revision=self._revision)
        if found is not None:
            return not isinstance(found, str)
        if hasattr(self._hub, "get_cached_repo_tree"):  # `hf download` caches the list of files.
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                files = self._hub.get_cached_repo_tree(self.name, revision=self._revision)
                return all(file.path != name for file in files)
        return False

    def _download(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors

        try:
            return Path(self._hub.hf_hub_download(self.name, name, revision=revision))
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is a gated repository. Ask for access on its page on the hub, and "
                f"{_LOG_IN}."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a hub repository that you may read. Check "
                f"the name, and for a private repository {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no branch, tag or commit {revision!r}."
            ) from error
        except errors.LocalEntryNotFoundError as error:  # `__cause__` has the real failure.
            status = _status_of(error.__cause__)
            if status != 404 or self._snapshot is None:
                raise self._failure(name, status) from error
        except errors.EntryNotFoundError:
            pass
        except errors.HfHubHTTPError as error:
            raise self._failure(name, _status_of(error)) from error
        return None

    def _failure(self, name: str, status: int | None) -> OSError:
        problem = "cannot be reached" if status is None else f"answered {status}"
        facts = f"{self.name} is not a folder, its {name} is not cached, and the hub {problem}"
        if status == 401:
            return PermissionError(f"{facts}. Your token is not valid: {_LOG_IN}.")
        access = f" If it needs an account, {_LOG_IN}." if status == 403 else ""
        if self._snapshot is None:
            repair = "Check the name and the connection, or pass a folder."
        else:
            repair = (
                "So it is not known whether the model has that file. Load it once while the hub "
                f"answers, or if the cache has all of the model, pass a folder: {self._snapshot}"
            )
        return ConnectionError(f"{facts}.{access} {repair}")


def _write_to_cache(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_text(text)


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
