# A pod's first process, in its own mount and PID namespaces. It starts in the pod's folder.
set -e
port=$1 variables=$2
mount -t tmpfs -o mode=755,size=16m pod /run
mkdir /run/sshd
cp host_key authorized_keys /run
mount --no-canonicalize --bind home /home
mount --no-canonicalize --bind tmp /var/tmp
mount --no-canonicalize --bind tmp /tmp
cd /

{ echo 'root:*:0:0::/home:/bin/bash'; grep -v ^root: /etc/passwd; } > /run/passwd
mount --bind /run/passwd /etc/passwd
for absent in /usr/bin/sudo /usr/bin/systemctl; do
  [ ! -e $absent ] || mount --bind /dev/null $absent
done
mount -t tmpfs -o mode=755,size=1m pod /usr/local/bin
printf '#!/bin/sh\necho "GPU 0: Tesla T4 (UUID: GPU-0)"\n' > /usr/local/bin/nvidia-smi
chmod +x /usr/local/bin/nvidia-smi

/usr/sbin/sshd -D -e -f /dev/null -h /run/host_key -o "ListenAddress 127.0.0.1:$port" \
  -o "AuthorizedKeysFile /run/authorized_keys" -o "Subsystem sftp internal-sftp" \
  -o "SetEnv POD=1 $variables" &
wait
