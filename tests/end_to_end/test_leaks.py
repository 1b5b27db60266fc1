"""Credentials stay out of what travels, what is stored and what is printed."""

import json
import os
import random
from pathlib import Path

import pytest
from support import fetch, free_port, git, logged, processes_running, wait_for, write

import farside
from farside.model.credentials import is_credential, texts_to_mask
from farside.node.runner.masking import Masker

NOBODY = 65534
TOKEN = "hf_" + "a1B2" * 8
KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nAAAA\n"
CREDENTIALS = {
    "id_ed25519": KEY,
    ".aws/credentials": "[default]\n",
    ".netrc": "machine example.org login ada password secret\n",
    "kaggle.json": "{}",
    "conf/prod.env": "A=1\n",
    "deploy": KEY,
    "robot.json": json.dumps({"type": "service_account", "private_key": KEY}),
    "token.txt": f"\ufeff{TOKEN}\r\n",
}
ORDINARY = {"id_ed25519.pub": "ssh-ed25519 AAAA\n", "example.env": "A=\n", "make_key.py": KEY}


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_credential_files_stay_here_unless_tracked_or_inputs(servers, user):
    on = servers.target("far", "ssh://host-a")
    git("init", "-q")
    for name, text in {**CREDENTIALS, **ORDINARY, "notes": "plain"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)

    def travelled(*words):
        """The files that a job there finds, and farside's stderr."""
        run = user.farside("run", f"--on={on}", *words, "find", ".", "-type", "f")
        return {path.removeprefix("./") for path in run.stdout.split()}, run.stderr

    files, stderr = travelled()
    assert files == {*ORDINARY, "notes"}
    assert "Left out what looks like credentials: .aws/credentials, .netrc," in stderr

    git("add", "deploy")
    write("notes", KEY)
    files, _ = travelled("--inputs=kaggle.json")
    assert files == {*ORDINARY, "deploy", "kaggle.json"}

    git("rm", "-q", "--cached", "deploy")
    files, _ = travelled()
    assert files == set(ORDINARY)


@pytest.mark.parametrize(
    ("name", "value", "expect_credential", "expect_masked"),
    [
        ("WANDB_API_KEY", "0123456789", True, True),
        ("DB_PASSWORD", "hunter2", True, True),
        ("ANYTHING", TOKEN, True, True),
        ("DATABASE_URL", "postgres://ada:hunter2@db/runs", True, True),
        ("HANDSHAKE", "8f3kq0Zr71mXc92LpA4vB6nT", False, True),
        ("EPOCHS", "10", False, False),
        ("MODEL", "resnet50", False, False),
        ("MODEL", "meta-llama/Llama-3.1-8B-Instruct", False, False),
        ("PAD_TOKEN", "<|endoftext|>", False, False),
        ("EOS_TOKEN", "endoftext", False, False),
        ("MAX_TOKENS", "1000000", False, False),
        ("SORT_KEY", "val_loss", False, False),
        ("HF_TOKEN_PATH", "/run/token", False, False),
    ],
)
def test_what_counts_as_a_credential(name, value, expect_credential, expect_masked):
    assert is_credential(name, value) == expect_credential
    assert bool(texts_to_mask(name, value)) == expect_masked


def test_a_secret_is_masked_however_it_is_split():
    variables = {"A_TOKEN": "abcabcab", "B_TOKEN": "cabbage-c"}
    fragments = [*variables.values(), "ab", "c", "cab", "\n"]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(fragments, k=6)).encode()
        cuts = [0, *sorted(rng.choices(range(len(text)), k=5)), len(text)]
        masker = Masker(variables, variables)
        shown = [masker.feed(1, text[start:end]) for start, end in zip(cuts, cuts[1:])]
        assert b"".join([*shown, masker.rest(1)]) == masker.mask(text)


def test_no_part_of_a_secret_is_left_where_an_exceptions_text_is_cut(home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "abcdefghij0123456789ZYXWVU")

    def fail():
        raise ValueError("x" * 285 + os.environ["MY_TOKEN"])

    message = farside.task(fail, secrets="MY_TOKEN").submit().wait().message
    assert message.endswith("x***")


