"""Run with `python -m`, this executes a notebook into the job's output folder."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from typing import Any

import nbclient
import nbformat

from farside.model.record import Code
from farside.model.status import Reason
from farside.node.function.context import context
from farside.node.runner.project_copy import snapshot_files
from farside.state.files import write_json, write_whole
from farside.state.job_folder import FAILURE


def _as_submitted(path: str) -> str:
    if manifest := os.environ.get("FARSIDE_CODE"):
        blobs, digest = os.path.split(manifest)
        files = snapshot_files(Code(os.environ["FARSIDE_CODE_ROOT"], digest), blobs)
        if blob := files.get(os.path.realpath(path), {}).get("sha256"):
            return f"{blobs}/{blob}"
    return path


class _Client(nbclient.NotebookClient):
    async def async_start_new_kernel_client(self) -> Any:
        client = await super().async_start_new_kernel_client()
        # nbclient's own handlers race its shutdown. The kernel is signalled with the whole job.
        asyncio.get_running_loop().call_soon(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        return client

    def output(self, outs: Any, msg: dict[str, Any], display_id: Any, cell_index: int) -> Any:
        """What the cells print is the job's output too."""
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", file=getattr(sys, content["name"]), flush=True)
        elif msg["msg_type"] == "error":
            print(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"])), file=sys.stderr)
        return super().output(outs, msg, display_id, cell_index)


def main(path: str) -> None:
    try:
        with open(_as_submitted(path), encoding="utf-8-sig") as file:
            notebook = nbformat.read(file, as_version=4)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as problem:
        sys.exit(f"{path} cannot be read as a notebook: {problem}")
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.update(outputs=[], execution_count=None)  # One that is not reached shows nothing old.
    copy = str(context().output_dir / os.path.basename(path))

    def save(**_: object) -> None:
        write_whole(copy, [nbformat.writes(notebook).encode()])  # type: ignore[no-untyped-call]

    client = _Client(notebook, kernel_name="python3", timeout=None, on_cell_executed=save)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []  # Then the kernel is this very Python.
    with tempfile.TemporaryDirectory() as private:
        client.km.transport, client.km.ip = "ipc", f"{private}/kernel"
        try:
            # The kernel also sends what its subprocesses print.
            unseen = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            client.execute(cwd=os.path.dirname(os.path.abspath(path)), cleanup_kc=True, **unseen)
        except nbclient.exceptions.CellExecutionError as error:
            message = (
                f"Cell {client.code_cells_executed} raised {error.ename}: {error.evalue[:300]}"
            )
            if attempt := os.environ.get("FARSIDE_ATTEMPT_DIR"):
                write_json(f"{attempt}/{FAILURE}", {"reason": Reason.EXIT, "message": message})
            sys.exit(1)
        except nbclient.exceptions.DeadKernelError:
            sys.exit("The notebook's kernel died.")
        finally:
            save()


if __name__ == "__main__":
    main(sys.argv[1])
