"""Hearing what the job does. Nothing here decides what that means."""
