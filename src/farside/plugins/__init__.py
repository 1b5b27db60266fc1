"""The public names for plug-ins: `batch` for a scheduler, `cloud` for a provider, and `backend`
for any other kind of target. See docs/reference/backends.md."""
