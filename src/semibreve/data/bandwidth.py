"""A recording's bandwidth: limited by its sample rate, or by the low-pass filter of a codec or an upsampler."""

import numpy as np

# Recorders and resamplers roll off above this fraction of their sample rate.
USABLE_BANDWIDTH_FRACTION = 0.45
ANALYSIS_FRAMES = 1 << 15
FFT_SIZE, FFT_COUNT, BINS_PER_BAND = 512, 8, 4
FFT_WINDOW = np.kaiser(FFT_SIZE, 12).astype(np.float32)
# Telephone audio has the lowest cutoff in common use.
MIN_CUTOFF_HERTZ = 3_000
# A cutoff is a drop of this ratio (30 dB) within `TRANSITION_BANDS`, which no higher band recovers from.
MIN_STOPBAND_ATTENUATION = 1_000
TRANSITION_BANDS = 4


def estimate_bandwidth(block: np.ndarray, sample_rate: int) -> float:
    """Return the highest usable frequency in Hz, from a clip's first block of shape `(frames, channels)`.

    A tone or a band-limited call has no cutoff: nine in ten of the lower bands must exceed the stopband too.
    """
    usable_hertz = USABLE_BANDWIDTH_FRACTION * sample_rate
    if (frame_count := min(len(block), ANALYSIS_FRAMES)) < FFT_SIZE or usable_hertz <= MIN_CUTOFF_HERTZ:
        return usable_hertz
    hop_length = (frame_count - FFT_SIZE) // (FFT_COUNT - 1)
    windows = np.array([block[index * hop_length : index * hop_length + FFT_SIZE].T for index in range(FFT_COUNT)])
    spectra = np.fft.rfft(windows * FFT_WINDOW)[..., 1:]
    power = np.square(np.abs(spectra), dtype=np.float64).sum((0, 1)).reshape(-1, BINS_PER_BAND).sum(1)
    threshold = MIN_STOPBAND_ATTENUATION * np.maximum.accumulate(power[::-1])[::-1][TRANSITION_BANDS:]
    band_hertz = sample_rate / 2 / len(power)
    for band in np.flatnonzero(power[:-TRANSITION_BANDS] > threshold)[::-1].tolist():
        passband = power[: band + 1]
        if (band + 1) * band_hertz >= MIN_CUTOFF_HERTZ and (passband > threshold[band]).mean() >= 0.9:
            # The filter's transition starts where the power is 3 dB below that of the preceding bands.
            plateau = np.median(passband[-2 * TRANSITION_BANDS :])
            return min(usable_hertz, float(np.flatnonzero(passband >= plateau / 2)[-1] * band_hertz))
    return usable_hertz
