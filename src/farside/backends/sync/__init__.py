"""How a job on another machine comes home: its summaries, its logs and its files."""
