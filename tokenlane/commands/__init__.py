"""The commands of the command line, grouped by what they run."""
