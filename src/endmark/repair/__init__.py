"""Plans header edits, and carries them out."""
