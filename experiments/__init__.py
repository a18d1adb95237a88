"""The six stages of the Aurora 1.5 paper, one command each."""
