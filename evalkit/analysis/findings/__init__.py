"""Evidence that a reader must know of. `report.words.findings` says it."""
