"""Looking into a run: the views that it trains on, its outputs by clip, and its curves."""