def test_a_printed_secret_is_masked_and_a_setting_is_not(home):
    def talk():
        token = os.environ["HF_TOKEN"]
        for character in f"{token} {os.environ['EPOCHS']} {os.environ['MODEL']} hf_":
            os.write(1, character.encode())
        raise ValueError(f"bad token {token}")

    write("../job.env", f"HF_TOKEN={TOKEN}\nEPOCHS=10\nMODEL=resnet50\n")
    job = farside.task(talk, env_file="../job.env").submit()
    assert job.wait().message == "Raised ValueError: bad token ***"
    log = "\n".join(job.logs())
    assert "*** 10 resnet50 hf_" in log
    assert TOKEN not in log


def test_a_credential_in_env_reaches_the_job_and_is_not_stored(home):
    variables = {"WANDB_API_KEY": TOKEN, "MODEL": "resnet50"}
    job = farside.command("echo ${#WANDB_API_KEY} $MODEL", env=variables).submit()
    assert list(job.logs(follow=True)) == [f"{len(TOKEN)} resnet50"]
    assert TOKEN.encode() not in stored_bytes(home / "jobs")


@pytest.mark.slow
def test_a_sweeps_trials_get_a_credential_from_env(home):
    def trial(x):
        return len(os.environ["WANDB_API_KEY"]) + x

    task = farside.task(trial, env={"WANDB_API_KEY": TOKEN})
    sweep = farside.sweep(task, {"x": [0]}, minimize="loss")
    sweep.job.wait()
    assert sweep.best.value == len(TOKEN)
    assert TOKEN.encode() not in stored_bytes(home / "jobs")


def serves_only_you(port):
    """Whether a local port, once it is up, answers this user and not `nobody`."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to connect as another user")
    wait_for(lambda: fetch(port))
    return fetch(port, uid=NOBODY) is None and fetch(port) is not None


def test_forward_serves_no_other_user(user):
    there = free_port()
    here = free_port()
    job = farside.command(f"python -u -m http.server -b 127.0.0.1 {there}").submit()
    logged(job, "Serving")
    assert fetch(there, uid=NOBODY if os.geteuid() == 0 else None)
    with user.start("-m", "farside", "forward", job.id, f"{here}:{there}") as forward:
        assert serves_only_you(here)
        forward.terminate()


@pytest.mark.slow
def test_a_containers_port_serves_no_other_user(engines):
    port = free_port()
    server = "python -u -m http.server -b 127.0.0.1 8000"
    job = farside.command(server, on="docker", ports=f"{port}:8000").submit()
    logged(job, "Serving")
    assert serves_only_you(port)


@pytest.mark.slow
def test_tensorboard_serves_no_other_user(user):
    port = free_port()
    job = farside.command("true").submit()
    user.farside("board", "--port", str(port), job.id)
    assert serves_only_you(port)

    (board,) = processes_running("board.process", os.environ["FARSIDE_HOME"])
    sockets = []
    for process in (board, *board.children(recursive=True)):
        sockets += process.net_connections()
    assert [socket.laddr.port for socket in sockets if socket.status == "LISTEN"] == [port]
    user.farside("board", "--stop")


def test_an_inherited_token_is_masked_and_a_common_word_is_not(home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    # These only begin like tokens.
    run = "sk-learn-baseline-random-forest"
    experiment = "hf_bert_base_uncased_finetune"
    monkeypatch.setenv("RUN", run)
    job = farside.command("echo $HF_TOKEN postgres $RUN $EXP", env={"EXP": experiment}).submit()
    assert list(job.logs(follow=True)) == [f"*** postgres {run} {experiment}"]


def test_a_refusal_of_one_variable_repeats_no_other(user):
    given = "--env", "HF_TOKEN=hf_abcdefghijklmnopqrstuv", "--env", "DEBUG"
    refusal = user.farside("run", *given, "true", status=125).stderr
    assert "env: item 2 has no '='" in refusal
    assert "hf_abc" not in refusal
