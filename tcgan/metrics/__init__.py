"""Features, scores and the audit of copies."""
