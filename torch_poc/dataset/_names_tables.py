"""Public names."""

from torch_poc.dataset.tables import read_csv, read_jsonl, read_lines, read_parquet

__all__ = ["read_csv", "read_jsonl", "read_lines", "read_parquet"]
