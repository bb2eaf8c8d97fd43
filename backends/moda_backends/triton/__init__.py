"""Our Triton kernels. Only `kernels` and the launchers that use it import Triton."""
