"""Replacing the files of a model or an adapter together, so that a kill leaves one save whole.

A save first writes all its files into a hidden staging folder. It then deletes the earlier config,
moves the other files into place, and moves its own config last. While the config is missing, other
libraries refuse the folder, and `Folder.find` shows the new save, wherever its files are by then.
"""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from lampjax.io.files import check_replaceable, sync_folder


class Folder:
    """The files in `path` that belong with one config: a model's, or an adapter's."""

    def __init__(self, path: Path, config: str) -> None:
        self.path, self.config = path, config
        self._staging = path / f".unfinished-{config.removesuffix('.json')}"
        #: `_new` holds the files that have yet to be moved. `_outdated` holds an empty marker for
        #: each file that is to be deleted.
        self._new, self._outdated = self._staging / "new", self._staging / "outdated"

    def find(self, name: str) -> Path | None:
        """The file's current path, or None if the folder's latest save has no such file."""
        if self._is_being_swapped():
            if (self._new / name).is_file():
                return self._new / name
            if (self._outdated / name).is_file():
                return None
        return self.path / name if (self.path / name).is_file() else None

    def replace(
        self,
        writers: Mapping[str, Callable[[Path], None]],
        earlier_files: Callable[[Path], Collection[str]],
    ) -> None:
        """Replaces the folder's `earlier_files` with new files. Either all change or none does.

        `writers` maps each file's name to a function that writes the file atomically to a given
        path.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with _locked(self.path):
            self._finish_or_discard()
            try:
                outdated = {*earlier_files(self.path)} - writers.keys()
                self._stage(writers, outdated)
                changed = [name for name in writers if not self._is_in_place(name)]
                if len(changed) == 1 and not outdated:  # One rename is atomic for every reader.
                    self._move(changed[0])
                else:
                    (self.path / self.config).unlink(missing_ok=True)
                self._finish_or_discard()
            except BaseException:
                self._finish_or_discard()
                raise

    def _is_being_swapped(self) -> bool:
        # A save deletes the folder's config before it moves the staged files in. If that save was
        # killed and another library then saved here, a config exists again, and the staged files
        # are stale.
        return (self._new / self.config).is_file() and not (self.path / self.config).exists()

    def _stage(
        self, writers: Mapping[str, Callable[[Path], None]], outdated: Collection[str]
    ) -> None:
        for name in writers:
            check_replaceable(self.path / name)
        for name in outdated:
            _with_parent(self._outdated / name).touch()
            sync_folder((self._outdated / name).parent)
        # Write the config last, so that a staged config shows that staging is complete.
        for name in sorted(writers, key=lambda name: name == self.config):
            writers[name](_with_parent(self._new / name))
            if (self.path / name).exists():
                shutil.copymode(self.path / name, self._new / name)
        sync_folder(self._staging)

    def _is_in_place(self, name: str) -> bool:
        target = self.path / name
        return target.exists() and filecmp.cmp(target, self._new / name, shallow=False)

    def _finish_or_discard(self) -> None:
        """Completes a save that has deleted the earlier config, and discards any other save."""
        if self._is_being_swapped():
            sync_folder(self.path)
            for name in _files_under(self._outdated):
                (self.path / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # A subfolder stays if it has other files.
                    (self.path / name).parent.rmdir()
            for name in _files_under(self._new):
                if name != self.config:
                    self._move(name)
            self._move(self.config)
        if self._staging.exists():
            (self._new / self.config).unlink(missing_ok=True)
            shutil.rmtree(self._staging)

    def _move(self, name: str) -> None:
        os.replace(self._new / name, _with_parent(self.path / name))
        sync_folder((self.path / name).parent)


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _files_under(folder: Path) -> list[str]:
    """The files under `folder`, except hidden ones, which are a killed save's temporary files."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(x.as_posix() for x in names if not any(part[0] == "." for part in x.parts))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes two saves to one folder take turns, on the file systems that can lock a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Unlock explicitly: a process forked during the save inherits the descriptor, so
            # closing our copy would not release the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
