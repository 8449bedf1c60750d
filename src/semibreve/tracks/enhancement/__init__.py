"""The speech enhancement (denoising) track."""
