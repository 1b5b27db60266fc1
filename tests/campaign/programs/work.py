"""What every job of the campaign does, as a function or as a script. It knows nothing of farside.

A job saves a few times, in both of the ways in which programs do. It tells the witness what it
found at its start, and when each save begins and ends. Each file holds only the name of its save.
"""

import errno
import hashlib
import json
import os
import socket
import sys
import time

LINES = 40
SAVES = 2


class Witness:
    """The connection that a process keeps for as long as it works."""

    def __init__(self, address):
        host, port = address.split(":")
        self._connection = socket.create_connection((host, int(port)))
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def tell(self, event, **facts):
        """Return once the witness has noted an event. It may hold the job there for a while."""
        self._connection.sendall(json.dumps({"event": event, **facts}).encode() + b"\n")
        self._connection.recv(1)

    def close(self):
        self._connection.close()


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()


def result_of(token, size):
    return {"loss": size, "text": token * size}


def saved_files(token, rank, checkpoints="checkpoints"):
    """The paths of one process's save. Two are overwritten together, and one is renamed."""
    folder = f"{token}.{rank}"
    return {
        "weights": f"{folder}/weights",
        "optimizer": f"{folder}/optimizer",
        "checkpoint": f"{checkpoints}/state.{rank}",
    }


def read_save(paths):
    """The text of each file of a save, or None for one that is not there."""
    found = dict.fromkeys(paths)
    for name, path in paths.items():
        if os.path.exists(path):
            with open(path) as file:
                found[name] = file.read()
    return found


def with_room(action, *arguments):
    """Call `action` until the disk has room. A job's own writes to a full disk are its affair."""
    while True:
        try:
            return action(*arguments)
        except OSError as problem:
            if problem.errno != errno.ENOSPC:
                raise
            time.sleep(0.05)


def create(path):
    with_room(os.makedirs, os.path.dirname(path), 0o777, True)
    return with_room(open, path, "wb", 0)


def save(name, paths, witness):
    witness.tell("saving", save=name)
    with create(paths["weights"]) as weights, create(paths["optimizer"]) as optimizer:
        with_room(weights.write, name.encode())
        witness.tell("half saved")
        with_room(optimizer.write, name.encode())
    draft = f"{paths['checkpoint']}.draft"
    with create(draft) as checkpoint:
        with_room(checkpoint.write, name.encode())
    os.replace(draft, paths["checkpoint"])
    witness.tell("saved", save=name)


def work(token, address, ending=None, size=1, given=None):
    """Save and print, and then end in the way that was asked. `given` is any argument."""
    attempt = int(os.environ["FARSIDE_ATTEMPT"])
    rank = int(os.environ.get("FARSIDE_RANK", 0))
    paths = saved_files(token, rank, os.environ["FARSIDE_CHECKPOINT_DIR"])
    witness = Witness(address)
    found = read_save(paths)
    witness.tell("began", token=token, attempt=attempt, rank=rank, found=found, given=digest(given))

    for number in range(LINES // 2):
        print(token, number)
    for number in range(SAVES):
        save(f"{token} attempt {attempt} save {number}", paths, witness)
    for number in range(LINES // 2, LINES):
        print(token, number)
    with create(f"{os.environ['FARSIDE_OUTPUT_DIR']}/token.{rank}") as output:
        with_room(output.write, token.encode())

    witness.tell("finished")
    witness.close()
    if ending == "exception":
        raise ValueError(token)
    if ending == "exit":
        sys.exit(3)
    return result_of(token, size)


if __name__ == "__main__":
    work(*sys.argv[1:])
