"""What holds an attempt to its limits: a process tree, a cgroup or a container."""
