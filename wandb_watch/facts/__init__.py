"""Gathering what the loop did on a step, for the rules that name mistakes. docs/record.md lists the facts."""
