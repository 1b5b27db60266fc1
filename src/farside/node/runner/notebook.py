"""Run with `python -m`, this executes a notebook into the job's output folder."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import nbclient
import nbformat

from farside.model.notebook_params import (
    INJECTED_TAG,
    PARAMETERS_TAG,
    first_tagged,
    parse_words,
    source_of,
)
from farside.model.record import Code
from farside.model.status import Reason
from farside.node.function.context import context
from farside.node.runner.project_copy import snapshot_files
from farside.state.disk_full import retry_while_full
from farside.state.files import write_json, write_whole
from farside.state.job_folder import FAILURE

_COLOR_CODE = r"\x1b\[[\d;]*m"
_FIRST_MINOR_WITH_IDS = 5  # Of the notebook format.
_LONGEST_ERROR = 300  # Characters of an exception's text that go in the job's message.


def _as_submitted(path: str) -> str:
    """The path of a file's frozen copy, or its own if the job has no such copy."""
    manifest = os.environ.get("FARSIDE_CODE")
    if not manifest:
        return path
    blobs, snapshot = os.path.split(manifest)
    files = snapshot_files(Code(root=os.environ["FARSIDE_CODE_ROOT"], snapshot=snapshot), blobs)
    digest = files.get(os.path.realpath(path), {}).get("sha256")
    return f"{blobs}/{digest}" if digest else path


class _NotebookClient(nbclient.NotebookClient):
    """nbclient's client, made to print and to end as any other job does."""

    async def async_start_new_kernel_client(self) -> Any:
        client = await super().async_start_new_kernel_client()
        # nbclient's own handlers race its shutdown. The kernel is signalled with the whole job.
        asyncio.get_running_loop().call_soon(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        return client

    def output(self, outs: Any, msg: dict[str, Any], display_id: Any, cell_index: int) -> Any:
        """Record a cell's output, and print its text and errors as the job's output too."""
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", file=getattr(sys, content["name"]), flush=True)
        elif msg["msg_type"] == "error":
            traceback = "\n".join(content["traceback"])
            print(re.sub(_COLOR_CODE, "", traceback), file=sys.stderr)
        return super().output(outs, msg, display_id, cell_index)


def _read_cleared(path: str) -> Any:
    """The notebook with no outputs, so that a cell that is not reached shows nothing old."""
    try:
        with open(_as_submitted(path), encoding="utf-8-sig") as file:
            notebook = nbformat.read(file, as_version=4)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as problem:
        sys.exit(f"{path} cannot be read as a notebook: {problem}")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _inject(notebook: Any, params: Mapping[str, Any]) -> None:
    """Add a cell that sets the parameters, after the one with their defaults.

    It takes the place of any that an earlier run has left.
    """
    while (earlier := first_tagged(notebook.cells, INJECTED_TAG)) is not None:
        del notebook.cells[earlier]
    defaults = first_tagged(notebook.cells, PARAMETERS_TAG)
    if defaults is None:  # The submit has checked this, but perhaps not of this very file.
        sys.exit(f"The notebook has no cell that is tagged `{PARAMETERS_TAG}`.")
    lines = [f"{name} = {source_of(value)}" for name, value in params.items()]
    cell = nbformat.v4.new_code_cell("\n".join(["# Parameters", *lines]))  # type: ignore[no-untyped-call]
    cell.metadata.tags = [INJECTED_TAG]
    if notebook.nbformat_minor < _FIRST_MINOR_WITH_IDS:
        cell.pop("id", None)
    notebook.cells.insert(defaults + 1, cell)


def _record_failure(message: str) -> None:
    """Leave the runner the message for the job's status."""
    if attempt := os.environ.get("FARSIDE_ATTEMPT_DIR"):
        failure = {"reason": Reason.EXIT, "message": message}
        retry_while_full(lambda: write_json(f"{attempt}/{FAILURE}", failure))


def main(path: str, words: Sequence[str]) -> None:
    notebook = _read_cleared(path)
    if params := parse_words(words):
        _inject(notebook, params)
    copy = str(context().output_dir / os.path.basename(path))

    def save(**_: object) -> None:
        text = nbformat.writes(notebook)  # type: ignore[no-untyped-call]
        retry_while_full(lambda: write_whole(copy, [text.encode()]))

    client = _NotebookClient(notebook, kernel_name="python3", timeout=None, on_cell_executed=save)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []  # Then the kernel is this very Python.
    with tempfile.TemporaryDirectory() as private:
        client.km.transport = "ipc"
        client.km.ip = f"{private}/kernel"
        try:
            client.execute(
                cwd=os.path.dirname(os.path.abspath(path)),
                cleanup_kc=True,
                # The kernel also sends what its subprocesses print.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        except nbclient.exceptions.CellExecutionError as error:
            text = error.evalue[:_LONGEST_ERROR]
            _record_failure(f"Cell {client.code_cells_executed} raised {error.ename}: {text}")
            sys.exit(1)
        except nbclient.exceptions.DeadKernelError:
            sys.exit("The notebook's kernel died.")
        finally:
            save()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
