"""Tells a credential from an ordinary variable or file."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SHORTEST = 6
_NAME = (
    r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|PRIVATE|SECRET)_?KEY(_ID)?)$"
)
_TOKENIZERS = r"(?i)(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|START|STOP|END|SPECIAL)_TOKEN$"
# Hugging Face, OpenAI and Anthropic, GitHub, GitLab, Slack, AWS and Google.
_ISSUED = (
    r"((hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z\d]{16,}"
    # These may have dashes. A name that people make of words has no long run, nor mixed case.
    r"|(sk-|github_pat_|glpat-|xox[abps]-|AIza)(?=.*([A-Za-z\d]{20}|[a-z][A-Z].*[a-z][A-Z]))[\w-]{16,})"
)
_URL_WITH_PASSWORD = r"\w://[^/\s:@]*:([^/\s@]+)@"
_RANDOM = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}"

LARGEST_FILE = 2**16
_FILE_NAME = (
    r"(^|/)(id_(rsa|dsa|ecdsa|ed25519)(_sk)?|[._]netrc|\.pgpass|\.pypirc|\.git-credentials"
    r"|kaggle\.json|\.aws/credentials|\.docker/config\.json|\.kube/config"
    r"|(?!(example|sample|template)\.)[^/]+\.env|[^/]+\.(p12|pfx))$"
)
_FILE_CONTENTS = (
    r"(?m)^(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)",
    r'\A\s*\{[\s\S]*"(private_key|client_secret|refresh_token)"\s*:\s*"[^"]{16}',
    r"(?m)^\s*(aws_secret_access_key\s*=|client-key-data:)\s*\S{16}",
    rf"\A\s*{_ISSUED}\s*\Z",
)
# Code and documents may quote one, and a job cannot do without them.
_NEVER_CREDENTIALS = (".py", ".ipynb", ".sh", ".md", ".rst")


def is_credential(name: str, value: str) -> bool:
    """Whether a variable is one, by its name or by the form of its value."""
    if re.fullmatch(_ISSUED, value) or re.search(_URL_WITH_PASSWORD, value):
        return True
    is_marker = re.search(_TOKENIZERS, name) or re.fullmatch(r"<.*>|\[.*\]", value)
    return len(value) >= _SHORTEST and not is_marker and bool(re.search(_NAME, name))


def surely_credentials(environment: Mapping[str, str]) -> list[str]:
    """The variables that nobody has called secret, but whose values can be nothing else."""
    return [
        name
        for name, value in environment.items()
        if re.fullmatch(_ISSUED, value) or (re.search(_NAME, name) and re.search(_RANDOM, value))
    ]


def texts_to_mask(name: str, value: str) -> list[str]:
    """What a log must not show of a secret variable. Nothing, if that is a plain setting."""
    is_path = value.startswith(("/", "./", "~/"))
    if not is_credential(name, value) and (is_path or not re.search(_RANDOM, value)):
        return []
    passwords = re.findall(_URL_WITH_PASSWORD, value)
    return [value.strip(), *(text for text in passwords if len(text) >= _SHORTEST)]


def has_credential_name(path: str) -> bool:
    return re.search(_FILE_NAME, path) is not None


def has_credential_contents(path: str, text: str) -> bool:
    if path.endswith(_NEVER_CREDENTIALS):
        return False
    return any(re.search(form, text) for form in _FILE_CONTENTS)
