"""Reads the environment and the configuration files. Kept empty so that the command line starts fast."""
