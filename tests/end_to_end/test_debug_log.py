"""`-v` and FARSIDE_DEBUG show each call and decision, and no secret."""

import pytest
from support import write

SECRETS = "s3cret-of-a-variable", "s3cret-of-env", "s3cret-of-an-argument"


def debug_lines(done):
    lines = [line for line in done.stderr.splitlines() if line.startswith("farside debug ")]
    return "\n".join(lines)


def run_with_secrets(user, monkeypatch, *options):
    """The debug log of a job that is given each of SECRETS."""
    monkeypatch.setenv("TOKEN", SECRETS[0])
    given = "--secrets", "TOKEN", "--env", f"API_KEY={SECRETS[1]}", "--name", "quiet"
    done = user.farside("-v", "run", *options, *given, "sh", "-c", "echo done", SECRETS[2])
    assert done.stdout == "done\n"
    assert [secret for secret in SECRETS if secret in debug_lines(done)] == []
    return debug_lines(done)


def test_it_is_off_unless_asked_for(user):
    assert debug_lines(user.farside("run", "true")) == ""


def test_it_has_the_clients_calls_and_the_agents_decisions(user, monkeypatch):
    log = run_with_secrets(user, monkeypatch)
    assert "choosing local: this machine" in log
    assert "asking the agent: start" in log
    assert "it gets the cores" in log


def test_it_has_a_retry_and_its_cause(user):
    done = user.farside("run", "-v", "--retries=1", "--retry-on=exit", "false", status=1)
    assert "as a retry of one that failed (exit)" in debug_lines(done)


def test_the_variable_turns_it_on_for_a_script_and_stays_out_of_the_jobs_log(user, monkeypatch):
    monkeypatch.setenv("FARSIDE_DEBUG", "1")
    done = user.script("""
        import farside
        job = farside.task(print).submit("hello")
        job.result()
        print(list(job.logs()))
    """)
    assert (done.stdout, "choosing local" in debug_lines(done)) == ("['hello']\n", True)


def test_a_scripts_own_logging_does_not_turn_it_on(user):
    write(
        "main.py", "import logging, farside; logging.basicConfig(level=0); farside.task(int).run()"
    )
    assert "choosing local" not in user.run("main.py").stderr


@pytest.mark.slow
def test_it_has_what_a_clusters_agent_asks_of_its_scheduler(user, cluster, monkeypatch):
    log = run_with_secrets(user, monkeypatch, "--on", "slurm", "--memory", "400M")
    assert "running scontrol" in log
    assert "agent: running sbatch" in log


@pytest.mark.slow
def test_it_has_the_requests_to_kubernetes(user, kube, monkeypatch):
    log = run_with_secrets(user, monkeypatch, "--on", kube.target("far"))
    assert "POST" in log and "secrets" in log
