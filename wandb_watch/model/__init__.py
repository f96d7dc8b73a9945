"""What a model is: its sites, their roles and their layouts. Nothing here hooks or measures."""
