"""The library path of a GPU image, which sets it in the profile and in `.bashrc` too."""

FOR_EFA = "/opt/amazon/efa/lib"
WITH_THE_TOOLKIT = f"/usr/local/cuda/lib64:{FOR_EFA}"
LIBRARY_PATH = f"""
line='export LD_LIBRARY_PATH={WITH_THE_TOOLKIT}'
echo "$line" > /etc/profile.d/gpu-image.sh
sed -i "1i $line" /home/*/.bashrc
"""
