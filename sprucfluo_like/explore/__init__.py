"""Looking at data and recipes: in a notebook, or as plain text."""
