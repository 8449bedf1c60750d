"""Run records: their schema, reading them, selecting the current ones, and publishing them."""
