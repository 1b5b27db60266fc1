"""The job files of other tools, and what each becomes as one of ours."""
