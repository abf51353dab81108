"""Orbax, set up for a flat dict of arrays in a folder of any name."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from lampjax.train.processes import Processes


def check_name(folder: Path) -> None:
    if "\\" in folder.as_posix():
        raise ValueError(
            f"the checkpoint folder {folder} has a backslash in its path, which Orbax would take "
            "for a slash. Choose or rename it to one without."
        )


def checkpointer(processes: Processes) -> Any:
    """Orbax finds its own files by globs, which a bracket in the folder's name would defeat."""
    import orbax.checkpoint as ocp

    options = ocp.options.MultiprocessingOptions()
    if processes.count < jax.process_count():  # This run is one process's own.
        me = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    arrays = ocp.type_handlers.ArrayHandler(
        primary_host=options.primary_host, array_metadata_store=None
    )
    handlers = (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # Weights barely compress, so trying would only slow the save.
        multiprocessing_options=options,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(*handlers),
    )
    # Orbax finds a handler's arguments by its class, so a subclass will not do.
    finalize = handler.finalize
    handler.finalize = lambda directory: finalize(Path(directory))  # pathlib takes it literally.
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=options)


def read(checkpointer: Any, path: Path, layouts: dict[str, Any]) -> dict[str, Any]:
    """The arrays under those keys. One whose layout is None comes as NumPy."""
    import orbax.checkpoint as ocp
    from etils import epath

    requests = {
        key: ocp.RestoreArgs(np.ndarray)
        if layout is None
        else ocp.ArrayRestoreArgs(sharding=layout)
        for key, layout in layouts.items()
    }
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), requests, partial_restore=True)
    return checkpointer.handler.restore(epath.Path(path), args=wanted)
