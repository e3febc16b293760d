"""The gateway's work on a request, whichever transport has brought it."""
