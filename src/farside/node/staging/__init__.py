"""What is done for a job before it is given resources: its image, environment and inputs."""
