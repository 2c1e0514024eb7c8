"""Faces on the engine for trainers. Each module imports its trainer, and nothing else imports it."""
