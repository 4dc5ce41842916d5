"""Image geometry: volumes, resampling, morphology and size measurements."""
