"""One machine's queue, its forkservers and its notifications."""
