"""What is measured, and how each statistic follows from that. Nothing here imports torch."""
