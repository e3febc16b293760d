"""Stored responses and conversations, and the places where they are kept."""
