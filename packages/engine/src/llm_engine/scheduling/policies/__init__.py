"""The scheduling policies that go beyond arrival order."""
