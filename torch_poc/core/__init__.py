"""The engine's vocabulary: nodes, cursors, blocks, specs, seeds, checkpoints and errors."""
