"""What the refusals of sbatch and srun mean, and what cures them. Pure."""

from __future__ import annotations

import re

NO_ANSWER = (
    r"unable to contact|timed out|connection (refused|reset|failure)|connect failure|"
    r"zero bytes|unexpected (message|missing socket)|standby mode|rate limit exceeded"
)
# A controller that has just restarted counts a node as down until that has registered again.
# To a step that names such a node, it says that memory is lacking.
_NODE_NOT_UP = r"(memory required by task is|node configuration is|required node) not available"
NO_STEP_FOR_NOW = (
    rf"(?i)srun: error: unable to (create step|confirm allocation).*({NO_ANSWER}|{_NODE_NOT_UP})"
)

ASSOCIATION_LIMIT = "AssocMaxSubmitJobLimit"
_AT_A_LIMIT = r"\w*(Max|Grp)Submit\w*|temporarily un\w+|queue full"
_SHARED_LIMIT = r"Grp|PerAccount"

_ACCOUNT_CURE = (
    "Name an account that may submit, as in --slurm account=NAME; "
    "`sacctmgr show user $USER withassoc` lists yours."
)
# Slurm's own sentences that have the word, though a partition's name is not what they object to.
_OTHER_MENTIONS = r"account/partition|[Rr]equested partition configuration"
# By a pattern in the refusal. Most sentences are a site's own, so these go by the flag they name.
_CURES = {
    rf"(?i){ASSOCIATION_LIMIT}|\baccount\b": _ACCOUNT_CURE,
    r"(?i)time limit (is invalid|specification)|MaxWall|--time\b": "Set a `timeout` that fits.",
    r"--(gres|gpus)|Invalid generic resource": (
        "Ask in the site's way, with --slurm gpu_flag=gres, gpus-per-node, gpus or none."
    ),
    r"--mem\b": "If the site takes no --mem, add --slurm mem=false.",
    r"(?i)\bpartition\b": "Name one with --slurm partition=NAME, or none with partition=false.",
    r"Max\w+Per(Job|Node|User)": "Ask for less, or name another `qos` or `partition`.",
}


def limit_in(refusal: str) -> str | None:
    """The name of the limit on queued jobs that a refusal tells of, if it does."""
    found = re.search(_AT_A_LIMIT, refusal)
    return found[0] if found else None


def is_full_queue(refusal: str) -> bool:
    """Whether only a limit on queued jobs refuses a job, and not one that may bar its account."""
    return limit_in(refusal) not in (None, ASSOCIATION_LIMIT)


def is_shared(limit: str) -> bool:
    """Whether the jobs of other users count towards a limit."""
    return re.search(_SHARED_LIMIT, limit) is not None


def is_users_own(limit: str) -> bool:
    """Whether only the user's own jobs count towards a limit."""
    return "MaxSubmit" in limit and not is_shared(limit)


def has_only_closed_limits(associations: str) -> bool:
    """Whether a user is at no limit of queued jobs but one of zero.

    `associations` is from `scontrol show assoc_mgr`, which gives each limit and then its use.
    """
    limits = re.findall(r"\bMaxSubmitJobs=(\d+)\((\d+)\)", associations)
    reached = {int(limit) for limit, used in limits if int(used) >= int(limit)}
    return reached == {0}


def lacks_partition(refusal: str) -> bool:
    """Whether a job that named no partition may have been refused for that."""
    return _mentions_partition(refusal) or "configuration is not available" in refusal


def forbids_partition(refusal: str) -> bool:
    """Whether a job that named a partition may have been refused for that."""
    return _mentions_partition(refusal)


def _mentions_partition(refusal: str) -> bool:
    return "partition" in re.sub(_OTHER_MENTIONS, "", refusal).lower()


def with_cure(refusal: str) -> str:
    """A refusal, followed by what to do about it if that is known."""
    cures = [cure for pattern, cure in _CURES.items() if re.search(pattern, refusal)]
    return " ".join([refusal, *cures[:1]])


def with_cure_for_limit(refusal: str, limit: str) -> str:
    """The same for a limit on queued jobs that lets the user have none."""
    cure = _ACCOUNT_CURE if limit == ASSOCIATION_LIMIT else "Name another `qos` or `account`."
    return f"{refusal} No job of yours fills that limit, so waiting would not help. {cure}"
