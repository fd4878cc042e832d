"""The library path that a test node's profile and `.bashrc` set, as a GPU image's do."""

FOR_EFA = "/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib"
WITH_THE_TOOLKIT = f"{FOR_EFA}:/usr/local/cuda-12.9/lib:/usr/local/cuda/lib64"
