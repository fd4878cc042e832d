# What a GPU image's profile sets. None of these folders exists on a test node.
export CUDA_HOME=/usr/local/cuda
export PATH=/opt/amazon/openmpi/bin:/opt/amazon/efa/bin:/usr/local/cuda-12.9/bin:$PATH
export LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/usr/local/cuda-12.9/lib:/usr/local/cuda/lib64
