"""The workers: links to them, the choice among them, and the one that is started locally."""
