"""Feature extraction, and the feature stores on disk."""
