"""From the tensors of a step to the values of a sample. Nothing here knows a hook."""
