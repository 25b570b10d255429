"""The parent process: it starts workers, takes them through the rounds, and writes the run folder."""
