"""What runs inside a function's own process: unpickling, the call and its result."""
