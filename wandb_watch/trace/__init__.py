"""Running a pass again, with every tensor in sight. Incidents, `diff` and `check` are built on it."""
