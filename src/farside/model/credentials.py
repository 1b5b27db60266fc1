"""Tells a credential from an ordinary variable or file."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SHORTEST_SECRET = 6  # In characters.
_SECRET_NAME = (
    r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|PRIVATE|SECRET)_?KEY(_ID)?)$"
)
# A tokenizer's special tokens, such as PAD_TOKEN=<pad>, are no secrets.
_SPECIAL_TOKEN_NAME = r"(?i)(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|START|STOP|END|SPECIAL)_TOKEN$"
_SPECIAL_TOKEN_VALUE = r"<.*>|\[.*\]"
# The keys that Hugging Face, OpenAI and Anthropic, GitHub, GitLab, Slack, AWS and Google issue.
_ISSUED_KEY = (
    r"((hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z\d]{16,}"
    # These may have dashes. A name that people make of words has no long run, nor mixed case.
    r"|(sk-|github_pat_|glpat-|xox[abps]-|AIza)"
    r"(?=.*([A-Za-z\d]{20}|[a-z][A-Z].*[a-z][A-Z]))[\w-]{16,})"
)
_URL_WITH_PASSWORD = r"\w://[^/\s:@]*:([^/\s@]+)@"  # Its one group is the password.
# Twenty characters in a row, from a run that has both letters and digits.
_RANDOM_RUN = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}"

LARGEST_FILE = 2**16  # In bytes. A larger file is judged by its name alone.
_FILE_NAME = (
    r"(^|/)(id_(rsa|dsa|ecdsa|ed25519)(_sk)?|[._]netrc|\.pgpass|\.pypirc|\.git-credentials"
    r"|kaggle\.json|\.aws/credentials|\.docker/config\.json|\.kube/config"
    r"|(?!(example|sample|template)\.)[^/]+\.env|[^/]+\.(p12|pfx))$"
)
_FILE_CONTENTS = (
    # A private key.
    r"(?m)^(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)",
    # The JSON of a service account or of an OAuth client.
    r'\A\s*\{[\s\S]*"(private_key|client_secret|refresh_token)"\s*:\s*"[^"]{16}',
    # AWS's credentials file, or a kubeconfig.
    r"(?m)^\s*(aws_secret_access_key\s*=|client-key-data:)\s*\S{16}",
    # An issued key and nothing else.
    rf"\A\s*{_ISSUED_KEY}\s*\Z",
)
# Code and documents may quote a credential, and a job cannot do without them.
_NEVER_CREDENTIALS = (".py", ".ipynb", ".sh", ".md", ".rst")


def is_credential(name: str, value: str) -> bool:
    """Whether a variable is a credential, by its name or by the form of its value."""
    if re.fullmatch(_ISSUED_KEY, value) or re.search(_URL_WITH_PASSWORD, value):
        return True
    if re.search(_SPECIAL_TOKEN_NAME, name) or re.fullmatch(_SPECIAL_TOKEN_VALUE, value):
        return False
    return len(value) >= _SHORTEST_SECRET and bool(re.search(_SECRET_NAME, name))


def surely_credentials(environment: Mapping[str, str]) -> list[str]:
    """The names of variables that nobody has called secret, but that can be nothing else."""
    return [name for name, value in environment.items() if _is_surely_credential(name, value)]


def _is_surely_credential(name: str, value: str) -> bool:
    if re.fullmatch(_ISSUED_KEY, value):
        return True
    return bool(re.search(_SECRET_NAME, name) and re.search(_RANDOM_RUN, value))


def texts_to_mask(name: str, value: str) -> list[str]:
    """What a log must not show of a secret variable. Nothing, if that is a plain setting."""
    if not is_credential(name, value) and not _looks_random(value):
        return []
    passwords = re.findall(_URL_WITH_PASSWORD, value)
    long_passwords = [password for password in passwords if len(password) >= _SHORTEST_SECRET]
    return [value.strip(), *long_passwords]


def _looks_random(value: str) -> bool:
    """Whether a value has a random run in it, and is not a path."""
    is_path = value.startswith(("/", "./", "~/"))
    return not is_path and bool(re.search(_RANDOM_RUN, value))


def has_credential_name(path: str) -> bool:
    """Whether a file has a name under which tools keep credentials."""
    return re.search(_FILE_NAME, path) is not None


def has_credential_contents(path: str, text: str) -> bool:
    """Whether the text of a file is that of a credential. Code and documents never count."""
    if path.endswith(_NEVER_CREDENTIALS):
        return False
    return any(re.search(pattern, text) for pattern in _FILE_CONTENTS)
