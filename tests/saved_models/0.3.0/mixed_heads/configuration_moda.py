"""Opens this model with the moda_dispatch package, which must be installed."""

from moda_dispatch.hf import ConvertedConfig, MoDAConfig  # noqa: F401
