"""One short file per architecture, and the loading of weights."""
