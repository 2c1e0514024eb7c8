"""One file format a file: its node and its cursor."""
