"""The runtime bundle is packed for Secrets once, and not by each process."""

import itertools

from farside.backends.kubernetes import pod_secrets


def test_the_kept_bundle_is_used_unless_it_is_stale_or_damaged(tmp_path, monkeypatch):
    numbers = itertools.count(1)
    monkeypatch.setattr(pod_secrets, "_pack_runtime_bundle", lambda: b"zip\n%d" % next(numbers))
    monkeypatch.setattr(pod_secrets, "runtime_folder", lambda: str(tmp_path))
    monkeypatch.setattr(pod_secrets, "runtime_bundle_key", lambda: "old")
    in_new_process = pod_secrets._packed_runtime_bundle.__wrapped__
    assert in_new_process() == b"zip\n1"
    assert in_new_process() == b"zip\n1"

    monkeypatch.setattr(pod_secrets, "runtime_bundle_key", lambda: "new")
    assert in_new_process() == b"zip\n2"

    kept = tmp_path / "packed-bundle"
    kept.write_bytes(kept.read_bytes()[:-1])
    assert in_new_process() == b"zip\n3"
