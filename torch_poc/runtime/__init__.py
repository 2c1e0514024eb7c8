"""What running pipelines share: pools, staging memory, transfer to devices, and the epoch counter."""
