"""One operator a file: its node and its cursor."""
