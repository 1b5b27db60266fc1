"""farside beside its peers. See docs/internals/performance.md."""
