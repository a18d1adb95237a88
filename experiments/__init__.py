"""The six stages of the Aurora 1.5 paper and the three of Swift, one command each."""
