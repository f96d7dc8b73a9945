"""From events to one `StepRecord` for each step. Nothing here knows a statistic."""
